"""Moving documents between ranks and leaving out padding change a step's cost, and nothing else."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.batching.micro_batcher import MicroBatcher
from launcher.config.mesh import MeshShape
from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.build import build_spec
from launcher.train.step import TrainStep
from tests.extending import user
from tests.parallel.cases import build, configure, run_cases
from tests.ranks import on_ranks
from tests.reference import plain_loss, plain_network, random_rows, relative_error

LENGTHS = np.array([37, 9, 3, 17, 20])
# The shapes of the first rank's micro-batches, and of the second's. The batch has 86 tokens.
CASES = {
    "mesh=fsdp": ([(1, 37), (1, 24)], [(1, 16), (1, 16)]),
    "mesh=fsdp train.micro_batch=2 recompute=full": ([(1, 48)], [(1, 40)]),
    "mesh=fsdp_tp train.micro_batch=5": ([(1, 88)],) * 2,
    "mesh=fsdp_cp train.micro_batch=5": ([(1, 44)],) * 2,
    f"mesh=fsdp model.target={user.TARGET}.Routed": ([(1, 37)] * 3,) * 2,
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
    """The shapes that the model is fed, and the worst error."""
    model, widths = build(world, config := configure(case)), []
    model.stages[0].register_forward_pre_hook(lambda _, args: widths.append(tuple(args[0].shape)))
    loss, _, _ = TrainStep(model, config).forward_backward(batch_of(model), 1)
    if config.model.target:
        return widths, 0
    network = plain_network(build_spec(config, 0))
    (true_loss := plain_loss(network, padded_rows())).backward()
    errors = [
        relative_error(p.grad, network.get_parameter(name).grad) for name, p in model.parameters.items()
    ]
    return widths, max(abs(loss / true_loss.item() - 1), *errors)


@pytest.fixture(scope="module")
def found():
    return on_ranks(2, run_cases, {case: (step, case) for case in CASES})


@pytest.mark.parametrize("case", CASES)
def test_a_step_on_rows_of_many_lengths_equals_one_plain_process(found, case):
    widths, errors = zip(*(rank[case] for rank in found), strict=True)
    assert widths == CASES[case] and max(errors) < 1e-5


def batchers(line, ranks):
    """Return the batcher of each rank of a mesh that does not exist."""
    config = configure(line)
    spec, shape = build_spec(config, 0), MeshShape(shard=ranks)
    for rank in range(ranks):
        batch = SimpleNamespace(get_local_rank=lambda rank=rank: rank, size=lambda: ranks)
        mesh = SimpleNamespace(shape=shape, device=torch.device("cpu"), batch=batch, contributes_to_loss=True)
        yield MicroBatcher(config, mesh, spec)


def rows_of(lengths, seq_len):
    """Return a sequence for each list of documents' lengths. Each token is its own place in the batch."""
    positions = np.array(
        [np.concatenate([np.arange(n) for n in [*row, seq_len - sum(row)]]) for row in lengths]
    )
    tokens, padding = (
        np.arange(positions.size).reshape(positions.shape),
        seq_len - np.array(list(map(sum, lengths))),
    )
    return Sequences(
        tokens, np.where(np.arange(seq_len) < seq_len - padding[:, None], tokens, IGNORE), positions, padding
    )


def cut_by_each(line, ranks, rows, compiled=False):
    for batcher in batchers(f"{line} train.global_batch={len(rows.tokens)}", ranks):
        batcher.is_compiled, own = compiled, batcher.rows
        part = Sequences(rows.tokens[own], rows.labels[own], rows.positions[own], rows.padding[own])
        yield batcher, batcher.cut(part, None).micro_batches


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=3), min_size=1, max_size=14),
    st.integers(1, 4),
    st.sampled_from(["train.micro_batch=1", "train.micro_batch=3", "train.micro_batch=2 model.experts=4"]),
    st.booleans(),
)
def test_every_document_is_computed_once_and_whole(lengths, ranks, line, compiled):
    rows, seen, shapes = rows_of(lengths, 37), [], []
    for batcher, parts in cut_by_each(line, ranks, rows, compiled):
        shapes.append([part.tokens.shape for part in parts])
        for part in parts:
            tokens, positions = part.tokens[part.is_text], part.layout.positions[part.is_text]
            assert part.tokens.numel() <= batcher.micro_rows * 37 and tokens.equal(part.labels)
            assert positions.tolist() == rows.positions.flat[tokens.numpy()].tolist()
            assert (tokens.diff() == 1)[positions[1:] > 0].all() and not positions[:1].any()
            assert part.layout.starts.equal(part.layout.positions == 0)
            seen += tokens.tolist()
    assert sorted(seen) == rows.tokens[rows.is_text].tolist() and len(set(map(len, shapes))) == 1
    assert not compiled or len({shape for own in shapes for shape in own}) == 1


@pytest.mark.parametrize(("compiled", "most"), [(False, 1.02), (True, 1.25)])
def test_examples_of_many_lengths_leave_little_padding_and_level_ranks(compiled, most):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, (128, 1)).astype(int).clip(8, 2048)
    found = cut_by_each(
        "train.seq_len=2048 train.micro_batch=2", 4, rows_of(lengths.tolist(), 2048), compiled
    )
    computed = [sum(part.tokens.numel() for part in parts) for _, parts in found]
    assert sum(computed) < most * lengths.sum() and max(computed) < 1.1 * min(computed)


def test_full_sequences_are_dealt_by_the_cost_of_their_attention():
    rows = rows_of([[64], [64], [8] * 8, [8] * 8], 64)
    for _, parts in cut_by_each("train.seq_len=64 train.micro_batch=1", 2, rows):
        assert [part.slot_count for part in parts] == [1, 8]
