"""The Kubernetes manifest and the Dockerfile, as far as they can be tried without a cluster."""

import os
import re
import socket
import sys
import time
import tomllib
from contextlib import ExitStack
from unittest import mock

import pytest
import yaml

import launcher
from launcher.storage.rundir import read_records
from tests.forked import forked
from tests.support import QUICK, ROOT, training_rows

SERVICE, JOB = yaml.safe_load_all((ROOT / "deploy/job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
(WAITER,) = POD["initContainers"]
FLAGS = dict(word.split("=") for word in CONTAINER["command"] if "=" in word)


def test_the_manifest_agrees_with_itself():
    job, service = JOB["metadata"]["name"], SERVICE["metadata"]["name"]
    assert FLAGS["--rdzv-endpoint"].startswith(f"{job}-0.{service}:")
    assert (POD["subdomain"], *SERVICE["spec"]["selector"].values()) == (service, job)
    assert int(FLAGS["--nnodes"]) == JOB["spec"]["completions"] == JOB["spec"]["parallelism"]
    assert int(FLAGS["--nproc-per-node"]) == CONTAINER["resources"]["limits"]["nvidia.com/gpu"]
    assert FLAGS["--rdzv-endpoint"] == ":".join(WAITER["args"][:2])


def test_a_pod_without_a_gpu_does_not_train_on_its_cpus():
    assert launcher.load_config(CONTAINER["args"]).run.device == "cuda"


def run_init_container(index, host, port, minutes=1):
    """Run its script in this process, and return its error message, or None if it succeeds."""
    with (
        mock.patch.dict(os.environ, JOB_COMPLETION_INDEX=str(index), POD_IP="127.0.0.1"),
        mock.patch.object(sys, "argv", ["-c", host, str(port), str(minutes)]),
        pytest.raises(SystemExit) as exited,
    ):
        exec(WAITER["command"][-1], {})
    return exited.value.code or None


def test_the_first_pod_waits_until_the_name_resolves_to_itself():
    earlier_pod, this_pod = (socket.getaddrinfo(address, 1) for address in ("127.0.0.2", "127.0.0.1"))
    answers = [socket.gaierror("Name or service not known"), earlier_pod, this_pod]
    with mock.patch.object(socket, "getaddrinfo", side_effect=answers), mock.patch("time.sleep") as sleep:
        assert run_init_container(0, "first", 1) is None
    assert sleep.call_count == 2


def test_another_pod_waits_until_the_first_listens_and_gives_up_in_the_end():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        with mock.patch("time.sleep"):
            assert "was not ready" in run_init_container(1, *server.getsockname(), minutes=1e-4)
        with mock.patch("time.sleep", side_effect=lambda _: server.listen()) as sleep:
            assert run_init_container(1, *server.getsockname()) is None
    assert sleep.call_count == 1


def test_the_image_finds_the_driver_and_infiniband():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    packages = re.search(r"apt-get install (.*)", dockerfile)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)
    assert "/usr/local/nvidia/lib64" in re.search(r"ENV LD_LIBRARY_PATH=(.*)", dockerfile)[1].split(":")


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
    argv += ["train.steps=1000000", f"run.dir={tmp_path}", "log.every=10", "run.device=cpu"]
    env = {entry["name"]: entry.get("value", "") for entry in CONTAINER["env"]} | {"GLOO_SOCKET_IFNAME": "lo"}

    def wait_for_steps(replicas):
        deadline = time.monotonic() + 200
        while True:
            assert time.monotonic() < deadline
            start = [{"mesh": {}}, *read_records(tmp_path / "starts.jsonl")][-1]
            last = [{"step": 0}, *read_records(tmp_path / "metrics.jsonl")][-1]
            if start["mesh"].get("replicate") == replicas and last["step"] > start["step"]:
                return start["step"]
            time.sleep(0.1)

    with ExitStack() as nodes:
        nodes.enter_context(forked(argv, env=env))
        wait_for_steps(replicas=1)
        assert run_init_container(1, *here["--rdzv-endpoint"].split(":")) is None
        nodes.enter_context(forked(argv, env=env))
        assert wait_for_steps(replicas=2) > 0  # so the first node saved when it was stopped
    steps = [row["step"] for row in training_rows(tmp_path)]
    assert steps == sorted(set(steps))
