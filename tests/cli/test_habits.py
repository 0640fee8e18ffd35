"""What Hydra's users expect: keys of their own, interpolations, a YAML file, a dictionary, completion."""

import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from launcher.cli.completion import answer, complete
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.config.step import CallbackConfig, ParameterGroup
from tests.cli.support import store, summary, write
from tests.forked import run_forked
from tests.support import QUICK, environment

MINE = """
defaults:
  - base
  - override /schedule: wsd
precision: bf16
model:
  dim: ${eval:'2 * ${vars.width}'}
"""
BASE = "defaults:\n  - mesh: hsdp\n  - _self_\nvars: {width: 32}\ntrain:\n  steps: ???\n"


def test_the_keys_of_a_users_code_need_no_quotes_and_its_files_are_anchored(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"my.py": ""}))
    config = load_config(
        [
            "callbacks=[my.py:Watch,{target: my.py:Note, every: 2}]",
            "optim.groups=[{match: embed*, lr_scale: 0.1}]",
            "train.freeze=[layers.0.*]",
            *("objective=custom", "objective.target=my.py:focal", "objective.args.gamma=2"),
            *("objective.args.alpha=1", "~objective.args.alpha", "vars.path=my.py"),
        ]
    )
    assert config.callbacks == [f"{tmp_path}/my.py:Watch", CallbackConfig(f"{tmp_path}/my.py:Note", every=2)]
    assert (config.optim.groups, config.train.freeze) == ([ParameterGroup("embed*", 0.1)], ["layers.0.*"])
    assert (config.objective.target, config.objective.args) == (f"{tmp_path}/my.py:focal", {"gamma": 2})
    assert config.vars == {"path": "my.py"}


def test_interpolations_reach_vars_hydra_and_arithmetic():
    config = load_config(
        [
            *("vars.width=48", "+vars.depth.blocks=3", "mesh=ddp", "model.layers=${vars.depth.blocks}"),
            "model.dim=${eval:'max(${vars.width}, 32) * 2'}",
            "logger.group=${hydra:job.name}-${hydra:runtime.choices.mesh}",
            "run.dir=${hydra:runtime.cwd}/é",
        ]
    )
    assert (config.model.dim, config.model.layers) == (96, 3)
    assert (config.logger.group, config.run.dir) == ("meshlaunch-ddp", f"{Path.cwd()}/é")


def test_a_resume_interpolates_from_the_stored_vars(tmp_path):
    resume = store(tmp_path, "vars.steps=7")
    assert load_config([resume, "train.steps=${eval:'2 * ${vars.steps}'}"]).train.steps == 14


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=${eval:'__import__(\"os\").getpid()'}", "cannot be calculated"),
        ("seed=${eval:'(1).real'}", "cannot be calculated"),
        ("seed=${eval:'1 / 0'}", "division by zero"),
        ("run.dir=runs/${hydra:job.num}", "Only the jobs of a sweep"),
        ("train.steps=???", "add train.steps=VALUE"),
        ("absent.yaml", "absent.yaml is not a file"),
    ],
)
def test_a_mistake_names_its_cure(override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config([override])


def test_a_file_picks_options_includes_another_and_loses_to_the_command_line(tmp_path):
    file = str(write(tmp_path, {"my.yml": MINE, "base.yaml": BASE}) / "my.yml")
    common = ["schedule=wsd", "precision=bf16", "train.steps=5"]
    assert load_config([file, "train.steps=5"]) == load_config(
        [*common, "mesh=hsdp", "vars.width=32", "model.dim=64"]
    )
    changes = ["mesh=ddp", "model=small", "vars.width=8"]
    assert load_config([*changes, file, "train.steps=5"]) == load_config([*common, *changes])
    with pytest.raises(UsageError, match=re.escape("train.steps is ???")):
        load_config([file])


def test_a_runs_own_file_starts_that_run_afresh(tmp_path):
    kept = ["model=small", "mesh=hsdp_cp", r"logger.project=\${oc.env:HOME}"]
    store(tmp_path, *kept, f"run.dir={tmp_path}", "resume=never", "train.stop_at=3")
    (tmp_path / "starts.jsonl").touch()
    assert load_config([str(tmp_path / "config.yaml")]) == load_config(kept)


def test_a_dictionary_is_nested_or_dotted_and_its_values_stay():
    expected = load_config(
        ["mesh=hsdp", "mesh.cp=2", "optim.betas=[0.8,0.9]", "vars.width=64", "model.dim=64"]
    )
    given = {"mesh": "hsdp", "mesh.cp": 2, "optim": {"betas": (0.8, 0.9)}, "vars": {"width": 64}}
    assert load_config({**given, "model.dim": 64}) == expected
    assert load_config(OmegaConf.create({**given, "model": {"dim": "${vars.width}"}})) == expected
    assert load_config(asdict(expected)) == expected

    text = "a,'b'=${oc.env:HOME}"
    config = load_config({"run": {"dir": Path(text)}, "train.freeze": [text]})
    assert (config.run.dir, config.train.freeze) == (text, [text])
    with pytest.raises(UsageError, match=re.escape("did you mean optim.lr?")):
        load_config({"optim": {"lrr": 1}})


@pytest.mark.usefixtures("no_gpus")
def test_cfg_shows_an_unfinished_config_and_still_refuses_a_wrong_one():
    shown = yaml.safe_load(run_forked("data=files", "optim.lr=0.5", "--cfg", "job"))
    assert (shown["data"]["path"], shown["optim"]["lr"]) == ("???", 0.5)
    assert "did you mean" in run_forked("data=files", "optim.lrr=0.5", "--cfg", "job", status=2)


@pytest.mark.usefixtures("no_gpus")
def test_a_file_is_swept_over_its_vars(tmp_path, corpus):
    text = "logger:\n  project: ${hydra:job.num} ${hydra:job.override_dirname}\nvars: {width: 8}\n"
    write(tmp_path, {"my.yaml": text, "my.py": "def watch(loop, result): pass"})
    sweep = ["-m", "my.yaml", *QUICK, *corpus, "model.dim=${eval:'2 * ${vars.width}'}", "run.dir=sweep"]
    output = run_forked(*sweep, "vars.width=16,24", "train.steps=1", "callbacks=[my.py:watch]", cwd=tmp_path)
    assert output.endswith("train.steps=2 run.trust_code=true\n")  # or the advice would be refused
    assert sorted(row["job"] for row in summary(tmp_path / "sweep")) == ["width-16", "width-24"]
    second = yaml.safe_load((tmp_path / "sweep/width-24/config.yaml").read_text())
    assert second["model"]["dim"] == 48
    assert re.fullmatch(
        r"1 callbacks=\[my\.py:watch\],data\..*,train\.steps=1,vars\.width=24", second["logger"]["project"]
    )


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ex", ["export"]),
        ("-m opt", ["optim.", "optim="]),
        ("plan +train.se", ["+train.seq_len="]),
        ("mesh=hs", ["mesh=hsdp", "mesh=hsdp_cp"]),
        ("train.compile=", ["train.compile=auto", "train.compile=false", "train.compile=true"]),
        ("export run out --a", ["--adapter", "--average"]),
        ("generate ru", []),
        ("eval runs/a ru", ["run."]),
        ("--config-dir mine recipe=ni", ["recipe=nightly"]),
        ("my", ["my.yaml"]),
    ],
)
def test_completion(tmp_path, monkeypatch, line, offered):
    monkeypatch.chdir(write(tmp_path, {"mine/recipe/nightly.yaml": "seed: 1", "my.yaml": "seed: 1"}))
    assert complete(f"meshlaunch {line}") == offered


def test_bash_completes_a_line_that_is_typed(tmp_path):
    script = f'#!/bin/sh\n[ "$1" = -sc ] && exec "{sys.executable}" -m launcher "$@"\necho "$@" > typed\n'
    write(tmp_path, {"meshlaunch": script, "rc": answer("install=bash"), "corpus.txt": ""})
    (tmp_path / "meshlaunch").chmod(0o755)
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"meshlaunch prev\ttrain.seq\t8 mesh=hsdp_\tdata.path=corp\t; exit\n")
    changes = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    with open(keyboard), open(terminal) as typed:  # noqa: PTH123
        subprocess.run(
            ["bash", "--rcfile", "rc", "-i"],
            stdin=typed,
            capture_output=True,
            cwd=tmp_path,
            env=environment(changes),
            start_new_session=True,
            timeout=120,
        )
    assert (tmp_path / "typed").read_text() == "preview train.seq_len=8 mesh=hsdp_cp data.path=corpus.txt\n"
