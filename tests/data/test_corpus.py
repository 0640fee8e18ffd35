"""Batches, the held-out part, mixtures, the cache and resuming, on data that are tokenised first."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig, MixPart
from launcher.data.cache import Cache
from launcher.data.sequences import IGNORE
from tests.data.support import (
    EOS,
    all_rows,
    numbered_documents,
    open_data,
    predictions,
    steps,
    texts_of,
    write_ids,
    write_jsonl,
)
from tests.support import started


@pytest.fixture
def ids(tmp_path):
    return write_ids(tmp_path / "ids.jsonl", numbered_documents(200))


@pytest.fixture
def text(tmp_path):
    return write_jsonl(tmp_path / "text.jsonl", [{"text": f"text {n}", "title": f"t{n}"} for n in range(99)])


@pytest.mark.parametrize("packing", ["concat", "fit", "none"])
def test_input_ids_are_used_as_they_are(tmp_path, packing):
    rows = [
        {"input_ids": [5, 0, 7, 8], "labels": [IGNORE, IGNORE, 7, 9]},
        {"input_ids": [1, 2, 3, 4]},
        {"input_ids": [4, 3, 2, 1], "labels": [IGNORE] * 4},
        {"input_ids": [0, 6, 6, 6, 6], "attention_mask": [0, 1, 1, 1, 1]},
    ]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    corpus = open_data(file, seq_len=4, packing=packing, shuffle=False, eval_fraction=0.01)
    batch = corpus.train.batch(1, range(3))
    assert batch.tokens.tolist() == [[5, 0, 7, 8], [1, 2, 3, 4], [6, 6, 6, 6]]
    assert batch.labels.tolist() == [
        [IGNORE, 7, 9, IGNORE],
        [2, 3, 4, IGNORE],
        [6, 6, 6, IGNORE],
    ]
    assert (corpus.tokenizer, corpus.validation, corpus.vocab_size) == (None, None, 64)


def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path):
    file = write_ids(tmp_path / "a.jsonl", [[n, n] for n in range(30)])

    def order(seed):
        train = open_data(file, packing="none", seed=seed).train
        return [row for step in range(1, 16) for row in train.batch(step, range(4)).tokens[:, 0].tolist()]

    first, second = order(0)[:30], order(0)[30:]
    assert sorted(first) == sorted(second) == list(range(30))
    assert len({tuple(rows) for rows in (first, second, order(1)[:30], range(30))}) == 4


def test_any_rows_of_any_step_are_served_directly(ids):
    whole = open_data(ids).train.batch(10**12, range(4))
    for rows in (range(0), range(1), range(1, 4)):
        part = open_data(ids).train.batch(10**12, rows)
        assert part.tokens.shape == (len(rows), 16)
        assert (part.labels == whole.labels[rows.start : rows.stop]).all()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", ["concat", "fit", "none"])
def test_held_out_and_training_share_nothing_and_miss_nothing(ids, packing, streaming):
    corpus = open_data(
        ids, packing=packing, streaming=streaming, eval_fraction=0.1, batch=800, vocab_size=9999
    )
    held_out = predictions(all_rows(corpus.validation))
    trained = set(predictions(corpus.train.batch(1, range(800))))
    everything = [pair for document in numbered_documents(200) for pair in pairwise(document)]
    assert sorted([*held_out, *trained]) == everything
    assert 0.08 < len(held_out) / len(everything) < 0.11


def test_one_long_text_gives_up_its_tail(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 900 + "b" * 99)
    corpus = open_data(tmp_path / "a.txt", eval_fraction=0.1, batch=99)
    assert predictions(all_rows(corpus.validation)) == [(98, 98)] * 98 + [(98, EOS)]
    assert set(predictions(corpus.train.batch(1, range(99)))) == {(97, 97)}
    capped = open_data(tmp_path / "a.txt", eval_fraction=0.1, eval_max_tokens=20)
    assert len(predictions(all_rows(capped.validation))) == 19


def test_eval_path_takes_nothing_away_and_is_not_trained_on(tmp_path):
    write_ids(tmp_path / "train.jsonl", [[n, n] for n in range(1, 9)])
    held_out = write_ids(tmp_path / "eval.jsonl", [[70, 71, 72]])
    corpus = open_data(tmp_path, eval_path=str(held_out), eval_fraction=0.5)
    assert set(predictions(corpus.train.batch(1, range(4)))) == {(n, n) for n in range(1, 9)}
    assert predictions(all_rows(corpus.validation)) == [(70, 71), (71, 72)]
    assert corpus.vocab_size == 128


@pytest.mark.parametrize(
    ("overlong", "expected", "report"),
    [
        ("split", [(1, 2), (2, 3), (3, 4), (8, 9)], "1 document longer than train.seq_len=3, split"),
        ("truncate", [(1, 2), (2, 3), (8, 9)], "1 example truncated"),
        ("drop", [(8, 9)], "1 example skipped: longer"),
    ],
)
def test_overlong_documents(tmp_path, caplog, overlong, expected, report):
    caplog.set_level("INFO", "launcher")
    file = write_ids(tmp_path / "a.jsonl", [[1, 2, 3, 4], [8, 9]])
    corpus = open_data(file, seq_len=3, packing="fit", overlong=overlong)
    assert sorted(set(predictions(corpus.train.batch(1, range(4))))) == expected
    assert report in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_follows_its_weights(tmp_path, streaming):
    one = write_jsonl(tmp_path / "one.jsonl", [{"text": f"a{number:08}"} for number in range(50)])
    two = write_jsonl(tmp_path / "two.jsonl", [{"body": f"b{number:08}"} for number in range(50)])
    mix = [MixPart(str(one), 3), MixPart(str(two), field="body")]
    corpus = open_data(mix=mix, packing="none", batch=400, eval_fraction=0.1, streaming=streaming)
    firsts = corpus.train.batch(1, range(400)).tokens[:, 0].tolist()
    assert (firsts.count(97), firsts.count(98)) == (300, 100)
    assert set(all_rows(corpus.validation).tokens[:, 0]) == {97, 98}


def test_stdlib_is_prose_with_a_held_out_part():
    corpus = open_data(source="stdlib", eval_fraction=0.05, seq_len=256)
    held_out = corpus.tokenizer.decode(all_rows(corpus.validation).tokens.ravel().tolist())
    assert len(held_out) > 5000
    assert held_out.count(" the ") > 20


@pytest.mark.parametrize("streaming", [False, True])
def test_moved_data_resume(tmp_path, text, streaming):
    first = open_data(text, streaming=streaming)
    expected = steps(first, range(1, 30))[20:]
    position = json.loads(json.dumps(first.train.position(20)))
    moved = open_data(shutil.move(text, tmp_path / "b.jsonl"), streaming=streaming, cache_dir=str(tmp_path))
    moved.train.seek(20, position)
    assert moved.train.position(20)["sources"][0]["cursor"] == position["sources"][0]["cursor"]
    assert steps(moved, range(21, 30)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"packing": "fit"}, "data.packing was concat and is now fit"),
        ({"streaming": True}, "data.streaming was False and is now True"),
        ({"shuffle": False}, "data.shuffle was True and is now False"),
        ({"field": "title"}, "data.field was None and is now title"),
        ({"eval_fraction": 0.2}, "data.eval_fraction was 0 and is now 0.2"),
    ],
)
def test_a_change_of_batches_is_refused(text, change, message):
    position = open_data(text).train.position(0)
    with pytest.raises(UsageError, match=message):
        open_data(text, **change).train.seek(0, position)


@pytest.mark.parametrize("streaming", [False, True])
def test_other_data_are_refused(text, streaming):
    position = open_data(text, streaming=streaming).train.position(0)
    text.write_text(text.read_text().replace("text 50", "text 05"))
    with pytest.raises(
        UsageError, match=r"data.path was .*text.jsonl \(hash .* and is now .*train.init_from"
    ):
        open_data(text, streaming=streaming).train.seek(0, position)


def test_the_cache_notices_an_edit_that_keeps_size_and_mtime(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("before")
    stat = file.stat()
    assert texts_of(file) == ["before"]
    while file.stat().st_ctime_ns == stat.st_ctime_ns:  # file times advance in ticks
        file.write_text("after!")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert texts_of(file) == ["after!"]


def test_the_cache_builds_once_and_mends_itself(tmp_path):
    builds = []

    def get(_=None):
        def build(folder):
            builds.append(folder)
            (folder / "data").write_bytes(b"x" * 1_000_000)

        return Cache(str(tmp_path)).folder("kind", "key", build) / "data"

    with pytest.raises(ZeroDivisionError):
        Cache(str(tmp_path)).folder("kind", "key", lambda folder: (folder / "data").write_text(1 / 0))
    with ThreadPoolExecutor(8) as pool:
        assert {len(file.read_bytes()) for file in pool.map(get, range(8))} == {1_000_000}
    assert len(builds) == 1
    get().write_bytes(b"cut")
    assert len(get().read_bytes()) == 1_000_000


def test_a_cache_that_cannot_be_written_is_explained(text):
    with pytest.raises(UsageError, match=r"Cannot write the data cache.*data.cache_dir"):
        open_data(text, cache_dir=str(text))


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    documents = numbered_documents(40)
    for name, part in (("train-0", documents[:15]), ("train-1", documents[15:30]), ("test", documents[30:])):
        write_ids(tmp_path / "set" / f"{name}.jsonl", part)
    return tmp_path / "set"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_hub_data_set(tmp_path, hub_folder, saved, streaming):
    import datasets

    if saved:
        datasets.load_dataset(str(hub_folder)).save_to_disk(hub_folder := tmp_path / "saved")
    corpus = open_data(
        hub_folder, source="hub", eval_split="test", streaming=streaming, batch=99, vocab_size=999
    )
    pairs = [list(pairwise(document)) for document in numbered_documents(40)]
    assert set(predictions(corpus.train.batch(1, range(99)))) == {
        pair for part in pairs[:30] for pair in part
    }
    assert predictions(all_rows(corpus.validation)) == [pair for part in pairs[30:] for pair in part]
    with pytest.raises(UsageError, match=r"Cannot read the data set .*test.*data.split"):
        open_data(hub_folder, source="hub", split="dev", streaming=streaming)


def test_a_warm_cache_imports_no_heavy_library(tmp_path, text, hub_folder):
    open_data(text).tokenizer.save_pretrained(tmp_path / "tokenizer")
    cases = [
        {"path": str(text), "tokenizer": str(tmp_path / "tokenizer"), "packing": "fit"},
        {"path": str(hub_folder), "source": "hub"},
    ]
    expected = [steps(open_data(**case), [1]) for case in cases]
    script = (
        "import sys; from tests.data.support import *; "
        f"assert [steps(open_data(**case), [1]) for case in {cases}] == {expected}; "
        "print({'datasets', 'transformers', 'pandas', 'pyarrow', 'torch'} & sys.modules.keys())"
    )
    with started([sys.executable, "-c", script]) as process:
        assert process.communicate(timeout=60)[0].splitlines()[-1] == "set()"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "a.txt"}, "add data=files"),
        ({"source": "files"}, "needs data.path"),
        ({"source": "files", "path": "a", "mix": [MixPart("b")]}, "both set"),
        ({"source": "files", "path": "a", "split": "test"}, "are for data=hub"),
        ({"field": "a", "prompt_field": "b"}, "one or the other"),
        ({"overlong": "drop", "packing": "concat"}, "data.packing=fit"),
        ({"encoding": "ansi-1"}, "data.encoding"),
    ],
)
def test_keys_that_contradict_are_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        DataConfig(**keys)
