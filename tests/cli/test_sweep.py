"""Sweeps on real processes: isolation, restart and search."""

import json
import os
import re
import shlex
import signal
import socket
import time

import pytest
import yaml

from tests.cli.support import (
    ENDLESS,
    FAULTS,
    alive,
    children,
    descendants,
    forking_torchrun,
    has_logged,
    starts,
    summary,
    wait_until,
)
from tests.forked import forked, run_forked
from tests.support import QUICK, command, finish, launch, result, training_rows

pytestmark = pytest.mark.usefixtures("no_gpus")

MIDDLE_JOB_DIES = ["-m", *QUICK, "fsdp.shard_dim=first,faults.kill_rank_1,largest", "run.dir=sweep"]


def check_that_only_the_middle_job_failed(sweep):
    rows = {row["fsdp.shard_dim"]: row for row in summary(sweep)}
    assert [row["rank"] for row in rows.values()] == ["1", "2", ""]
    assert rows["faults.kill_rank_1"]["status"] == "failed"
    assert "Rank 1 was killed by SIGKILL" in rows["faults.kill_rank_1"]["reason"]
    first, last = (result(sweep / f"shard_dim-{name}") for name in ("first", "largest"))
    assert first["mesh"]["shard"] == last["mesh"]["shard"] == 2
    assert last["eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-5)


def test_under_torchrun_a_job_that_dies_on_one_rank_leaves_the_others_alone(tmp_path, corpus):
    (tmp_path / "faults.py").write_text(FAULTS)
    start = forking_torchrun("--standalone", "--nproc-per-node=2")
    with forked([*start, *MIDDLE_JOB_DIES, *corpus], cwd=tmp_path) as process:
        output = finish(process, status=1, timeout=300)
    check_that_only_the_middle_job_failed(tmp_path / "sweep")
    assert output.count("Continue the best job") == 1


def test_the_same_on_two_nodes(tmp_path, corpus):
    (tmp_path / "faults.py").write_text(FAULTS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank):
        flags = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return forked([*forking_torchrun(*flags), *MIDDLE_JOB_DIES, *corpus], cwd=tmp_path)

    with node(0) as first, node(1) as second:
        outputs = [process.communicate(timeout=300)[0] for process in (first, second)]
    assert first.returncode == second.returncode == 1, outputs
    check_that_only_the_middle_job_failed(tmp_path / "sweep")


@pytest.mark.slow
def test_a_sweep_that_is_stopped_then_killed_goes_on_where_it_was(tmp_path, corpus):
    sweep = tmp_path / "sweep"
    short, long, later = (sweep / f"steps-{steps}" for steps in (2, 100000, 3))
    base = ["-m", *ENDLESS, *corpus, "sweep.parallel=1", "checkpointing.every=2", f"run.dir={sweep}"]
    three_jobs = command(*base, "train.steps=2,100000,3")

    with forked(three_jobs) as process:
        wait_until(has_logged(long), process)
        assert "Another sweep is running" in run_forked(*base, "train.steps=2,3", status=2)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        output, _ = process.communicate(timeout=100)
    assert process.returncode == 75, output
    assert [row["status"] for row in summary(sweep)] == ["completed", "stopped", "waiting"]
    saved = result(long)["step"]

    with forked(three_jobs) as process:
        wait_until(has_logged(long, saved + 4), process)
        family = descendants(process.pid)
        process.kill()
        process.communicate(timeout=100)  # the pipe closes with the last of them
        time.sleep(0.2)
        assert len(family) >= 2
        assert not any(map(alive, family))

    stop_at = training_rows(long)[-1]["step"] + 2
    run_forked(*base, "train.steps=2,100000,3,4", f"train.stop_at={stop_at}")
    assert [starts(job) for job in (short, long, later, sweep / "steps-4")] == [1, 3, 1, 1]
    assert [row["step"] for row in training_rows(long)] == list(range(1, stop_at + 1))


def test_failures_of_each_kind_side_by_side_and_their_retry(tmp_path, corpus):
    options = {
        "good": "optim: {lr: 1e-2}",
        "diverges": "optim: {lr: 1e30}\ntrain: {max_skipped: 1}",
        "crashes": "fsdp: {shard_dim: faults.raise_on_rank_1}\nrun: {nproc: 2}",
        "dies": "fsdp: {shard_dim: faults.kill_rank_1}\nrun: {nproc: 2}",
        "starves": "fsdp: {shard_dim: faults.run_out_of_memory}",
        "misfits": "mesh: {cp: 3}",
    }
    (tmp_path / "faults.py").write_text(FAULTS)
    (tmp_path / "recipe").mkdir()
    for name, text in options.items():
        (tmp_path / "recipe" / f"{name}.yaml").write_text(text)
    common = ["-m", "--config-dir", tmp_path, *QUICK, *corpus, "sweep.parallel=2", "run.dir=my sweep"]
    sweep = tmp_path / "my sweep"

    output = run_forked(*common, f"recipe={','.join(options)},absent", status=1, cwd=tmp_path)
    assert output.index("recipe-diverges: starting") < output.index("recipe-good: completed")
    rows = {row["recipe"]: row for row in summary(sweep)}
    assert [row["status"] for row in rows.values()] == ["completed", *["failed"] * 6]
    causes = {
        "diverges": "finite",
        "starves": "out of memory",
        "crashes": "user's bug",
        "dies": "Rank 1 was killed by SIGKILL",
        "misfits": "not divide",
        "absent": "no option",
    }
    assert all(cause in rows[name]["reason"] for name, cause in causes.items()), rows
    assert (
        yaml.safe_load((sweep / "recipe-good" / "config.yaml").read_text())["logger"]["group"] == sweep.name
    )

    (tmp_path / "mended").touch()
    output = run_forked(*common, "recipe=good,crashes", cwd=tmp_path)
    assert result(sweep / "recipe-crashes")["status"] == "completed"
    assert starts(sweep / "recipe-good") == 1

    advice = shlex.split(output.partition("Continue the best job: ")[2].splitlines()[0])
    run_forked(*advice[3:], cwd=tmp_path)
    assert result(sweep / summary(sweep)[0]["job"])["step"] == 12


def test_an_optuna_study_outlives_failed_trials(tmp_path, corpus):
    study = ["-m", "recipe=search_lr", *QUICK, *corpus, "mesh.cp=1,3", "schedule.warmup=2", "run.dir=study"]
    run_forked(*study, "hydra.sweeper.n_trials=4", status=1, cwd=tmp_path)
    rows = summary(tmp_path / "study")
    assert {(row["mesh.cp"], row["status"]) for row in rows} == {("1", "completed"), ("3", "failed")}
    assert len(rows) == 4
    assert "schedule.warmup" not in rows[0]
    found = yaml.safe_load((tmp_path / "study" / "optimization_results.yaml").read_text())
    assert found["best_value"] == float(rows[0]["eval_loss"])
    assert found["best_params"]["optim.lr"] == float(rows[0]["optim.lr"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_submitit_saves_requeues_and_resumes_a_job_of_two_tasks(tmp_path, corpus):
    job = tmp_path / "sweep" / "run"
    submitit = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    with forked(command(*submitit, *ENDLESS, *corpus, f"run.dir={job.parent}")) as process:

        def signal_tasks(number):
            [controller] = children(process.pid)
            for task in children(controller):
                os.kill(task, number)

        wait_until(has_logged(job), process)
        signal_tasks(signal.SIGUSR2)  # what Slurm sends before the time limit
        wait_until(lambda: starts(job) == 2, process)
        resumed_at = json.loads((job / "starts.jsonl").read_text().splitlines()[1])["step"]
        wait_until(has_logged(job, resumed_at + 3), process)
        signal_tasks(signal.SIGTERM)  # as scancel does
        output, _ = process.communicate(timeout=200)

    assert process.returncode == 75, output
    assert result(job)["step"] > resumed_at >= 2
    assert result(job)["mesh"]["shard"] == 2
    assert [row["step"] for row in training_rows(job)] == list(range(1, result(job)["step"] + 1))


CHECKS_SECRETS = """
class Check:
    def __init__(self, api_key, address):
        assert (api_key[::-1], address[::-1]) == ("terces-depyt", "terces-tnemnorivne")

    def after_step(self, *_):
        pass
"""


@pytest.mark.slow
def test_submitit_runs_a_sweep_stores_no_secret_and_submits_only_what_is_not_done(tmp_path, corpus):
    (tmp_path / "check.py").write_text(CHECKS_SECRETS)
    callback = "callbacks=[{target: 'check.py:Check', args: {api_key: typed-secret, address: '${oc.env:X}'}}]"
    sweep = ["-m", "hydra/launcher=submitit_local", *QUICK, *corpus, callback, "run.dir=sweep"]
    sweep.append("logger.project=a;touch hacked,$(touch hacked)")
    output = run_forked(*sweep, cwd=tmp_path, env={"X": "environment-secret"})
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["completed"] * 2, output
    assert not list(tmp_path.rglob("hacked"))
    files = [file for file in (tmp_path / "sweep").rglob("*") if file.is_file()]
    assert any(file.suffix == ".pkl" for file in files)
    assert not [file for file in files if re.search(b"(typed|environment)-secret", file.read_bytes())]
    assert "Submitting" not in run_forked(*sweep, cwd=tmp_path, env={"X": "environment-secret"})


PRETEND_GPUS = """
import os
from launcher.sweep import pool
from launcher.launch import processes

pool._gpus = lambda: ["4", "6"]

def note_device(*_):
    open("device" + os.environ["CUDA_VISIBLE_DEVICES"], "w").close()

{patch}

if __name__ == "__main__":
    from launcher.cli.main import main
    main()
"""


def test_jobs_get_one_gpu_each(tmp_path, corpus):
    (tmp_path / "pretend.py").write_text(PRETEND_GPUS.format(patch="pool.run_job = note_device"))
    run_forked("-m", *QUICK, *corpus, "seed=1,2", module="pretend", cwd=tmp_path, status=75)
    assert sorted(file.name for file in tmp_path.glob("device*")) == ["device4", "device6"]


@pytest.mark.slow
def test_where_there_are_gpus_a_job_is_spawned(tmp_path, corpus):
    (tmp_path / "pretend.py").write_text(PRETEND_GPUS.format(patch="processes.has_gpu_driver = lambda: True"))
    launch(
        "-m", *QUICK, *corpus, "seed=1", "fsdp.shard_dim=pretend.note_device", module="pretend", cwd=tmp_path
    )
    assert [file.name for file in tmp_path.glob("device*")] == ["device4"]
