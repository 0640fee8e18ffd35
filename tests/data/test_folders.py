"""Which files of a folder are trained on, which are scored, and what is said of the rest."""

import json
import re
import shlex

import pytest

from launcher import load_config
from launcher.common.errors import UsageError
from launcher.config.data import MixPart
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
    assert texts(all_rows(corpus.validation)) == set(held_out.split())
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
    assert texts(all_rows(opened(tmp_path, eval_path=str(tmp_path)).validation)) == {"test"}

    with pytest.raises(UsageError, match="Every training example"):
        opened(tmp_path, source="hub", eval_path=str(tmp_path))
    assert "is scored on its split train; name another with data.eval_split" in caplog.text
    cured = opened(tmp_path, source="hub", eval_path=str(tmp_path), eval_split="test")
    assert texts(all_rows(cured.validation)) == {"test"}


def cure_in(refusal, key):
    """Return the value that a refusal proposes for a key, as the command line would read it."""
    (override,) = shlex.split(re.search(rf"'data\.{key}=.*?'", str(refusal.value))[0])
    return getattr(load_config(["data=files", "data.path=x", override]).data, key)


def test_a_few_files_left_out_are_counted_by_suffix_in_one_line(tmp_path, caplog):
    fill(
        tmp_path,
        ["a-long-chapter.txt", "another-chapter.txt", "b.html", "c.HTML", "notes", "README.md", "LICENSE"],
    )
    assert trained(tmp_path) == {"a-long-chapter.txt", "another-chapter.txt"}
    [warning] = caplog.messages
    assert "3 files left out (2 .html, 1 with no suffix). To read them, rename" in warning


def test_a_folder_of_code_is_refused_and_both_cures_work(tmp_path):
    code = {"m0.py", "m1.py", "lib/test_m2.py"}
    fill(tmp_path, ["a.md", *code])
    with pytest.raises(UsageError, match=r"is mostly files that would be left out \(3 .py\)") as refusal:
        trained(tmp_path)
    assert trained(cure_in(refusal, "path")) == code
    assert trained(tmp_path, ignore_files=cure_in(refusal, "ignore_files")) == {"a.md"}


def test_a_script_beside_the_data_is_not_trained_on(tmp_path):
    assert trained(fill(tmp_path, ["a.jsonl", "how-the-rows-were-prepared.py"])) == {"a.jsonl"}
    with pytest.raises(UsageError, match="is source code"):
        trained(tmp_path / "*")


@pytest.mark.parametrize("name", ["part-00001", "b.zip", "b.xlsx", "b.jsonl.part"])
def test_data_that_cannot_be_read_are_refused_however_small(tmp_path, name):
    fill(tmp_path, ["the-first-shard.jsonl", name])
    with pytest.raises(UsageError, match=f"has data that cannot be read: .*{name}") as refusal:
        trained(tmp_path)
    assert trained(tmp_path, ignore_files=cure_in(refusal, "ignore_files")) == {"the-first-shard.jsonl"}


@pytest.mark.parametrize(
    ("first", "others"),
    [
        (
            "data/train_gen-00000-of-00001.jsonl",
            "data/train_sft-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
        ),
        ("train-00000-of-00001.jsonl", "unsupervised-00000-of-00001.jsonl"),
        ("train.jsonl", "train_small.jsonl"),
        ("train_prefs/0.jsonl", "train_sft/0.jsonl"),
        ("train.json", "train.jsonl"),
        ("main/train.jsonl", "socratic/train.jsonl"),
    ],
)
def test_several_training_splits_are_refused_and_the_cure_chooses_one(tmp_path, first, others):
    fill(tmp_path, [first, *others.split()])
    (tmp_path / "README.md").write_text("configs:\n- config_name: main\n- config_name: socratic\n")
    with pytest.raises(UsageError, match="has several splits") as refusal:
        trained(tmp_path)
    assert trained(cure_in(refusal, "path")) == {first}


def test_parts_of_one_split_and_splits_that_a_glob_names_are_joined(tmp_path):
    parts = ["train_part1.jsonl", "train_part2.jsonl", "train_maths.jsonl", "code_train.jsonl"]
    assert trained(fill(tmp_path / "parts", parts)) == set(parts)
    fill(tmp_path, ["train_sft.jsonl", "train_gen.jsonl", "test_sft.jsonl", "test_gen.jsonl"])
    assert trained(tmp_path / "train_*") == {"train_sft.jsonl", "train_gen.jsonl"}
    with pytest.raises(UsageError, match=r"data\.eval_path=.* has several splits .*test_gen, test_sft"):
        trained(tmp_path / "train_*", eval_path=str(tmp_path / "*.jsonl"))


def test_a_folder_with_no_data_says_what_it_holds(tmp_path):
    with pytest.raises(UsageError, match=r"holds no data file \(1 .pdf\)"):
        trained(fill(tmp_path, ["a.pdf"]))
