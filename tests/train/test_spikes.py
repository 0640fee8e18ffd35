"""The worst steps between rows of metrics, and steps that are skipped by choice."""

import math
import statistics

import pytest
import torch

from launcher.checkpoint.state import Progress
from launcher.config.schema import TrainConfig
from launcher.parallel.mesh import local
from launcher.tracking.tracker import note_worst
from launcher.train.callbacks import Callback
from launcher.train.run import run
from launcher.train.step import norm_limit, remember_norm
from tests.forked import run_forked
from tests.ranks import on_ranks
from tests.support import QUICK, training_rows
from tests.train.runs import config_of, train
from tests.train.test_resume import column

# A ratio this close to 1 takes ordinary noise for spikes.
SKIPPING = "train.steps=16 optim.lr=1e-4 train.skip_norm_ratio=1.01"


def _watch(world, corpus, line):
    """The steps that changed the weights or the optimizer's state."""
    held, moved = [], []

    def look(loop, result=None):
        states = [value for state in loop.state.optimizer.values() for value in state.values()]
        held.append(torch.cat([local(x.detach()).flatten() for x in (*loop.state.weights.values(), *states)]))
        if result and not torch.equal(*held[-2:]):
            moved.append(result.step)

    run(config_of(corpus, line), [Callback(look, on_start=look)])
    return moved


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("spikes") / "run"
    line = f"{SKIPPING} train.skip_steps=[7] run.dir={path} run.device=cpu"
    return path, on_ranks(1, _watch, corpus, line)[0]


def test_listed_steps_and_spikes_change_nothing(whole):
    path, moved = whole
    norms, expected = [], [7]
    for row in training_rows(path):
        if len(norms) >= 8 and row["grad_norm"] > 1.01 * statistics.median(norms):
            expected.append(row["step"])
        if row["step"] != 7:
            norms.append(row["grad_norm"])
    assert 1 < len(expected) < 8
    assert [row["step"] for row in training_rows(path) if row.get("skipped")] == expected
    assert moved == [step for step in range(1, 17) if step not in expected]


def test_another_mesh_and_resumes_skip_alike_and_rows_tell_the_worst(whole, corpus, tmp_path):
    saves = "log.every=8 checkpointing.every=5 checkpointing.keep=0"
    *_, late = train(
        corpus,
        f"{SKIPPING} {saves} mesh=fsdp_tp train.stop_at=8 run.dir={tmp_path}",
        f"resume={tmp_path}/checkpoints/step_00000005 train.skip_steps=[7] mesh=fsdp",
        f"resume={tmp_path}/checkpoints/step_00000015 mesh=ddp",
        f"resume={tmp_path} train.skip_steps=[3,7]",
        ranks=2,
    )
    assert "lists step 3" in str(late.value)
    every, rows = training_rows(whole[0]), training_rows(tmp_path)
    assert column(tmp_path, "step") == [1, 8, 16]
    for row, since in zip(rows, (every[:1], every[1:8], every[8:]), strict=True):
        assert row["loss"] == pytest.approx(since[-1]["loss"], rel=1e-6)
        for name in ("loss", "grad_norm"):
            value, step = max((other[name], other["step"]) for other in since)
            assert (row[f"worst_{name}"], row[f"worst_{name}_step"]) == (pytest.approx(value, rel=1e-5), step)


def test_verify_agrees(corpus, tmp_path):
    words = f"{SKIPPING} train.skip_steps=[2] verify.steps=12 run.nproc=2 run.device=cpu".split()
    output = run_forked("verify", *QUICK, *corpus, *words, cwd=tmp_path)  # which exits with 0
    assert "train.skip_norm_ratio allows" in output


def test_a_lasting_rise_becomes_the_new_level():
    progress, skipped = Progress(), 0
    for norm in [1.0] * 40 + [0.0, math.nan] * 20 + [9.0] * 40:
        skipped += norm > norm_limit(TrainConfig(skip_norm_ratio=4), progress)
        remember_norm(progress, norm)
    assert skipped == 16


def test_a_value_that_is_not_finite_is_the_worst():
    progress = Progress()
    for step, loss in enumerate([1.0, math.nan, 5.0], 1):
        note_worst(progress, {"step": step, "loss": loss, "grad_norm": 1.0})
    assert (progress.worst["worst_loss"], progress.worst["worst_loss_step"]) == (None, 2)
