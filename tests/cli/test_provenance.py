"""What a start records of its software, and what a resume says of it."""

import hashlib
import json
import os
import subprocess

import pytest
import torch

from launcher.checkpoint.fingerprints import describe_drift, provenance
from launcher.config.hydra.compose import load_config
from tests.cli.support import write
from tests.forked import run_forked
from tests.support import QUICK, ROOT

MODEL = (ROOT / "docs/examples/my_model.py").read_text()


def commit(folder):
    """The id of a new commit of the folder's Python files."""
    nobody = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ("init -b main", "add *.py", "commit -m work", "rev-parse HEAD"):
        output = subprocess.check_output([*git, *words.split()], env=nobody, text=True, timeout=60)
    return output.strip()


@pytest.mark.usefixtures("no_gpus")
def test_a_branch_says_what_changed_since_the_start_that_saved_its_checkpoint(tmp_path, corpus):
    first = commit(write(tmp_path, {"my.py": MODEL}))
    model = ["model=custom", "model.target=my.py:MyModel", "model.args={dim:16,layers:1,heads:2,context:32}"]
    settings = [*QUICK[3:], *corpus, *model, "train.steps=1"]
    run_forked(*settings, "run.dir=run", cwd=tmp_path)
    start = json.loads((tmp_path / "run/starts.jsonl").read_text())
    assert start["versions"]["torch"] == torch.__version__
    assert start["git"] == {"commit": first, "dirty": False}
    assert start["code"] == {"model.target": hashlib.sha256(MODEL.encode()).hexdigest()}

    second = commit(write(tmp_path, {"my.py": f"{MODEL}# more\n"}))
    write(tmp_path, {"my.py": f"{MODEL}# still more\n"})
    assert "changed the code" in run_forked(
        "resume=run", "run.trust_code=true", cwd=tmp_path
    )  # takes no step
    branch = ["resume=run/checkpoints/step_00000001", "run.dir=branch", "run.trust_code=true"]
    output = run_forked(*branch, "train.steps=2", cwd=tmp_path)
    assert "changed the code in the file of model.target" in output
    assert f"changed the git commit: {first[:12]} -> {second[:12]}" in output
    assert "it has uncommitted changes now" in output
    assert "version of" not in output


def test_code_is_found_in_each_form_and_an_unrecorded_past_is_not_compared(tmp_path, monkeypatch):
    files = {
        "a_package/__init__.py": "from a_package.losses import focal\nwatch = object()",
        "a_package/losses.py": "def focal(tokens): pass",
        "notes.py": "",
    }
    monkeypatch.chdir(write(tmp_path, files))
    monkeypatch.syspath_prepend(tmp_path)
    code = ["objective.target=a_package.focal", "callbacks=[a_package.watch,{target: notes.py:Note}]"]
    now = provenance(load_config(["objective=custom", *code]))
    sums = [hashlib.sha256(text.encode()).hexdigest() for text in files.values()]
    assert now["code"] == dict(zip(["callbacks[0]", "objective.target", "callbacks[1]"], sums, strict=True))

    assert describe_drift(now, now) == describe_drift({"step": 0, "time": 1.0, "mesh": {}}, now) == []
    assert describe_drift({"versions": {"torch": "1.0"}}, now) == [
        f"the version of torch: 1.0 -> {torch.__version__}"
    ]
