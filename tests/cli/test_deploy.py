"""The Kubernetes manifest and the Dockerfile, as far as they can be tried without a cluster."""

import re
import socket
import sys
import time
import tomllib
from contextlib import ExitStack

import pytest
import yaml

from launcher.storage.rundir import read_rows
from tests.forked import forked
from tests.support import QUICK, ROOT, training_rows

SERVICE, JOB = yaml.safe_load_all((ROOT / "deploy/job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
FLAGS = dict(word.split("=") for word in CONTAINER["command"] if "=" in word)


def test_the_manifest_agrees_with_itself():
    job, service = JOB["metadata"]["name"], SERVICE["metadata"]["name"]
    assert FLAGS["--rdzv-endpoint"].startswith(f"{job}-0.{service}:")
    assert (POD["subdomain"], *SERVICE["spec"]["selector"].values()) == (service, job)
    assert int(FLAGS["--nnodes"]) == JOB["spec"]["completions"] == JOB["spec"]["parallelism"]
    assert int(FLAGS["--nproc-per-node"]) == CONTAINER["resources"]["limits"]["nvidia.com/gpu"]


def test_the_image_has_all_that_the_package_is_built_from():
    dockerfile, project = (ROOT / "deploy/Dockerfile").read_text(), (ROOT / "pyproject.toml").read_text()
    copied = {
        name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE) for name in line.split()
    }
    settings = tomllib.loads(project)
    needed = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    assert copied == {*needed, settings["project"]["readme"], "pyproject.toml", "constraints.txt"}
    extras = re.search(r"'\.\[(.*)]'", dockerfile)[1].split(",")
    assert set(extras) <= set(settings["project"]["optional-dependencies"])


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpus")
def test_its_command_takes_in_a_node_that_joins_late(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        here = {"--rdzv-endpoint": f"127.0.0.1:{probe.getsockname()[1]}", "--local-addr": "127.0.0.1"}
    flags = FLAGS | here | {"--nnodes": "1:2", "--nproc-per-node": "1", "--rdzv-conf": "last_call_timeout=1"}
    argv = [sys.executable, "-m", "torch.distributed.run", *map("=".join, flags.items())]
    argv += [*CONTAINER["command"][-2:], *CONTAINER["args"], "model=tiny", *QUICK, *corpus]
    argv += ["train.steps=1000000", f"run.dir={tmp_path}", "log.every=10"]
    env = {entry["name"]: entry.get("value", "") for entry in CONTAINER["env"]} | {"GLOO_SOCKET_IFNAME": "lo"}

    def wait_for_steps(replicas):
        deadline = time.monotonic() + 200
        while True:
            assert time.monotonic() < deadline
            start = [{"mesh": {}}, *read_rows(tmp_path / "starts.jsonl")][-1]
            last = [{"step": 0}, *read_rows(tmp_path / "metrics.jsonl")][-1]
            if start["mesh"].get("replicate") == replicas and last["step"] > start["step"]:
                return start["step"]
            time.sleep(0.1)

    with ExitStack() as nodes:
        nodes.enter_context(forked(argv, env=env))
        wait_for_steps(replicas=1)
        nodes.enter_context(forked(argv, env=env))
        assert wait_for_steps(replicas=2) > 0  # so the first node saved when it was stopped
    steps = [row["step"] for row in training_rows(tmp_path)]
    assert steps == sorted(set(steps))
