"""What is stuck is ended, what is slow is not, and neither loses a step."""

import os
import pty
import subprocess
import sys
import termios
import threading
from unittest import mock

import pytest

import launcher
from launcher.batching.source import Prefetcher
from launcher.common import progress
from launcher.common.errors import EXIT_PREEMPTED, Unavailable
from launcher.storage.rundir import read_records
from launcher.train.run import run
from tests.forked import forked
from tests.ranks import on_ranks
from tests.support import QUICK, ROOT, command, result
from tests.train.runs import attempt, config_of, train
from tests.train.test_faults import ENDLESS, assert_stopped_and_saved

pytestmark = pytest.mark.usefixtures("no_gpus")

STALLS = ROOT / "tests/train/stalls.py"
COMMON = [word for word in QUICK if not word.startswith("model.")]
MODEL = ["model=custom", f"model.target={STALLS}:Model", "train.steps=4", "data.eval_fraction=0.2"]


def finish(*words):
    with forked(command(*words)) as process:
        output, _ = process.communicate(timeout=180)
    return process.returncode, output


def evaluations(run_dir):
    return [row for row in read_records(run_dir / "metrics.jsonl") if "eval_loss" in row]


@pytest.mark.slow
def test_a_rank_that_ticks_computes_or_compiles_keeps_the_job_alive(corpus, tmp_path):
    slow = f"callbacks=[{STALLS}:work_slowly]"
    status, output = finish(*QUICK, *corpus, slow, "run.nproc=2", "run.timeout=3", f"run.dir={tmp_path}")
    assert status == 0, output


@pytest.mark.slow
def test_a_call_that_does_nothing_is_stuck_though_the_lease_is_renewed(corpus):
    stuck = f"callbacks=[{STALLS}:hang_in_a_download]"
    status, output = finish(*QUICK, *corpus, stuck, "run.timeout=4", "run.dir=memory://run")
    assert status == 1
    assert "rank 0 in hang_in_a_download" in output


@pytest.mark.slow
def test_a_rank_that_freezes_before_the_first_step_is_named(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("STALL", "build:SIGSTOP")
    status, output = finish(*COMMON, *corpus, *MODEL, "run.nproc=2", "run.timeout=3", f"run.dir={tmp_path}")
    assert status == 1
    assert "rank 1 gave no answer" in output


@pytest.mark.slow
def test_a_hang_in_the_last_evaluation_leaves_the_checkpoint_and_ends_the_eval_verb(
    corpus, tmp_path, monkeypatch
):
    words = [*COMMON, *corpus, *MODEL, "run.timeout=3", f"run.dir={tmp_path}"]
    monkeypatch.setenv("STALL", "score:600")
    assert finish(*words)[0] == 1
    assert (tmp_path / "checkpoints/step_00000004/manifest.json").exists()
    status, output = finish("eval", str(tmp_path), "run.trust_code=true")
    assert status == 1
    assert "The run is stuck" in output


def test_a_stop_cuts_an_evaluation_short_and_the_same_command_makes_it_up(corpus, tmp_path, monkeypatch):
    words = [*COMMON, *corpus, *MODEL, "eval.every=2"]
    assert finish(*words, f"run.dir={tmp_path}/calm")[0] == 0
    calm, run_dir = evaluations(tmp_path / "calm"), tmp_path / "run"
    assert [row["step"] for row in calm] == [2, 4]

    monkeypatch.setenv("STALL", "score:SIGTERM")
    assert finish(*words, f"run.dir={run_dir}")[0] == EXIT_PREEMPTED
    assert (result(run_dir)["step"], evaluations(run_dir)) == (2, [])
    monkeypatch.delenv("STALL")
    for _ in range(2):  # the second time there is nothing left to do
        assert finish(*words, f"run.dir={run_dir}")[0] == 0
        assert evaluations(run_dir) == calm
        assert result(run_dir)["eval_loss"] == calm[-1]["eval_loss"]


def test_a_run_saves_when_its_terminal_closes(corpus, tmp_path):
    terminal, line = pty.openpty()
    termios.tcsetwinsize(line, (24, 200))  # the progress bar needs room for the loss
    argv = command(*QUICK, *corpus, ENDLESS, "run.nproc=2", f"run.dir={tmp_path}")
    argv = ["env", "--default-signal=HUP", *argv]  # the tests themselves may run under nohup
    process = subprocess.Popen(["setsid", "--ctty", *argv], stdin=line, stdout=line, stderr=line)
    try:
        os.close(line)
        seen = b""
        while b"loss" not in seen:
            seen += os.read(terminal, 4096)
        os.close(terminal)
        assert process.wait(120) == EXIT_PREEMPTED
    finally:
        process.kill()
    assert_stopped_and_saved(tmp_path, "SIGHUP")


def test_under_nohup_a_hang_up_is_no_reason_to_stop():
    code = "import signal; from launcher.common.scheduler import STOP_SIGNALS as s; exit(signal.SIGHUP in s)"
    assert (
        subprocess.run(["nohup", sys.executable, "-c", code], timeout=60, capture_output=True).returncode == 0
    )


def test_a_heartbeat_is_no_progress():
    def beat():
        progress.ignore_this_thread()
        with progress.working():
            seen.append(progress.is_working())

    before, seen = progress.ticks(), []
    (thread := threading.Thread(target=beat)).start()
    thread.join()
    assert (progress.ticks(), seen) == (before, [False])


def _train_into_an_outage(world, corpus, run_dir):
    take = Prefetcher.batch

    def fail_at_step_4(loader, step):
        if step == 4:
            raise Unavailable("Cannot reach the data.")
        return take(loader, step)

    with mock.patch.object(Prefetcher, "batch", fail_at_step_4):
        return attempt(run, config_of(corpus, f"run.dir={run_dir}")).value.exit_status


def test_an_outage_of_the_data_saves_and_stops(corpus, tmp_path):
    assert on_ranks(2, _train_into_an_outage, corpus, tmp_path) == [EXIT_PREEMPTED] * 2
    assert_stopped_and_saved(tmp_path, "an outage of the data's server")
    assert result(tmp_path)["step"] == 3


def test_ranks_that_share_the_weights_write_what_one_process_writes(corpus, tmp_path):
    (outcome,) = train(corpus, f"run.dir={tmp_path} train.steps=20 optim.lr=1e-2 log.sample=12", ranks=2)
    alone = launcher.generate(tmp_path, "", max_tokens=12)
    assert alone
    assert f"\n{alone}\n" in outcome.output
    for way in ("run.nproc=3", "offload=cpu"):
        assert finish("generate", tmp_path, "", "--max-tokens", 12, way) == (0, f"{alone}\n")
