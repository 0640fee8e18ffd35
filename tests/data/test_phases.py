"""Across phases, no source repeats or loses a prediction before its epoch is over."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.config.data import MixPart
from launcher.config.train import RampStep, TrainConfig
from launcher.data.builder import DatasetBuilder
from launcher.data.order.shuffle import DataMix, shuffled, shuffler
from launcher.data.order.stream import ReaderGroup
from tests.data.support import configure, numbered_documents, open_data, predictions, write_ids

STREAM = {"streaming": True, "stream_lanes": 2, "stream_block": 60}
FIRST_IDS = {"a": 1, "b": 1000, "c": 2000}
DOCUMENTS = {name: numbered_documents(9 + first // 1000, first, 24) for name, first in FIRST_IDS.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phases")
    for name, documents in DOCUMENTS.items():
        write_ids(folder / f"{name}.jsonl", documents)
    return folder


class Reader:
    """Takes rows as a run does, with a new start for each call and the position through JSON."""

    def __init__(self, folder, **keys):
        self.folder, self.keys, self.step, self.position, self.began = folder, keys, 0, None, []

    def take(self, count, weights, new_phase=True, **keys):
        mix = [MixPart(str(self.folder / f"{name}.jsonl"), weight) for name, weight in weights.items()]
        config = configure(mix=mix, batch=1, **self.keys | keys)
        config = replace(config, train=replace(config.train, new_phase=new_phase))
        with closing(DatasetBuilder(config, 3000, ReaderGroup()).corpus(self.position)) as corpus:
            if self.position:
                self.began.append(corpus.train.seek(self.step, self.position, self.step))
            rows = [predictions(corpus.train.batch(self.step + 1 + n, range(1))) for n in range(count)]
            self.step += count
            self.position = json.loads(json.dumps(corpus.train.position(self.step)))
        return rows


def check_whole_epochs(rows):
    for documents in DOCUMENTS.values():
        epoch = {pair for document in documents for pair in pairwise(document)}
        seen = [
            pair for row in rows for pair in row if pair[0] in range(documents[0][0], documents[-1][-1] + 1)
        ]
        for first in range(0, len(seen), len(epoch)):
            part = Counter(seen[first : first + len(epoch)])
            assert part.keys() <= epoch and max(part.values()) == 1


PHASE = st.fixed_dictionaries(
    {
        "count": st.integers(1, 25),
        "weights": st.dictionaries(st.sampled_from(list(DOCUMENTS)), st.integers(1, 3), min_size=1),
        "seq_len": st.sampled_from([4, 7, 16, 32]),
        "packing": st.sampled_from(["concat", "fit", "none"]),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, STREAM, {"shuffle": False}], ids=["cached", "streamed", "in order"])
@settings(max_examples=25)
@given(phases=st.lists(PHASE, min_size=2, max_size=5))
def test_every_prediction_comes_once_an_epoch_and_a_stop_changes_nothing(folder, keys, phases):
    whole, stopped, rows, pieces = Reader(folder, **keys), Reader(folder, **keys), [], []
    for phase in phases:
        rows += whole.take(**phase)
        half = phase["count"] // 2
        pieces += stopped.take(**phase | {"count": half})
        pieces += stopped.take(**phase | {"count": phase["count"] - half}, new_phase=False)
    check_whole_epochs(rows)
    assert pieces == rows


def test_a_phase_begins_only_if_asked_for_and_if_something_differs(folder):
    reader, plain = Reader(folder), Reader(folder)
    assert reader.take(3, {"a": 1, "b": 2}) + reader.take(4, {"a": 1, "b": 2}) == plain.take(
        7, {"a": 1, "b": 2}
    )
    with pytest.raises(UsageError, match=r"mix weights.*train.new_phase=true"):
        reader.take(1, {"a": 1, "b": 1}, new_phase=False)
    with pytest.raises(UsageError, match=r"data.shuffle.*cannot keep its place"):
        reader.take(1, {"a": 1}, shuffle=False)
    reader.take(1, {"b": 1, "a": 2})
    assert reader.began == [False, True]


@pytest.mark.parametrize("keys", [{}, STREAM, {"eval_seed": 1}], ids=["cached", "streamed", "random"])
@pytest.mark.parametrize("begun", [0, 0.3])
def test_a_source_keeps_its_held_out_part_and_so_its_place(folder, keys, begun):
    reader, plain = Reader(folder, **keys), Reader(folder, eval_fraction=begun, **keys)
    rows = reader.take(2, {"a": 1}, eval_fraction=begun)
    reader.take(1, {"b": 1}, eval_path=str(folder / "c.jsonl"))
    rows += reader.take(2, {"a": 1}, eval_fraction=0.5)
    rows += reader.take(2, {"a": 1}, eval_fraction=0.5, new_phase=False)
    assert rows == plain.take(6, {"a": 1})


def test_without_repacking_longer_rows_begin_the_next_epoch(folder, caplog):
    reader = Reader(folder, packing="fit")
    reader.take(20, {"a": 1}, seq_len=3)
    before = reader.step, reader.position
    reader.take(1, {"a": 1}, seq_len=32)
    assert "data.repack=false" in caplog.text
    reader.step, reader.position = before
    check_whole_epochs(reader.take(12, {"a": 1}, seq_len=32, repack=False))


def test_a_file_that_changed_starts_over_with_a_warning(tmp_path, caplog):
    reader = Reader(tmp_path)
    for documents in (DOCUMENTS["a"][:-1], DOCUMENTS["a"]):
        write_ids(tmp_path / "a.jsonl", documents)
        reader.take(2, {"a": 1})
    assert "examples may come a second time" in caplog.text


def test_a_row_length_that_cuts_documents_elsewhere_is_named_as_the_cause(folder, caplog):
    reader = Reader(folder, packing="fit", overlong="truncate")
    for seq_len in (32, 64):  # which cut none
        reader.take(1, {"a": 1}, seq_len=seq_len)
    assert "a second time" not in caplog.text
    reader.take(1, {"a": 1}, seq_len=4)
    assert "train.seq_len was 64 and is now 4, which can change the tokens under data.overlong" in caplog.text


def test_the_demo_of_another_python_is_named_as_the_cause(monkeypatch):
    position = open_data(source="stdlib").train.position(0)
    monkeypatch.setitem(topics, "new", "A topic that a later Python has.")
    with pytest.raises(UsageError, match="data=stdlib, which differs between versions of Python"):
        open_data(source="stdlib").train.seek(0, position)


@given(size=st.integers(1, 300), turn=st.integers(0, 3))
def test_a_shuffle_of_arrays_is_the_shuffle_of_each_index(size, turn):
    assert shuffler(size, "k", turn)(np.arange(size)).tolist() == [
        shuffled(index, size, "k", turn) for index in range(size)
    ]


@given(
    weights=st.lists(st.sampled_from([0.1, 0.25, 1, 3, 7]), min_size=1, max_size=4), rows=st.integers(0, 99)
)
def test_a_mixture_counts_what_it_deals(weights, rows):
    mixture = DataMix(weights)
    dealt = Counter(mixture.deal(row)[0] for row in range(rows))
    assert mixture.counts(rows) == [dealt[source] for source in range(len(weights))]


@given(
    ramp=st.dictionaries(st.integers(1, 12), st.integers(1, 9)),
    start=st.integers(0, 14),
    rows=st.integers(1, 60),
)
def test_a_ramp_counts_its_rows(ramp, start, rows):
    train = TrainConfig(global_batch=3, batch_ramp=[RampStep(*entry) for entry in sorted(ramp.items())])
    sizes = [3]
    for step in range(1, 80):
        sizes.append(ramp.get(step, sizes[-1]))
    assert [train.batch_at(step) for step in range(1, 80)] == sizes[1:]
    end = train.step_reaching(rows, start)
    assert (
        sum(sizes[start + 1 : end])
        < rows
        <= sum(sizes[start + 1 : end + 1])
        == train.rows_between(start, end)
    )
