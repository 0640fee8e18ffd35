"""The length of a run in steps, epochs or tokens."""

import math
import re

import pytest
import torch
import yaml
from transformers import get_wsd_schedule

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.optim.schedule import learning_rate
from launcher.train.run import run
from launcher.verify.reduced_run import shortened
from tests.ranks import on_ranks
from tests.released.support import STORED
from tests.support import QUICK, training_rows
from tests.train.runs import attempt
from tests.train.test_going_on import advice
from tests.train.test_resume import column

SFT = "recipe=sft data.path=chats.jsonl"


def length(line, **options):
    train = load_config(line.split(), **options).train
    return train.length_key, getattr(train, train.length_key)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (SFT, ("epochs", 3)),
        ("recipe=lora data.path=chats.jsonl train.steps=7", ("steps", 7)),
        (f"{SFT} train.tokens=1e6", ("tokens", 10**6)),
        (f"{SFT} data.streaming=true", ("steps", 300)),
        ("train.steps=null train.epochs=2", ("epochs", 2)),
        ("recipe=demo train.epochs=0.5", ("epochs", 0.5)),
    ],
)
def test_the_command_line_wins_whichever_key_it_uses(line, expected):
    assert length(line) == expected


def test_a_file_wins_over_the_recipe_that_it_builds_on(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("defaults: [sft, _self_]\ntrain: {steps: 9}")
    (tmp_path / "my.yaml").write_text("recipe: sft\ntrain: {tokens: 99}")
    assert length("recipe=mine data.path=x", config_dir=tmp_path) == ("steps", 9)
    assert length(f"{tmp_path}/my.yaml data.path=x") == ("tokens", 99)
    assert length(f"{tmp_path}/my.yaml data.path=x train.epochs=2") == ("epochs", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.steps=3 train.epochs=1", "leave one out"),
        ("train.epochs=1 data.streaming=true", "not known ahead"),
        ("train.epochs=1 eval.every=${train.steps}", "refers to train.steps"),
        ("schedule.decay_steps=5", "schedule=wsd"),
        ("schedule.warmup=1.5", "is not valid"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        load_config(line.split())


def test_a_run_that_began_by_steps_keeps_them_under_a_recipe_with_epochs():
    assert length(f"{SFT} run.dir={STORED}/lora")[0] == "steps"
    assert length(f"{SFT} run.dir={STORED}/lora train.epochs=3") == ("epochs", 3)


def test_a_share_of_warm_up_and_steps_of_decay_give_the_rates_of_transformers():
    config = load_config(
        ["schedule=wsd", "schedule.warmup=0.07", "schedule.decay_steps=30", "train.steps=100"]
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (theirs,) = get_wsd_schedule(optimizer, 7, 30, 100, decay_type="linear", min_lr_ratio=0.1).lr_lambdas
    for step in range(7, 101):  # their warm-up starts at the floor, and ours at 0
        assert learning_rate(config, step) == pytest.approx(config.optim.lr * theirs(step))
    assert learning_rate(config, 1) == pytest.approx(config.optim.lr / 7)


def test_verify_takes_its_own_steps():
    config = shortened(load_config(["train.epochs=9", "schedule=wsd", "schedule.decay_steps=5"]), "x")
    assert (config.train.length_key, config.train.steps) == ("steps", 3)


def _story(world, corpus, root):
    def go(line):
        quick = [word for word in QUICK if not word.startswith("train.steps")]
        words = line.split() if line.startswith("resume=") else [*quick, *corpus, *line.split()]
        return attempt(run, world.run_on_rank0(lambda: load_config([*words, "run.device=cpu"])))

    seen = {"epochs": go(f"train.epochs=0.05 schedule.warmup=0.3 run.dir={root}/a")}
    branch = f"resume={root}/a run.dir={root}/b train.epochs=0.08"
    seen["branch"], seen["again"] = go(f"{branch} train.stop_at=8"), go(branch)
    seen["shorter"] = go(f"resume={root}/b train.epochs=0.01")
    seen["steps"] = go(f"resume={root}/b train.steps=11")
    path = corpus[1].partition("=")[2]
    mix = f"data.path=null data.mix=[{{path:{path},weight:3}},{{path:{root}/small.txt}}]"
    seen["mix"] = go(f"{mix} train.epochs=0.03 run.dir={root}/mix")
    seen["stream"] = go(f"train.tokens=257 data.streaming=true run.dir={root}/stream")
    small = f"data.path={root}/small.txt"
    seen["few"] = go(f"{small} train.epochs=3 run.dir={root}/few")
    seen["cured"] = go(f"{small} train.epochs=3 train.seq_len=8 train.global_batch=2 run.dir={root}/cured")
    return seen


@pytest.mark.slow
def test_runs_by_epochs_and_tokens(corpus, tmp_path):
    (tmp_path / "small.txt").write_text("x" * 135)
    seen = on_ranks(2, _story, corpus, tmp_path)[0]
    rows, other = (int(n) for n in re.findall(r"tokens in (\d+) sequences?", seen["mix"].output))
    steps = math.ceil(0.05 * rows / 4)
    assert column(tmp_path / "a", "epoch") == [4 * step / rows for step in range(1, steps + 1)]
    assert f"Length: {steps} steps, {steps * 128} tokens, by train.epochs=0.05" in seen["epochs"].output
    assert yaml.safe_load((tmp_path / "a/config.yaml").read_text())["train"]["steps"] == steps
    assert advice(seen["epochs"]).endswith("train.epochs=0.1")

    assert "Resuming after step 8" in seen["again"].output
    assert seen["again"].value.step == math.ceil(0.08 * rows / 4)
    assert "train.epochs=0.01 makes 2 steps" in str(seen["shorter"].value)
    assert (seen["steps"].value.status, seen["steps"].value.step) == ("completed", 11)

    steps = math.ceil(0.03 * (rows + other) / 4)
    shown = [float(n) for n in re.findall(r"(\S+) epochs of", seen["mix"].output)]
    assert seen["mix"].value.step == steps
    assert shown == pytest.approx([3 * steps / rows, steps / other], rel=0.05)
    assert seen["stream"].value.step == 3 and "epoch" not in training_rows(tmp_path / "stream")[-1]

    assert [name for name in seen if "makes only" in seen[name].output] == ["few"]
    assert (
        "train.epochs=3 makes only 4 steps, since the data fill 5 sequences of 32 tokens"
        in seen["few"].output
    )
    assert seen["cured"].value.step >= 20
