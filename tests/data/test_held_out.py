"""A random held-out part, and the sets that are scored by name."""

from itertools import pairwise

import numpy as np
import pytest

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig, EvalSet, MixPart
from tests.data.support import all_rows, numbered_documents, open_data, predictions, write_ids


def split(path, **keys):
    """The predictions of one epoch, and those that are held out."""
    corpus = open_data(path, eval_fraction=0.2, batch=1, **keys)
    rows = (corpus.train.batch(step + 1, range(1)) for step in range(corpus.sizes[0].sequences))
    return [pair for row in rows for pair in predictions(row)], predictions(all_rows(corpus.validation))


@pytest.mark.parametrize("packing", ["concat", "fit", "none"])
def test_a_random_part_is_whole_documents_from_all_over_that_the_seed_alone_chooses(tmp_path, packing):
    documents = numbered_documents(200, longest=12)
    path, everything = write_ids(tmp_path / "a.jsonl", documents), [p for d in documents for p in pairwise(d)]
    trained, held = split(path, eval_seed=1, packing=packing)
    assert sorted(trained + held) == everything
    assert len(held) / len(everything) == pytest.approx(0.2, abs=0.02)
    assert min(held) < everything[len(everything) // 4] and max(held) > everything[-len(everything) // 4]
    assert sorted(split(path, eval_seed=1, seed=5, seq_len=7)[1]) == sorted(held)
    assert sorted(split(path, eval_seed=2, packing=packing)[1]) != sorted(held)


@pytest.mark.parametrize("packing", ["concat", "fit"])
def test_one_long_text_gives_excerpts_and_no_held_out_label_is_trained_on(tmp_path, packing):
    np.save(tmp_path / "a.npy", np.arange(1, 2001, dtype=np.uint16))
    trained, held = split(tmp_path / "a.npy", eval_seed=0, packing=packing, eos_id=0)
    assert len(set(trained + held)) == len(trained + held) > 1950
    assert len({token // 500 for token, _ in held}) == 4
    assert all(label == token + 1 for token, label in trained + held)


def test_named_sets_are_not_trained_on_and_count_only_if_nothing_else_is_held_out(tmp_path):
    for number, name in enumerate("abc"):
        write_ids(tmp_path / f"{name}.jsonl", numbered_documents(40, 1 + 1000 * number, 12))
    sets = [EvalSet("c", str(tmp_path / "c.jsonl"))]

    def scored(**keys):
        parts = open_data(eval_sets=sets, **keys).validation.sets()
        return {
            name: ({token // 1000 for token, _ in predictions(all_rows(rows))}, is_counted)
            for name, rows, is_counted in parts
            if len(rows)
        }

    mix = [MixPart(str(tmp_path / "a.jsonl"), name="a"), MixPart(str(tmp_path / "b.jsonl"))]
    assert scored(mix=mix, eval_fraction=0.2) == {None: ({1}, True), "a": ({0}, True), "c": ({2}, False)}
    assert scored(path=tmp_path) == {"c": ({2}, True)}
    rows = open_data(tmp_path, eval_sets=sets, batch=64).train.batch(1, range(64))
    assert rows.tokens.max() // 1000 == 1


def test_the_fingerprint_follows_what_is_scored_and_not_the_paths(tmp_path):
    documents = numbered_documents(40, longest=12)
    files = {"a": documents, "moved": documents, "edited": [*documents[:-1], [7, 8]], "b": [[1, 2]]}
    a, moved, edited, b = (str(write_ids(tmp_path / f"{name}.jsonl", rows)) for name, rows in files.items())

    def fingerprint(path, **keys):
        return open_data(path, **{"packing": "fit", **keys}).validation.fingerprint

    named, split_off = fingerprint(b, eval_path=a), fingerprint(a, eval_fraction=0.2)
    assert named == fingerprint(b, eval_path=moved, seed=3, batch=2, seq_len=20)
    assert split_off == fingerprint(moved, eval_fraction=0.2)
    others = [fingerprint(b, eval_path=edited), fingerprint(b, eval_path=a, seq_len=8)]
    others += [fingerprint(edited, eval_fraction=0.2), fingerprint(a, eval_fraction=0.2, eval_seed=1)]
    assert len({named, split_off, *others}) == 6


def test_the_bytes_of_token_ids_are_known_only_with_a_tokenizer_that_has_them(tmp_path):
    def scored_bytes(ids, **keys):
        held_out = open_data(source="stdlib", eval_path=str(write_ids(tmp_path / "a.jsonl", [ids])), **keys)
        return held_out.validation.scored_bytes(all_rows(held_out.validation))

    assert scored_bytes([1, 2, 3, 256]) == 2
    assert np.isnan(scored_bytes([1, 2, 300]))
    held_out = open_data(
        write_ids(tmp_path / "b.jsonl", [[5, 6]]), eval_path=f"{tmp_path}/a.jsonl"
    ).validation
    assert held_out.token_bytes is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"mix": [MixPart("a", name="x")], "eval_sets": [EvalSet("x", "b")]}, "a name of its own"),
        ({"mix": [MixPart("a", name="x/y")]}, "cannot name a metric"),
        ({"path": "a", "streaming": True, "eval_seed": 1}, "data.eval_path"),
    ],
)
def test_refusals(keys, cause):
    with pytest.raises(UsageError, match=cause):
        DataConfig(source="files", **keys)
