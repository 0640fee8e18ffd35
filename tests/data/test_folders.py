"""Which files of a folder are trained on, which are scored, and what is said of the rest."""

import json
import re

import pytest

from launcher.config.data import MixPart
from launcher.errors import UsageError
from tests.data.support import all_rows, open_data


def fill(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if ".json" in name else name)
    return folder


def texts(rows):
    return {
        bytes(tokens[is_text][:-1].tolist()).decode()
        for tokens, is_text in zip(rows.tokens, rows.is_text, strict=True)
    }


def opened(path, **keys):
    return open_data(path, packing="none", seq_len=64, batch=24, **keys)


def trained(path, **keys):
    return texts(opened(path, **keys).train.batch(1, range(24)))


# What is trained on, what data.eval_path scores, and the rest.
SPLITS = [
    ("train.jsonl", "test.jsonl", ""),
    ("train.jsonl extra.jsonl", "dev.jsonl", "test.jsonl"),
    ("data.jsonl", "test.jsonl", ""),
    ("Train_Set.json", "testset.json", ""),
    ("alpacaTrain.json", "my_eval_rows.json", ""),
    ("train/a.txt train/b.txt notes.txt", "test/c.txt", ""),
    ("train/00.jsonl", "val.jsonl.gz", "test.jsonl"),
    ("en/train.jsonl de/train.jsonl", "en/test.jsonl de/test.jsonl", ""),
    (
        "data/train-00000-of-00002-a09b74b3ef.jsonl data/train-00001-of-00002.jsonl",
        "data/test-0-of-1.jsonl",
        "",
    ),
    ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", ""),
    ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
    ("train.txt input.txt", "val.txt", ""),
]


@pytest.mark.parametrize(("train", "held_out", "rest"), SPLITS)
def test_a_folder_with_splits_trains_on_one_and_scores_another(tmp_path, caplog, train, held_out, rest):
    fill(tmp_path, f"{train} {held_out} {rest}".split())
    assert trained(tmp_path) == set(train.split())
    [warning] = caplog.messages
    assert all(name in warning for name in f"{held_out} {rest}".split())
    assert trained(tmp_path / "**/*.*") == trained(tmp_path, streaming=True) == set(train.split())

    caplog.clear()
    corpus = opened(tmp_path, eval_path=re.search(r"data.eval_path=(.*)\.$", warning)[1])
    assert texts(corpus.train.batch(1, range(24))) == set(train.split())
    assert texts(all_rows(corpus.held_out)) == set(held_out.split())
    assert len(caplog.messages) == bool(rest)


@pytest.mark.parametrize(
    "names",
    [
        "the-great-train-robbery.txt driving-test.txt",
        "apple.txt cat.txt test.txt train.txt zebra.txt",
        "dev/setup.md guide/start.md test/running.md",
        "contest.jsonl latest.jsonl restraint.jsonl",
        "unit-test-answers.jsonl poems.jsonl cars/driving-test.jsonl",
        "test-0.jsonl test-1.jsonl",
    ],
)
def test_other_names_are_not_splits(tmp_path, caplog, names):
    assert trained(fill(tmp_path, names.split())) == set(names.split())
    assert not caplog.messages


def test_a_held_out_split_is_trained_on_only_by_its_own_name(tmp_path):
    fill(tmp_path, ["validation.jsonl", "test.jsonl"])
    with pytest.raises(UsageError, match="no training split") as refusal:
        trained(tmp_path)
    assert trained(re.search(r"as in data.path=(.*)\.$", str(refusal.value))[1]) == {"test.jsonl"}
    fill(tmp_path, ["train.jsonl"])
    mix = [MixPart(str(tmp_path)), MixPart(str(tmp_path / "test.jsonl"))]
    assert trained(None, mix=mix) == {"train.jsonl", "test.jsonl"}


def test_a_saved_data_set_gives_what_load_from_disk_gives(tmp_path, caplog):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {"train": ["one", "two"], "test": ["test"], "unsupervised": ["other"]}
    DatasetDict({name: Dataset.from_dict({"text": rows}) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    for name in (None, str(tmp_path / "train/mine.arrow")):
        load_from_disk(tmp_path / "train").map(
            lambda row: {"text": row["text"].upper()}, cache_file_name=name
        )
    assert len(list(tmp_path.glob("train/*.arrow"))) == 3
    for path in (tmp_path, tmp_path / "train", tmp_path / "train/*.arrow"):
        assert trained(path) == {"one", "two"}
    assert texts(all_rows(opened(tmp_path, eval_path=str(tmp_path)).held_out)) == {"test"}

    with pytest.raises(UsageError, match="Every training example"):
        opened(tmp_path, source="hub", eval_path=str(tmp_path))
    assert "is scored on its split train; name another with data.eval_split" in caplog.text
    cured = opened(tmp_path, source="hub", eval_path=str(tmp_path), eval_split="test")
    assert texts(all_rows(cured.held_out)) == {"test"}


def test_files_left_out_are_counted_by_suffix_in_one_line(tmp_path, caplog):
    fill(tmp_path, ["a.txt", "b.html", "c.HTML", "part-00000", "README.md"])
    assert trained(tmp_path) == {"a.txt"}
    [warning] = caplog.messages
    assert "3 files left out (2 .html, 1 with no suffix). To read them, rename" in warning
    (tmp_path / "part-00000").rename(tmp_path / "part-00000.txt")
    assert trained(tmp_path) == {"a.txt", "part-00000"}


def test_a_folder_with_no_data_says_what_it_holds(tmp_path):
    with pytest.raises(UsageError, match=r"holds no data file \(1 .pdf\)"):
        trained(fill(tmp_path, ["a.pdf"]))
