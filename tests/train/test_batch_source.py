"""An objective's own source of batches, which runs the model and keeps state, and the closing of the data."""

import threading
from unittest import mock

import numpy as np
import pytest

import launcher
from launcher.batching.micro_batcher import MicroBatcher
from launcher.batching.source import BatchSource
from launcher.data.order.stream import StreamSampler
from launcher.data.sequences import Sequences
from launcher.objectives.lm import LanguageModeling
from launcher.tracking.metrics import Metrics
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import training_rows
from tests.train.runs import attempt, config_of


class ScoringSource(BatchSource):
    """Scores each step's data with the current model, and then trains on two copies of every sequence."""

    def __init__(self, data, model):
        self.data, self.model, self.losses = data, model, []

    def batch(self, step):
        model, batcher, world = self.model, self.model.batcher, self.model.mesh.world
        own, metrics = self.data.batch(step, batcher.rows), Metrics()
        model.forward_only(batcher.cut(own, world.host_group), model.objective.loss, metrics)
        self.losses.append(metrics.gathered(world).means()["loss"])
        arrays = own.tokens, own.labels, own.positions, own.padding
        twice = Sequences(*(np.repeat(array, 2, axis=0) for array in arrays))
        return MicroBatcher(model.config, model.mesh, model.spec, 2 * batcher.global_batch).cut(
            twice, world.host_group
        )

    def states(self):
        return {"losses": self}

    def pack(self, world):
        return {}, self.losses

    def load(self, reader, name, form):
        self.losses = form


def _train_with_the_source(world, corpus, commands):
    sources = []

    def batch_source(objective, data, model, last_step):
        sources.append(ScoringSource(data, model))
        return sources[-1]

    attempt(run, config_of(corpus, commands[0]))
    with mock.patch.object(LanguageModeling, "batch_source", batch_source):
        for command in commands[1:]:
            assert attempt(run, config_of(corpus, command)).value.step
    return sources[-1].losses


def test_a_source_runs_the_current_model_and_resumes_its_state_on_another_mesh(corpus, tmp_path):
    commands = [
        f"run.dir={tmp_path}/plain",
        f"run.dir={tmp_path}/own mesh=fsdp_cp train.stop_at=3",
        f"resume={tmp_path}/own mesh=fsdp_pp",
    ]
    scored = on_ranks(2, _train_with_the_source, corpus, commands, timeout=200)
    plain, own = training_rows(tmp_path / "plain"), training_rows(tmp_path / "own")
    expected = pytest.approx([record["loss"] for record in plain], rel=1e-4)
    assert scored == [expected, expected]
    assert [record["loss"] for record in own] == expected
    assert own[-1]["tokens"] == 2 * plain[-1]["tokens"]


def _fail(loop, result):
    raise ZeroDivisionError


def _train_into_errors(world, corpus, folder):
    stream = "data.streaming=true data.stream_block=200"
    with mock.patch.object(StreamSampler, "close", autospec=True, side_effect=StreamSampler.close) as close:
        with pytest.raises(ZeroDivisionError):
            run(config_of(corpus, f"{stream} run.dir={folder}/a"), [launcher.Callback(_fail)])
        after_a_step = close.call_count
        with pytest.raises(launcher.UsageError):
            run(config_of(corpus, f"{stream} run.dir={folder}/b train.freeze=[nothing]"))
    return after_a_step, close.call_count, [thread.name for thread in threading.enumerate()]


def test_the_data_and_their_thread_are_closed_after_an_error(corpus, tmp_path):
    ((after_a_step, after_a_refusal, threads),) = on_ranks(1, _train_into_errors, corpus, tmp_path)
    assert (after_a_step, after_a_refusal) == (1, 2)
    assert not [name for name in threads if name.startswith("loader")]
