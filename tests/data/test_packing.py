"""Packing and ordering neither lose nor repeat a token."""

import tracemalloc
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.data import MixPart
from launcher.data.order import packing
from launcher.data.order.packing import Packer, SequenceFormat, assemble
from launcher.data.order.shuffle import DataMix, permute
from launcher.data.tokenize.documents import Documents
from tests.data.support import EOS, open_data, predictions, write_jsonl

lengths = st.lists(st.integers(1, 40), min_size=1, max_size=30)
packings = st.sampled_from(["concat", "fit", "none"])


def packed_rows(lengths, seq_len, how):
    """Token n is n, from 1, so 0 is padding. Returns the rows and the document of each token."""
    starts = np.array([0, *accumulate(lengths)][:-1])
    packed = Packer(Documents(np.arange(1, sum(lengths) + 1), None, starts)).pack(
        SequenceFormat(seq_len, how)
    )
    owner = np.concatenate([[-1], np.repeat(range(len(lengths)), lengths)])
    return assemble([(packed, row) for row in range(len(packed))], seq_len), owner


@given(lengths, st.integers(1, 32), packings, st.sampled_from([1, 4, 8192]))
def test_every_token_is_read_once_and_predicted_once(lengths, seq_len, how, pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_POOL", pool)
        rows, owner = packed_rows(lengths, seq_len, how)
    tokens = range(1, sum(lengths) + 1)
    assert sorted(rows.tokens[rows.tokens > 0]) == list(tokens)
    assert sorted(predictions(rows)) == [(a, b) for a, b in pairwise(tokens) if owner[a] == owner[b]]


@given(lengths, st.integers(1, 32), packings)
def test_positions_restart_with_each_document_and_row(lengths, seq_len, how):
    rows, owner = packed_rows(lengths, seq_len, how)
    for tokens, positions in zip(rows.tokens, rows.positions, strict=True):
        expected = [0]
        for a, b in pairwise(tokens):
            expected.append(expected[-1] + 1 if owner[a] == owner[b] else 0)
        assert positions.tolist() == expected


@given(lengths, st.integers(1, 48), st.sampled_from(["fit", "none"]))
def test_a_document_that_fits_is_not_cut(lengths, seq_len, how):
    rows, owner = packed_rows(lengths, seq_len, how)
    owners = [set(owner[tokens]) - {-1} for tokens in rows.tokens]
    rows_of = Counter(document for row in owners for document in row)
    assert [rows_of[n] for n in range(len(lengths))] == [-(-length // seq_len) for length in lengths]
    assert how == "fit" or all(len(row) == 1 for row in owners)


def test_fit_wastes_little():
    lengths = np.random.default_rng(0).integers(10, 200, 2000).tolist()
    rows, _ = packed_rows(lengths, 256, "fit")
    assert (rows.tokens > 0).mean() > 0.98


@given(st.integers(1, 600), st.text(max_size=4))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_permute_mixes_well_and_never_changes():
    order = [permute(index, 5000, "0/0/0") for index in range(5000)]
    assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    # Checkpoints rely on this order: to change it, raise POSITION_VERSION.
    assert order[:4] == [2306, 2567, 2047, 4904]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_a_mixture_takes_each_source_in_order_and_in_proportion(weights):
    mixture, given = DataMix(weights), Counter()
    for row in range(300):
        source, index = mixture.deal(row)
        assert index == given[source]
        given[source] += 1
        assert abs(given[source] - (row + 1) * weights[source] / sum(weights)) <= len(weights)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", ["auto", "fit"])
def test_by_default_a_text_is_split_and_an_answer_stays_with_its_prompt(tmp_path, packing, streaming):
    text = "abcdefghijklmnopqrstuvwxyz"
    layouts = {
        "text": [{"text": text}],
        "pairs": [
            {"prompt": "0123456", "completion": "789"},
            {"prompt": "ABCDEFGHIJ", "completion": "KLMNOPQRS"},
        ],
        "masked": [{"input_ids": list(range(1, 21)), "labels": [-100] * 10 + list(range(11, 21))}],
    }
    mix = [MixPart(str(write_jsonl(tmp_path / f"{name}.jsonl", rows))) for name, rows in layouts.items()]
    corpus = open_data(mix=mix, packing=packing, batch=12, streaming=streaming, vocab_size=257)
    rows = corpus.train.batch(1, range(12))
    seen = {
        tuple(tokens[is_text].tolist()) for tokens, is_text in zip(rows.tokens, rows.is_text, strict=True)
    }
    expected = [text[:16].encode(), [*text[16:].encode(), EOS], [*b"0123456789", EOS], b"ABCDEFGHIJKLMNOP"]
    assert seen == set(map(tuple, [*expected, range(1, 17)]))


@pytest.mark.parametrize(("count", "length"), [(60_000, 5), (2, 16 * 30_000)])
def test_fitting_holds_little_more_than_its_result(monkeypatch, count, length):
    monkeypatch.setattr(packing, "_POOL", 512)
    documents = Documents(np.zeros(count * length, np.uint8), None, np.arange(count) * length)
    tracemalloc.start()
    spans = Packer(documents).pack(SequenceFormat(16, "fit")).spans
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(spans) == 60_000 and peak < 60 * len(spans)
