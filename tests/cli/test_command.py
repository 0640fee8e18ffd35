"""One run from the command line: its ranks, its messages and its exit status."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from launcher.cli.main import main
from tests.cli.support import ENDLESS, FAULTS, alive, children, has_logged, wait_until, without_torch
from tests.forked import forked, run_forked
from tests.support import QUICK, ROOT, command, launch, result, training_rows

pytestmark = pytest.mark.usefixtures("no_gpus")


def test_help_names_the_subcommands_and_the_options():
    output = launch("--help")
    assert all(
        word in output
        for word in ("launcher report runs", "launcher generate runs", "hsdp_cp", "activation checkpoint")
    )


def test_hydras_flags(tmp_path):
    assert yaml.safe_load(run_forked("mesh=ddp", "--cfg", "job", "optim.lr=0.5"))["optim"]["lr"] == 0.5
    assert "mesh: ddp" in run_forked("mesh=ddp", "--info", "defaults-tree")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--cfg job", "lr: 0.003"),
        ("--hydra-help", "-sc install=bash"),
        ("-sc query=bash", "mesh=hsdp_cp"),
        ("export --help", "bf16"),
    ],
)
def test_help_texts_pass_the_check_of_python_3_14(monkeypatch, capsys, arguments, shown):
    add = argparse.ArgumentParser.add_argument

    def add_and_check(*args, **options):
        action = add(*args, **options)
        assert (action.help or "") % vars(action) is not None
        return action

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_and_check)
    monkeypatch.setattr(sys, "argv", ["launcher", *arguments.split()])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COMP_LINE", "meshlaunch mesh=")
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 0
    assert shown in capsys.readouterr().out
    assert argparse.ArgumentParser.add_argument is add_and_check


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optim.lrr=1"], "did you mean optim.lr?"),
        (["mesh.cp=3", "run.nproc=8"], "mesh.cp=3 does not divide 8 processes"),
        (["reprot", "runs"], "python -m launcher report"),
        (["-m", "seed=range(1000)", "optim.lr=1,2"], "2000 jobs, and sweep.max_jobs is 256"),
        (["-m", "seed=1,2", "train.steps=0"], "train.steps=0 is not valid"),
    ],
)
def test_a_mistake_is_one_line_and_needs_no_torch(tmp_path, arguments, message):
    output = launch(*arguments, status=2, cwd=tmp_path, env=without_torch(tmp_path))
    assert message in output
    assert output.count("\n") == 1


def test_a_mistake_is_told_once_under_torchrun(tmp_path):
    output = run_forked("mesh.cp=2", torchrun=3, status=None, cwd=tmp_path)
    assert output.count("mesh.cp=2 does not divide 3") == 1


def test_an_error_on_all_ranks_comes_through_once(tmp_path):
    output = run_forked("run.nproc=2", "data=files", "data.path=absent.txt", status=2, cwd=tmp_path)
    assert output.count("absent.txt") == 1
    assert "Traceback" not in output


def test_a_crash_on_one_rank_is_named_with_its_traceback_alone(tmp_path, corpus):
    (tmp_path / "faults.py").write_text(FAULTS)
    fault = "fsdp.shard_dim=faults.raise_on_rank_1"
    output = run_forked(*QUICK, *corpus, fault, "run.nproc=2", status=1, cwd=tmp_path)
    assert output.count("Traceback") == 1
    [run] = (tmp_path / "runs").iterdir()
    assert result(run)["reason"] == "Rank 1 crashed: ZeroDivisionError: the user's bug"


def test_a_run_is_stopped_resumed_from_elsewhere_killed_and_scored(tmp_path, corpus):
    run = tmp_path / "lr=1,é"
    shutil.copy(corpus[1].partition("=")[2], tmp_path / "text.jsonl")
    first = command(*ENDLESS, "data=files", "data.path=text.jsonl", "run.nproc=2", f"run.dir={run.name}")
    with forked(first, cwd=tmp_path) as process:
        wait_until(has_logged(run), process)
        process.send_signal(signal.SIGUSR1)
        output, _ = process.communicate(timeout=100)
    assert process.returncode == 75, output
    saved = result(run)["step"]

    with forked(command(f"resume={run}"), cwd=run) as process:
        wait_until(has_logged(run, saved + 3), process)
        ranks = children(process.pid)
        os.kill(ranks[1], signal.SIGKILL)
        output, _ = process.communicate(timeout=100)
        assert not any(map(alive, ranks))
    assert process.returncode == 1
    assert output.count("Rank 1 was killed by SIGKILL") == 1
    assert "Traceback" not in output
    assert result(run)["status"] == "failed"
    assert result(run)["step"] == training_rows(run)[-1]["step"]

    scores = json.loads(run_forked("eval", run, corpus[2], "run.nproc=2").splitlines()[-1])
    assert scores["step"] == saved
    assert scores["eval_tokens"] > 0


POLICY = """
import os, sys

def note(parameter):
    open(f"policy{os.sched_getscheduler(0)}", "w").close()

if __name__ == "__main__":
    import launcher
    launcher.Trainer(launcher.load_config(sys.argv[1:])).run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
@pytest.mark.parametrize(("module", "policy"), [("launcher", "SCHED_BATCH"), ("policy", "SCHED_OTHER")])
def test_the_command_tunes_its_process_and_the_library_does_not(tmp_path, corpus, module, policy):
    (tmp_path / "policy.py").write_text(POLICY)
    settings = [*QUICK, *corpus, "train.steps=1", "run.device=cpu", "fsdp.shard_dim=policy.note"]
    run_forked(*settings, module=module, cwd=tmp_path)
    assert (tmp_path / f"policy{getattr(os, policy)}").exists()


def test_preview_takes_flags_among_its_overrides(tmp_path):
    (tmp_path / "text.txt").write_text("a word to look for " * 20)
    arguments = ["data=files", "--count", "1", "data.path=text.txt", "train.seq_len=64"]
    assert "word to look" in run_forked("preview", *arguments, cwd=tmp_path)


@pytest.mark.slow
def test_the_installed_wheel_runs_beside_a_users_own_folders(tmp_path, corpus):
    site, project = tmp_path / "site", tmp_path / "project"

    def call(*argv, cwd=project):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        done = subprocess.run(argv, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for name in ("models/__init__.py", "models/tiny.yaml", "conf/config.yaml", "recipes/search_lr.yaml"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("this is not ours: [")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    install = ["install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    call(sys.executable, "-m", "pip", *install)

    script = site / "bin" / "meshlaunch"
    assert str(site / "launcher" / "conf") in call(script, "--info", "searchpath")
    assert all(text in call(script, "--help", "mesh") for text in ("ZeRO-3", "mesh=hsdp_cp"))
    assert "steps: 150" in call(script, "recipe=search_lr", "--cfg", "job")
    (project / "models" / "__init__.py").write_text("def place(parameter): return None")
    call(script, *QUICK, *corpus, "run.dir=run", "fsdp.shard_dim=models.place")
    assert result(project / "run")["status"] == "completed"
    call(script, "report", "run")
    assert (project / "run" / "report.html").read_text().count('<div class="chart"') == 8
