"""The release's names, flags, keys and documented examples still hold. New ones may be added."""

import contextlib
import io
import math
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import launcher
from tests.forked import run_forked
from tests.released import observe
from tests.released.support import copy_stored, differences, expected, inside
from tests.support import result

RELEASED = expected("interface")
CALLBACK_SNIPPET, LOOP_SNIPPET, RECIPE_SNIPPET, CONFIG_SNIPPET = expected("snippets")
SMALL = [*observe.TINY.split(), "train.seq_len=16", "train.global_batch=2", "run.device=cpu"]

# Defaults that were changed on purpose. The changelog has the upgrade step for each.
CHANGED = {"train.compile": "auto"}  # since 8a287a3
NOW_AUTOMATIC = {  # the released values, and today's, unless the command states the key
    "checkpointing.keep_best": ([0], None),
    "lora.dropout": ([0.0], None),
    "sweep.objective": (["eval_loss"], "auto"),
    "data.packing": (["concat", "fit"], "auto"),
    "data.overlong": (["split", "truncate"], "auto"),
    "data.eval_fraction": ([0.01, 0.05], "auto"),
}
CHANGED_IN_70B = {"train.micro_batch": 1, "fsdp.reshard_after_forward": False}  # it did not fit its GPUs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_stored(tmp_path_factory)


def test_calls_that_were_valid_still_are():
    check_signatures(RELEASED["signatures"])


def check_signatures(released):
    now = observe.signatures()
    for name, parameters in released.items():
        by_position = [p[0] for p in parameters if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert [p[0] for p in now[name][: len(by_position)]] == by_position, name

        old, new = ({p[0]: p[2] for p in ps if p[1] != "VAR_KEYWORD"} for ps in (parameters, now[name]))
        assert all(key in new and default in ("required", new[key]) for key, default in old.items()), name
        assert "required" not in [new[key] for key in new.keys() - old.keys()], name
    assert issubclass(launcher.UsageError, Exception) and issubclass(launcher.RunError, Exception)


def _flags():
    return {verb: observe.flags(*verb.split()) for verb in RELEASED["flags"]}


def test_every_verb_keeps_its_flags(folder):
    now = inside(folder, _flags)
    assert not [(verb, flag) for verb in now for flag in RELEASED["flags"][verb] if flag not in now[verb]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["options", "commands"])
def test_options_and_documented_commands_give_the_configs_that_they_gave(folder, monkeypatch, kind):
    monkeypatch.chdir(folder)
    found = []
    for line, changes in RELEASED[kind].items():
        then = RELEASED["defaults"] | changes
        if "resume=" not in line:
            then = RELEASED["defaults"] | CHANGED | changes
        if "train.init_from=" in line:  # corrected: the release took the demo's data and model
            then = observe.settings(["resume=adamw"]) | changes | {"resume": "auto"}
            then = {key: as_stored(value) for key, value in then.items()}
        now = {key: as_stored(value) for key, value in settings_now(line, then).items()}
        found += differences(now, with_intended_changes(line, then), 0, line)
    assert not found


def settings_now(line, then):
    """Return a command's settings. A new run is composed as such, though a stored one has its run.dir."""
    words = shlex.split(line)
    if "resume=" in line or not then["run.dir"]:
        return observe.settings(words)
    return observe.settings([*words, "run.dir=null"]) | {"run.dir": then["run.dir"]}


def with_intended_changes(line, then):
    """Return the settings that a release gave for a command, with the defaults that were changed since."""
    then = {key: value for key, value in then.items() if key not in ("data.rules", "moe.rules")}
    if "recipe=llama3_70b" in line:
        then |= CHANGED_IN_70B
    if "resume=" in line or (
        "train.init_from=" in line and "recipe=" not in line
    ):  # a stored run keeps its settings
        return then
    for key, (released, now) in NOW_AUTOMATIC.items():
        if key in then and then[key] in released and f"{key}=" not in line:
            then[key] = now
    is_tiny_from_scratch = then["model.dim"] == 128 and then.get("objective.name") != "dpo"
    if not (is_tiny_from_scratch or re.search(r"optim\.lr=|recipe=(?!sft|lora|dpo)", line)):
        del then["optim.lr"]  # it now goes by the model and the method
    return then


def as_stored(value):
    return value.replace("/tmp/run/stored", ".") if isinstance(value, str) else value


def test_a_recipe_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "mine/recipe/nightly.yaml": RECIPE_SNIPPET,
        "mine/model/wide.yaml": "dim: 1024",
    }.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    names = {}
    exec(CONFIG_SNIPPET, names)
    assert names["config"].optim.lr == 3e-4
    config = launcher.load_config(["recipe=nightly"], config_dir="mine")
    assert (config.model.dim, config.train.steps, config.optim.lr) == (1024, 20000, 6e-4)


def _printed(function, *args, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args, **options)
    return output.getvalue()


def _run_script(name, *words):
    with mock.patch.object(sys, "argv", [name, *words]):
        try:
            runpy.run_path(f"examples/{name}", run_name="__main__")
        except SystemExit as end:
            assert end.code == 0


def _run_examples():
    load_config = launcher.load_config
    with mock.patch.object(
        launcher, "load_config", lambda words: load_config([*words, *SMALL, "train.steps=100"])
    ):
        callback = _printed(exec, CALLBACK_SNIPPET, {})

    model = runpy.run_path("examples/own_loop.py")["build"]()
    losses = []

    def loss_of(model, tokens):
        losses.append(F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()))
        return losses[-1]

    batches = [torch.arange(8).view(2, 4)] * 5
    names = {"launcher": launcher, "torch": torch, "model": model, "batches": batches, "loss_of": loss_of}
    exec(LOOP_SNIPPET, names)
    return {
        "callback": callback,
        "loop": [loss.item() for loss in losses],
        "with_callbacks": _printed(_run_script, "with_callbacks.py", *SMALL, "run.dir=runs/with_callbacks"),
        "own_loop": _printed(_run_script, "own_loop.py", "run.device=cpu"),
    }


@pytest.mark.slow
def test_the_python_examples_run(tmp_path_factory):
    printed = inside(copy_stored(tmp_path_factory), _run_examples)
    assert re.search(r"^100 \d\.\d+$", printed["callback"], re.MULTILINE)
    assert printed["loop"][-1] < printed["loop"][0]
    assert re.findall(r"After step (\d+) the embedding", printed["with_callbacks"]) == ["5", "10", "15", "20"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed["own_loop"])]
    assert len(losses) == 4 and losses[-1] < losses[0] / 10


def test_the_example_model_trains(folder):
    words = ["mesh=fsdp_cp", "run.nproc=2", "run.device=cpu", "train.steps=2", "train.seq_len=16"]
    run_forked("--config-dir", ".", "model=my_model", *words, "run.dir=run", cwd=folder / "examples")
    assert result(folder / "examples/run")["loss"] == pytest.approx(math.log(257), rel=0.1)


def _watch_a_step():
    from launcher.train.loop import Loop
    from launcher.train.step import StepResult

    seen = {}

    def on_start(loop):
        seen["first norm"] = loop.state.weights["norm.weight"].full_tensor().tolist()

    def watch(loop, result):
        assert isinstance(loop, Loop) and isinstance(result, StepResult) and loop.config.train.steps == 5
        assert all(isinstance(weight, DTensor) for weight in loop.state.weights.values())
        names = ("step", "loss", "grad_norm", "lr", "tokens", "batch_id", "skipped")
        seen["result"] = {name: getattr(result, name) for name in names}
        seen["optimizer"] = set(loop.state.optimizer["norm.weight"])

    config = launcher.load_config(["resume=adamw", *observe.overrides("adamw"), "run.dir=watched"])
    assert launcher.Trainer(config, [launcher.Callback(watch, 5, on_start)]).run().exit_status == 0
    return seen


def test_a_callback_sees_what_it_saw(folder):
    seen = inside(folder, _watch_a_step)
    last = [row for row in expected("adamw")["resumed"]["metrics"] if "batch_id" in row][-1]
    assert not differences(seen["result"], last | {"tokens": 64, "skipped": False})
    assert seen["optimizer"] == {"exp_avg", "exp_avg_sq", "step"}
    assert seen["first norm"] != [1.0] * 8  # the checkpoint is loaded by then
