"""Runs, sweeps and exports in a bucket of a real server, against the same on a disk."""

import json
import os
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import launcher
from launcher.checkpoint import tensors
from launcher.checkpoint.resume import find_checkpoint
from launcher.common.errors import Unavailable, UsageError
from launcher.config.hydra.compose import load_config
from launcher.storage import lock, retries
from launcher.storage.files import location
from launcher.storage.lock import RunLock
from launcher.storage.remote import LeaseLost
from launcher.storage.rundir import RunDirectory, read_records
from launcher.train.callbacks import Callback
from launcher.train.run import run
from tests.forked import forked
from tests.ranks import on_ranks
from tests.s3 import SECRET
from tests.support import QUICK, command, finish
from tests.train.runs import attempt, config_of, train

SAVING = "checkpointing.every=2 checkpointing.keep=2"


@pytest.fixture(scope="module")
def calm(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("calm") / "run"
    train(corpus, f"run.dir={path} {SAVING}")
    return path


def assert_same_run(url, calm):
    found, expected = (
        [row for row in read_records(RunDirectory(path).metrics_file) if "batch_id" in row]
        for path in (url, calm)
    )
    assert [(row["step"], row["batch_id"]) for row in found] == [(r["step"], r["batch_id"]) for r in expected]
    assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in expected], rel=1e-5)


def cli(*words, cwd, status=0):
    with forked(command(*words), cwd=cwd) as process:
        return finish(process, status, 200)


def train_in_small_files(world, corpus, commands):
    with mock.patch.object(tensors, "FILE_BYTES", 30_000):
        return [attempt(run, world.run_on_rank0(partial(config_of, corpus, line))).value for line in commands]


@pytest.mark.slow
def test_a_run_reshards_rewinds_and_branches_on_a_server_that_fails(corpus, calm, s3, tmp_path):
    url = f"{s3.url}/run"
    s3.fail(0.05)
    train(
        corpus, f"run.dir={url} {SAVING} train.stop_at=3 logger=tensorboard profile.start=2 profile.steps=1"
    )
    rewind = f"resume={url}/checkpoints/step_00000002"
    commands = [f"{rewind} mesh=fsdp_tp train.stop_at=5", f"{rewind} mesh=fsdp_pp"]
    commands += [f"resume={url}/checkpoints/step_00000005 run.dir={tmp_path}/down"]
    commands += [f"resume={calm}/checkpoints/step_00000004 run.dir={s3.url}/up"]
    results = on_ranks(2, train_in_small_files, corpus, commands)[0]
    assert [getattr(result, "step", result) for result in results] == [5, 6, 6, 6]
    assert s3.failures > 10
    for path in (url, tmp_path / "down", f"{s3.url}/up"):
        assert_same_run(path, calm)

    s3.files.get(f"{url}/", f"{tmp_path}/copy", recursive=True)  # it is an ordinary run directory
    copy = tmp_path / "copy"
    assert_same_run(copy, calm)
    assert [row["step"] for row in read_records(copy / "starts.jsonl")] == [0, 2, 5]
    assert list(RunDirectory(copy).checkpoints()) == [5, 6]
    assert find_checkpoint(next(copy.glob("superseded/*"))).progress.step == 3
    assert len(list(find_checkpoint(copy).path.glob("__1_*"))) > 1
    assert all(any(copy.glob(name)) for name in ("profile/*rank0.trace.json", "tensorboard/events*"))
    assert "Completed step 6" in (copy / "train.log").read_text()
    assert not [file for file in copy.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    weights = [{"model.norm.weight": torch.empty(32)} for _ in range(2)]
    for loaded, path in zip(weights, (copy, calm), strict=True):  # by torch's own reader
        dcp.load(loaded, checkpoint_id=path / "checkpoints/step_00000006", no_dist=True)
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_a_resume_downloads_a_checkpoint_once_and_passes_over_bad_ones(corpus, calm, s3):
    url = f"{s3.url}/run"
    train(corpus, f"run.dir={url} checkpointing.every=2", ranks=2)
    s3.requests.clear()
    train(corpus, f"resume={url}", ranks=2)
    shards = s3.files.glob(f"{url}/checkpoints/step_00000006/*.distcp")
    downloaded = sum(request.received for request in s3.requests if ".distcp" in request.path)
    assert 1 <= downloaded / sum(map(s3.files.size, shards)) < 1.25

    s3.files.rm_file(f"{url}/checkpoints/step_00000006/manifest.json")
    s3.files.rm_file(f"{url}/result.json")
    shard = f"{url}/checkpoints/step_00000004/__1_0_0.distcp"
    s3.files.pipe_file(shard, s3.files.cat_file(shard)[::-1])
    (outcome,) = train(corpus, f"resume={url}")
    assert "does not match its checksum" in outcome.output
    assert "Resuming after step 2" in outcome.output
    assert_same_run(url, calm)


def train_into_an_outage(world, config):
    os.environ[retries.PATIENCE] = "1"
    return attempt(run, config).value


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["step_00000004/__1_", "step_00000004/manifest"])
def test_a_long_outage_stops_every_rank_and_loses_nothing(corpus, calm, s3, failing):
    config = config_of(corpus, f"run.dir={s3.url}/run {SAVING}")
    s3.fail(matching=failing, faults=["503", "drop"])
    errors = on_ranks(2, train_into_an_outage, config)
    assert [(type(error), error.exit_status) for error in errors] == [(Unavailable, 75)] * 2
    s3.heal()
    assert RunDirectory(config.run.dir).read_result().exit_status == 75
    (outcome,) = train(corpus, f"run.dir={s3.url}/run {SAVING}")
    assert "Resuming after step 2" in outcome.output
    assert_same_run(config.run.dir, calm)


def train_and_be_taken_over(world, config):
    lock.SECONDS = 0.5

    def take_over(loop, result):
        folder = location(config.run.dir)
        (folder / ".lease/00000009").write_bytes(b"{}", fenced=False)
        retries.pause(lock.SECONDS)

    return attempt(run, config, [Callback(take_over, every=3)]).value


def test_a_run_that_has_lost_its_lease_writes_no_more(corpus, s3):
    config = config_of(corpus, f"run.dir={s3.url}/run checkpointing=sync {SAVING}")
    assert list(map(type, on_ranks(2, train_and_be_taken_over, config))) == [LeaseLost] * 2
    writes = [request.path for request in s3.requests if request.method in ("PUT", "DELETE")]
    later = writes[next(i for i, path in enumerate(writes) if path.endswith("00000009")) :]
    assert all("/.lease/" in path for path in later), later


@pytest.mark.slow
def test_the_same_command_takes_over_after_a_kill_and_the_verbs_read_the_run(corpus, calm, s3, tmp_path):
    url = f"{s3.url}/run"
    words = [*QUICK, *corpus, "precision=fp32", f"run.dir={url}", "resume=never", *SAVING.split()]
    with forked(command(*words, "checkpointing=sync", "logger=wandb"), cwd=tmp_path) as process:
        next(line for line in process.stdout if "Saved step 2" in line)
        os.killpg(process.pid, signal.SIGKILL)
    assert "Resuming after step" in cli(*words, "logger=wandb", cwd=tmp_path)
    assert_same_run(url, calm)
    assert s3.files.glob(f"{url}/wandb/offline-run-*/*.wandb")

    scores = json.loads(cli("eval", url, cwd=tmp_path).splitlines()[-1])
    assert scores["eval_loss"] == pytest.approx(RunDirectory(calm).read_result().eval_loss)
    assert cli("preview", url, "--step=5", cwd=tmp_path) == cli("preview", calm, "--step=5", cwd=tmp_path)
    assert f"{url}/report.html" in cli("report", url, cwd=tmp_path)
    assert b'data-metric="loss"' in s3.files.cat_file(f"{url}/report.html")
    (found,) = json.loads(cli("status", url, "--json", cwd=tmp_path))["runs"]
    assert found["status"] == "completed" and 0 <= found["checkpoint_age_seconds"] < 600
    assert not list(tmp_path.iterdir())

    sampling = {"max_tokens": 8, "temperature": 0}
    assert launcher.generate(url, "mesh", **sampling) == launcher.generate(calm, "mesh", **sampling)
    s3.files.pipe({f"{s3.url}/out/{name}": b"" for name in (".unfinished-export", "0.shard", "7.shard")})
    assert str(launcher.export(url, f"{s3.url}/out")) == f"{s3.url}/out"
    launcher.export(calm, tmp_path / "local")
    s3.files.get(f"{s3.url}/out/", f"{tmp_path}/remote", recursive=True)
    assert sorted(os.listdir(tmp_path / "remote")) == sorted(os.listdir(tmp_path / "local"))  # noqa: PTH208
    torch.testing.assert_close(
        *(load_file(next(tmp_path.glob(f"{p}/*.safetensors"))) for p in ("remote", "local"))
    )
    with pytest.raises(UsageError, match="overwrites nothing"):
        launcher.export(url, f"{s3.url}/out")
    (outcome,) = train(corpus, f"run.dir={tmp_path}/new train.init_from={url} train.steps=1")
    assert f"Starting from the model of {url}/checkpoints/step_00000006" in outcome.output


@pytest.mark.slow
def test_a_sweep_lives_in_a_bucket(corpus, s3, tmp_path):
    url = f"{s3.url}/sweep"
    words = [
        "-m",
        *QUICK,
        *corpus,
        "optim.lr=0.01,0.03",
        f"run.dir={url}",
        "sweep.parallel=2",
        "resume=never",
    ]
    assert f"resume={url}/lr-0.0" in cli(*words, cwd=tmp_path)
    assert cli(*words, cwd=tmp_path).count("finished already") == 2
    cli("report", url, cwd=tmp_path)
    assert s3.files.cat_file(f"{url}/summary.csv").count(b"completed") == 2
    assert b"Completed step 6" in s3.files.cat_file(f"{url}/lr-0.01/console.log")
    assert s3.files.exists(f"{url}/report.html")
    assert not list(tmp_path.iterdir())


def test_bad_locations_are_refused_with_the_cure(s3, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cures = {
        "gs://bucket/run": "pip install gcsfs",
        "s4://bucket/run": "knows no s4://",
        "s3:/bucket/run": "local folder named s3:",
        "simplecache::s3://bucket/run": "local folder",
    }
    for url, cure in cures.items():
        with pytest.raises(UsageError, match=cure):
            RunLock(RunDirectory(url)).acquire()
    with pytest.raises(UsageError, match="is not a folder"):
        load_config([f"resume={s3.url}/none"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    type(s3.files).clear_instance_cache()
    with pytest.raises(UsageError, match="keys"):
        RunLock(RunDirectory(f"{s3.url}/run")).acquire()
    with pytest.raises(UsageError, match="keys"):
        load_config([f"resume={s3.url}/run"])
    assert not list(tmp_path.iterdir())
