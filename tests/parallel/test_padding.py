"""Leaving out the padding that ends a micro-batch's rows changes its cost, and nothing else."""

import numpy as np
import pytest
import torch

from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.build import build_spec
from launcher.train.step import TrainStep
from tests.extending import user
from tests.parallel.cases import build, configure, run_cases
from tests.ranks import on_ranks
from tests.reference import plain_loss, plain_network, random_rows, relative_error

LENGTHS = np.array([37, 9, 3, 17, 20])
# The widths of the first rank's micro-batches, and of the second's.
CASES = {
    "mesh=fsdp": ([37, 16, 8], [8, 24, 24]),
    "mesh=fsdp train.micro_batch=2 recompute=full": ([37, 8], [24, 24]),
    "mesh=fsdp_tp": ([38, 16, 8, 24, 24],) * 2,
    "mesh=fsdp_cp": ([20] * 5,) * 2,
    f"mesh=fsdp model.target={user.TARGET}.Routed": ([37] * 3,) * 2,
}


def padded_rows():
    rows, index = random_rows(5, 37, 101), np.arange(37)
    is_text = index < LENGTHS[:, None]
    positions = np.where(is_text, rows.positions, index - LENGTHS[:, None])
    return Sequences(rows.tokens * is_text, np.where(is_text, rows.labels, IGNORE), positions, 37 - LENGTHS)


def batch_of(model):
    rows, own = padded_rows(), model.batcher.rows
    part = Sequences(rows.tokens[own], rows.labels[own], rows.positions[own], rows.padding[own])
    return model.batcher.cut(part, model.mesh.world.host_group)


def step(world, case):
    """The widths that the model is fed, and the worst error."""
    model, widths = build(world, config := configure(case)), []
    model.stages[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    loss, _, _ = TrainStep(model, config).forward_backward(batch_of(model), 1)
    if config.model.target:
        return widths, 0
    network = plain_network(build_spec(config, 0))
    (true_loss := plain_loss(network, padded_rows())).backward()
    errors = [
        relative_error(p.grad, network.get_parameter(name).grad) for name, p in model.parameters.items()
    ]
    return widths, max(abs(loss / true_loss.item() - 1), *errors)


def document_sums(world):
    """Rows of 16 columns lie 8 apart once they are trimmed, so two of them could share their sums."""
    model = build(world, configure("mesh=fsdp train.seq_len=16 train.global_batch=4 train.micro_batch=2"))
    tokens, positions = np.ones((2, 16), np.int64), np.tile(np.arange(16) % 8, (2, 1))
    rows = Sequences(tokens, np.where(np.arange(16) < 8, tokens, IGNORE), positions, np.array([8, 8]))
    (whole,) = model.batcher.cut(rows, world.host_group).micro_batches
    trimmed = whole.trim(1)
    return trimmed.tokens.shape, trimmed.document_sum(torch.ones(16)).tolist()


@pytest.fixture(scope="module")
def found():
    return on_ranks(2, run_cases, {case: (step, case) for case in CASES} | {"sums": (document_sums,)})


@pytest.mark.parametrize("case", CASES)
def test_a_step_on_rows_of_many_lengths_equals_one_plain_process(found, case):
    widths, errors = zip(*(rank[case] for rank in found), strict=True)
    assert widths == CASES[case] and max(errors) < 1e-5


def test_the_documents_of_trimmed_rows_stay_apart(found):
    assert [rank["sums"] for rank in found] == [((2, 8), [8] * 16)] * 2
