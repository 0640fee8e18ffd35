"""Signals, deaths and stalls, on the processes that a user would start."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from launcher.common.errors import EXIT_PREEMPTED, RankError
from tests.forked import forked
from tests.support import QUICK, ROOT, command, launch, result, started, training_rows
from tests.train.runs import train

pytestmark = pytest.mark.usefixtures("no_gpus")

ENDLESS = "train.steps=1000000"
RESTARTED = ["train.steps=60", "checkpointing.every=5", "checkpointing=sync"]


def wait_for(process, words):
    """Read the output up to a line with these words."""
    seen = ""
    for line in process.stdout:
        seen += line
        if words in " ".join(line.split()):
            return seen
    pytest.fail(f"{words!r} never came:\n{seen}")


def ranks_of(process):
    """The workers, in the order in which they were started."""
    children = psutil.Process(process.pid).children()
    return sorted(
        (child for child in children if "resource_tracker" not in str(child.cmdline())), key=lambda c: c.pid
    )


def assert_gone(workers):
    deadline = time.monotonic() + 60
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline, "a worker outlived its job"
        time.sleep(0.1)


def assert_stopped_and_saved(run_dir, reason):
    ended = result(run_dir)
    assert (ended["status"], ended["reason"]) == ("stopped", reason)
    assert (run_dir / f"checkpoints/step_{ended['step']:08d}/manifest.json").exists()
    assert [row["step"] for row in training_rows(run_dir)] == list(range(1, ended["step"] + 1))


@pytest.fixture(scope="module")
def calm(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("calm")
    train(corpus, f"run.dir={path} {' '.join(RESTARTED)}")
    return training_rows(path)


def assert_same_run(run_dir, calm):
    rows = training_rows(run_dir)
    assert [(row["step"], row["batch_id"]) for row in rows] == [
        (row["step"], row["batch_id"]) for row in calm
    ]
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in calm], rel=1e-4)
    starts = [json.loads(line)["step"] for line in (run_dir / "starts.jsonl").read_text().splitlines()]
    assert starts[-1] >= 5


# One start is not forked, so that the ranks of `python -m launcher` are seen to their exit.
@pytest.mark.parametrize(("target", "start"), [("one rank", forked), ("the terminal's group", started)])
def test_a_signal_makes_all_ranks_save_and_leave(corpus, tmp_path, target, start):
    number = signal.SIGUSR1 if target == "one rank" else signal.SIGINT
    with start(command(*QUICK, *corpus, ENDLESS, "run.nproc=2", f"run.dir={tmp_path}")) as process:
        wait_for(process, "step 2/")
        if target == "one rank":
            ranks_of(process)[1].send_signal(number)
        else:
            os.killpg(process.pid, number)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == EXIT_PREEMPTED
    assert "Traceback" not in output
    assert_stopped_and_saved(tmp_path, number.name)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_save_and_leave_when_torchrun_is_ended(corpus, tmp_path, number):
    with forked(command(*QUICK, *corpus, ENDLESS, f"run.dir={tmp_path}", torchrun=2)) as process:
        wait_for(process, "step 2/")
        workers = ranks_of(process)
        process.send_signal(number)
        process.communicate(timeout=120)
    assert_gone(workers)
    assert_stopped_and_saved(tmp_path, "SIGTERM")


def test_the_time_limit_stops_a_run(corpus, tmp_path):
    (outcome,) = train(corpus, f"run.dir={tmp_path} {ENDLESS} run.time_limit=2", ranks=2)
    assert outcome.value.exit_status == EXIT_PREEMPTED
    assert_stopped_and_saved(tmp_path, "run.time_limit")


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(corpus, tmp_path):
    with forked(command(*QUICK, *corpus, ENDLESS, "log.every=50", f"run.dir={tmp_path}")) as process:
        wait_for(process, "step 1/")
        (refused,) = train(corpus, f"run.dir={tmp_path}")
        assert "in use by another live run" in str(refused.value)
        assert process.poll() is None
        process.kill()
    (outcome,) = train(corpus, f"run.dir={tmp_path} train.stop_at=1 {ENDLESS}")
    assert outcome.value.status == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "Rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "rank 1 gave no answer")],
)
def test_a_dead_or_frozen_rank_ends_the_job_and_is_named(corpus, tmp_path, number, cause):
    with forked(
        command(*QUICK, *corpus, ENDLESS, "run.nproc=2", "run.timeout=6", f"run.dir={tmp_path}")
    ) as process:
        wait_for(process, "step 2/")
        workers = ranks_of(process)
        workers[1].send_signal(number)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 1
    assert cause in output
    assert cause in result(tmp_path)["reason"]
    assert_gone(workers)


def test_running_out_of_memory_names_the_keys_to_try(corpus, tmp_path):
    petabyte = "model.dim=65536 model.head_dim=16 model.experts=4096 model.expert_dim=524288"
    (outcome,) = train(corpus, f"run.dir={tmp_path} {petabyte}")
    assert isinstance(outcome.value, RankError)
    assert all(key in str(outcome.value) for key in ("out of memory", "train.micro_batch", "recompute=full"))
    assert result(tmp_path)["status"] == "failed"


@pytest.mark.slow
def test_torchrun_restarts_a_killed_worker_in_the_same_directory(corpus, calm, tmp_path):
    argv = command(*QUICK, *corpus, *RESTARTED, "resume=never", torchrun=2)
    argv.insert(3, "--max-restarts=1")
    with forked(argv, cwd=tmp_path) as process:
        wait_for(process, "step 7/")
        ranks_of(process)[0].kill()
        output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert_same_run(run_dir, calm)


@pytest.mark.slow
def test_two_nodes_survive_a_restart_on_one(corpus, calm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = [
        *(
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
            "--max-restarts=3",
        ),
        *(
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--rdzv-id=test",
            "--local-addr=127.0.0.1",
        ),
        *("-m", "launcher", *QUICK, *corpus, *RESTARTED, "mesh=hsdp", "log.every=1", f"run.dir={tmp_path}"),
    ]
    with ExitStack() as stack:
        nodes = [stack.enter_context(forked(agent)) for _ in range(2)]
        deadline = time.monotonic() + 200
        while not (tmp_path / "checkpoints/step_00000005").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        ranks_of(nodes[1])[0].kill()
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert result(tmp_path)["mesh"]["replicate"] == 2  # across the nodes
    assert_same_run(tmp_path, calm)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_that_is_killed_again_and_again_computes_the_same(corpus):
    script = [sys.executable, Path(ROOT, "scripts/chaos.py"), "--kills=2", "--seed=2"]
    with started([*script, *corpus, "data.streaming=true"]) as process:
        output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    assert "batches are equal" in output


@pytest.mark.slow
def test_the_headline_command_learns_on_bare_torchrun(tmp_path):
    settings = [
        "mesh=hsdp_cp",
        "precision=bf16",
        "train.steps=12",
        "train.global_batch=4",
        f"run.dir={tmp_path}",
    ]
    output = launch(*settings, torchrun=1)
    assert "replicate=1 × shard=1 × cp=1 on 1 " in output
    losses = [row["loss"] for row in training_rows(tmp_path)]
    assert losses[-1] < losses[0] - 1
