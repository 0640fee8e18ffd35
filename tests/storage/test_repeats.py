"""The same command again goes on, and secrets stay out of what it stores."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from launcher.common.errors import UsageError
from launcher.common.redaction import HIDDEN, without_credentials
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.storage.rundir import RunDirectory, read_records
from tests.forked import forked
from tests.support import QUICK, command, finish, training_rows
from tests.train.runs import train

SECRET = "hunter2-of-the-tests"


def began_at(path):
    return [row["step"] for row in read_records(path / "starts.jsonl")]


@pytest.mark.slow
def test_a_rewind_happens_once_for_each_command(corpus, tmp_path):
    rewind = f"resume={tmp_path}/checkpoints/step_00000002 train.steps=9"
    *_, gone = train(
        corpus,
        f"run.dir={tmp_path} checkpointing.every=1 checkpointing.keep=4 train.stop_at=3",
        f"{rewind} train.stop_at=4",
        f"{rewind} train.stop_at=5 train.micro_batch=1",  # goes on
        f"{rewind} train.stop_at=3 optim.lr=0.01",  # other settings
        f"{rewind} train.stop_at=7 optim.lr=0.01 run.rewind=1",  # the same again, on purpose
        f"{rewind} optim.lr=0.01 run.rewind=1",  # step 2 has been pruned
        f"resume={tmp_path} optim.lr=0.01",
        f"resume={tmp_path} train.steps=3",
    )
    assert "is at step 9" in str(gone.value)
    assert began_at(tmp_path) == [0, 2, 2, 2, 7, 9]
    assert sorted(len(training_rows(path)) for path in tmp_path.glob("superseded/*")) == [3, 3, 5]
    assert [row["step"] for row in training_rows(tmp_path)] == list(range(1, 10))
    assert "is gone" in str(train(corpus, f"{rewind} optim.lr=0.5")[0].value)


@pytest.mark.slow
def test_a_branch_and_a_fresh_start_go_on_whatever_became_of_their_origin(corpus, tmp_path):
    origin, branch = tmp_path / "origin", tmp_path / "branch"
    fresh, branching = f"run.dir={origin} resume=never", f"resume={origin} run.dir={branch}"
    outcomes = train(
        corpus,
        *(f"{fresh} train.stop_at=1", f"{fresh} train.stop_at=2", f"{branching} train.stop_at=3"),
        *(f"{fresh} optim.lr=0.5", f"{branching} optim.lr=0.5"),
        *(f"resume={origin} optim.lr=0.7", f"{branching} train.stop_at=4"),
    )
    assert all("holds a run" in str(outcome.value) for outcome in outcomes[3:5])
    assert began_at(origin) == [0, 1, 2]
    shutil.rmtree(origin)
    assert train(corpus, branching)[0].value.status == "completed"
    assert began_at(branch) == [0, 1, 2, 3, 4]
    assert max(row["lr"] for row in training_rows(branch)) < 0.01


@pytest.mark.slow
def test_nothing_from_the_environment_is_stored_and_the_run_resumes(corpus, tmp_path, monkeypatch):
    shutil.copytree(Path(corpus[1].partition("=")[2]).parent, tmp_path / SECRET)
    monkeypatch.setenv("DATA", f"{tmp_path}/{SECRET}/")
    monkeypatch.setenv("TOKEN", SECRET)
    words = [*QUICK, "data=files", "data.path=${oc.env:DATA}train.jsonl", "vars.token=${oc.env:TOKEN}"]
    words += ["logger=wandb", "vars.more=[a,b-${vars.token}]", f"vars.url=https://me:{SECRET}x@127.0.0.1/a"]
    output = ""
    for more in (
        ["-m", *words, "seed=1", "run.dir=sweep", "train.stop_at=2"],
        ["-m", *words, "seed=1", "run.dir=sweep", "train.stop_at=3"],
        ["resume=sweep/run", "logger=none"],
        ["report", "sweep/run"],
    ):
        with forked(command(*more), cwd=tmp_path) as process:
            output += finish(process, 0, 200)
    assert began_at(tmp_path / "sweep/run") == [0, 2, 3]
    assert SECRET not in output
    files = [path for path in (tmp_path / "sweep").rglob("*") if path.is_file()]
    assert not [str(path) for path in files if SECRET.encode() in path.read_bytes()]


def test_a_stored_config_reads_a_changed_variable_only_with_consent(tmp_path, monkeypatch):
    for name, value in {"TOKEN": SECRET, "STEPS": "77", "KIND": "bf16", "FOLDER": f"{tmp_path}/"}.items():
        monkeypatch.setenv(name, value)
    words = [
        "logger.project=${oc.env:TOKEN}",
        "train.steps=${oc.env:STEPS}",
        "data.tokenizer=${oc.env:FOLDER}",
    ]
    config = load_config([*words, "precision.param_dtype=${oc.env:KIND}", "logger.group=${oc.env:NONE,g}"])
    RunDirectory(tmp_path).write_config(config)
    text = (tmp_path / "config.yaml").read_text()
    assert SECRET not in text
    assert str(tmp_path) not in text
    assert yaml.safe_load(text)["train"]["steps"] == 77
    resume = f"resume={tmp_path}"
    monkeypatch.delenv("STEPS")
    monkeypatch.delenv("KIND")
    assert load_config([resume]) == replace(config, resume=str(tmp_path))

    monkeypatch.setenv("TOKEN", "another-value")
    with pytest.raises(UsageError, match=r"logger\.project came from the environment variable TOKEN"):
        load_config([resume])
    assert "another-value" not in load_stored_config(tmp_path).logger.project
    for cure in ("run.trust_code=true", words[0]):
        assert load_config([resume, cure]).logger.project == "another-value"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss@host/run", f"sftp://me:{HIDDEN}@host/run"),
        ("https://token@host/a?sig=1&v=2 b", f"https://{HIDDEN}@host/a?sig={HIDDEN}&v=2 b"),
        *((url, url) for url in ("s3://b/part-?.jsonl", "abfs://c@account/x", "hf://datasets/a/b@main/x")),
    ],
)
def test_credentials_in_a_url_are_hidden(url, shown):
    assert without_credentials(url) == without_credentials(shown) == shown
