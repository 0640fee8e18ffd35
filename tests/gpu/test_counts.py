"""What decides a GPU's speed, by the counts that `scripts/benchmark --counts` prints."""

from unittest import mock

import pytest

from launcher.checkpoint.state import Progress
from tests.ranks import on_ranks


def attention_counts(world):
    from scripts.bench import counts

    counts.LLAMA_8B, counts.GEMMA_2_9B, counts.GEMMA_3_12B = (
        (4, 1, 128),
        (2, 1, 256),
        (2, 1, 256),
    )  # an eighth
    return counts.attention_counts()


def step_counts(world):
    from scripts.bench import counts

    return counts.step_counts(world)


@pytest.mark.slow
def test_attention_is_a_few_launches_and_the_ring_sends_little():
    (counts,) = on_ranks(1, attention_counts, device="simulated")
    launches = [count for name, count in counts.items() if name.startswith("launches")]
    assert len(launches) == 3
    assert all(4 <= count < 50 for count in launches), counts
    assert 0 < 8 * counts["MB that the ring sends, a layer: documents of 1,000"] < 100


@pytest.mark.slow
def test_a_step_waits_once_and_repeats_no_collective():
    assert on_ranks(2, step_counts, device="simulated")[0] == {
        "host waits in a step": 1,
        "host waits between the backward pass and the update": 0,
        "the same, with Muon in fp16": 0,
        "all-reduces that fp8 adds to a step": 1,
        "products of a layer, in both passes": 12,
        "TP collectives that selective recomputation repeats, a layer": 0,
        "the same, compiled": 0,
        "of a compiled layer's 8 TP collectives, those that overlap a product": 6,
        "compiled graphs in a step, by default: two a layer, and the loss": 5,
        "the same, under TP": 5,
    }


def waits_of_skipped_steps(world):
    from scripts.bench import counts

    found = []
    for option, norms in (("train.skip_steps=[1]", []), ("train.skip_norm_ratio=2", [1e-9] * 8)):
        with mock.patch.object(counts, "Progress", lambda norms=norms: Progress(recent_norms=norms)):
            events = counts.step(world, f"{counts.EAGER} {option}")
        found.append((counts.count(events, "wait"), counts.waits(events)))
    return found


def test_skipping_a_step_adds_no_wait():
    assert on_ranks(1, waits_of_skipped_steps, device="simulated") == [[(1, 0), (1, 0)]]
