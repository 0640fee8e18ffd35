"""A preview shows the rows that a run trains on, and where each document came from."""

import json
import sys
from unittest.mock import patch

import numpy as np
import pyarrow.parquet
import pytest

from launcher.batching.micro_batcher import batch_id
from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import UsageError
from launcher.config.data import MixPart
from launcher.data.preview import SavedPosition, inspect_sequences
from launcher.data.read.sources import Files
from launcher.data.sequences import IGNORE, Sequences
from tests.data.support import EOS, configure, open_data, steps, write_jsonl
from tests.forked import run_forked
from tests.released.observe import RUNS
from tests.released.support import copy_stored, expected
from tests.support import QUICK, started, training_rows

STREAM = {"streaming": True, "stream_lanes": 3, "stream_block": 70}


def documents_of(path, step=1, count=4, **keys):
    rows, _ = inspect_sequences(configure(path, **keys), step, count, None)
    return [document for row in rows for document in row.documents]


def text_of(document):
    return bytes(token for token in document.tokens.tolist() if token != EOS).decode()


@pytest.fixture
def folder(tmp_path):
    """Each document spells out its own place."""
    (folder := tmp_path / "data").mkdir()
    (folder / "a.jsonl").write_text("".join(f'{{"text": "a.jsonl, line {n}"}}\n\n' for n in range(1, 80, 2)))
    (folder / "b.csv").write_text(
        "id,text\n" + "".join(f'"x\ny","b.csv, line {n}"\n' for n in range(2, 20, 2))
    )
    table = pyarrow.table({"text": [f"c.parquet, row {n}" for n in range(1, 9)]})
    pyarrow.parquet.write_table(table, folder / "c.parquet")
    return folder


@pytest.mark.parametrize("keys", [{}, STREAM])
def test_each_document_has_its_file_and_line(folder, keys):
    documents = documents_of(folder, 3, 40, packing="fit", seq_len=40, eval_fraction=0.1, **keys)
    assert len({text_of(document)[0] for document in documents}) == 3
    for document in documents:
        assert str(document.location) == f"{folder}/{text_of(document)}"


def test_the_places_follow_files_that_moved(folder):
    documents_of(folder)
    moved = folder.rename(folder.with_name("moved"))
    with patch.object(Files, "read", side_effect=AssertionError):
        assert {document.location.file.rpartition("/")[0] for document in documents_of(moved)} == {str(moved)}


@pytest.mark.parametrize("keys", [{}, {**STREAM, "stream_block": 4096}])
def test_a_row_from_the_middle_of_a_long_text_has_its_own_line(tmp_path, keys, monkeypatch):
    monkeypatch.setattr("launcher.data.tokenize.cached._BATCH", 1)
    (tmp_path / "a.txt").write_text("".join(f"line {n:06}\n" for n in range(1, 60_000)))
    for document in documents_of(tmp_path, 9, 30, seq_len=41, **keys):
        rest, *lines = text_of(document).split("\n")
        if len(lines) > 1:
            assert document.location.number == int(lines[0][5:]) - 1, rest


@pytest.mark.parametrize("keys", [{}, {"packing": "fit", "overlong": "truncate"}])
def test_a_token_file_gives_the_index_of_the_token(tmp_path, keys):
    for name in (1, 2):
        np.save(
            tmp_path / f"{name}.npy", np.where(np.arange(100) % 20 == 19, 0, np.arange(100) + 1000 * name)
        )
    for document in documents_of(tmp_path, count=12, eos_id=0, **keys):
        location = document.location
        assert document.tokens[0] == np.load(location.file)[location.number]
        assert location.continues == (location.number % 20 > 0)


def test_any_step_of_cached_data_is_shown_without_reading(folder):
    keys = {"mix": [MixPart(str(folder / "a.jsonl"), 3), MixPart(str(folder / "b.csv"))]}
    batch = open_data(**keys).train.batch(10**11, range(4))
    with patch.object(Files, "read", side_effect=AssertionError):
        shown = documents_of(None, 10**11, **keys)
    assert (
        np.concatenate([document.tokens for document in shown]).tolist()
        == batch.tokens[batch.is_text].tolist()
    )


def test_a_stream_goes_on_from_a_checkpoint(folder):
    corpus = open_data(folder, **STREAM)
    batches = steps(corpus, range(1, 202))
    saved = SavedPosition(200, corpus.train.position(200), 800)
    for step in (201, 2):
        with patch.object(Files, "read", autospec=True, side_effect=Files.read) as read:
            rows, _ = inspect_sequences(configure(folder, **STREAM), step, 4, None, saved)
        shown = [
            np.concatenate([d.tokens for d in row.documents]).tolist() + [0] * row.padding for row in rows
        ]
        assert shown == batches[step - 1][0]
        assert read.call_count < 12


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        SUBCOMMANDS["preview"]("preview", list(map(str, arguments)))
        return capsys.readouterr().out

    return command


def id_of(printed):
    """What the run's metrics call the batch that `--json` printed."""
    arrays, padding = [], []
    for row in json.loads(printed)["rows"]:
        columns = [
            column
            for document in row["documents"]
            for column in zip(document["tokens"], document["labels"], range(10**6), strict=False)
        ]
        arrays.append(columns + [(0, IGNORE, 0)] * row["padding"])
        padding.append(row["padding"])
    return batch_id(Sequences(*np.array(arrays).transpose(2, 0, 1), np.array(padding)))


@pytest.mark.parametrize(
    "keys", [["data.packing=fit"], [f"data.{key}={value}" for key, value in STREAM.items()]]
)
def test_a_step_of_a_run_is_the_one_that_it_trained_on(tmp_path, folder, command, keys):
    run, overrides = tmp_path / "lr=1", [*QUICK, "data=files", f"data.path={folder}", "seed=5", *keys]
    run_forked(*overrides, f"run.dir={run}", "checkpointing.every=3", "run.device=cpu")
    trained = [row["batch_id"] for row in training_rows(run)]
    assert [id_of(command(run, "--step", step, "--json")) for step in range(1, 7)] == trained
    assert id_of(command(*overrides, "--step", 5, "--json")) == trained[4]
    assert f"--- document 1: {folder}/" in command(run, "--step", 5)

    with pytest.raises(UsageError, match="seed is 6 now and was 5"):
        command(run, "seed=6")
    (folder / "b.csv").unlink()
    with pytest.raises(UsageError, match=r"The content of data\.path"):
        command(run, "--step", 1)


@pytest.mark.parametrize("name", ["adamw", "stream", "buffer"])
def test_a_step_of_a_released_run(tmp_path_factory, monkeypatch, command, name):
    monkeypatch.chdir(stored := copy_stored(tmp_path_factory))
    monkeypatch.setenv("MESHLAUNCH_CACHE", str(stored / "cache"))
    tokens = {file: file.stat().st_mtime_ns for file in stored.glob("cache/*/tokens/*/*")}
    paths = [word for word in RUNS[name] if word.startswith("data.")]
    trained = [row for row in expected(name)["resumed"]["metrics"] if "batch_id" in row]
    assert len(trained) > 3
    for row in trained:
        printed = command(name, *paths, "--step", row["step"], "--json")
        assert id_of(printed) == row["batch_id"]
    lines = (stored / "train.jsonl").read_text().splitlines()
    for document in json.loads(printed)["rows"][0]["documents"]:
        assert document["text"] in json.loads(lines[document["line"] - 1])["text"] + "<|endoftext|>"
    assert tokens == {file: file.stat().st_mtime_ns for file in tokens}


def test_the_forms(tmp_path, command):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a\n", "completion": "b"}])
    overrides = ["data=files", f"data.path={file}", "data.packing=none", "train.seq_len=8", "--count", 1]
    assert command(*overrides).endswith("4 of padding\n--- document 1\na\n[[b<|endoftext|>]]\n")
    assert [line.split() for line in command(*overrides, "--tokens").splitlines()[-4:]] == [
        ["0", "97", "-", "'a'"],
        ["1", "10", "98", r"'\n'"],
        ["2", "98", "256", "[['b']]"],
        ["3", "256", "-", "[['<|endoftext|>']]"],
    ]
    [row] = json.loads(command(*overrides, "--tokens", "--json"))["rows"]
    assert row == {
        **{"step": 1, "row": 1, "supervised": 2, "padding": 4},
        "documents": [
            {
                **{"file": str(file), "line": 1, "place": f"{file}, line 1", "continued": False},
                **{"tokens": [97, 10, 98, EOS], "labels": [IGNORE, 98, EOS, IGNORE]},
                **{"text": "a\nb<|endoftext|>", "pieces": ["a", "\n", "b", "<|endoftext|>"]},
            }
        ],
    }


def test_an_id_beyond_a_published_model_is_refused(tmp_path, command):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 100}')
    np.save(tmp_path / "a.npy", [1, 2, 100])
    with pytest.raises(UsageError, match=r"a.npy, token 2: the token id 100 is outside"):
        command("model=hf", f"model.path={tmp_path}", "data=files", f"data.path={tmp_path}/a.npy")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 0], "first step is 1"),
        (["--count", 10**9], "limit of 262,144"),
        (["nowhere"], "not a folder"),
    ],
)
def test_bad_arguments(command, arguments, message):
    with pytest.raises(UsageError, match=message):
        command(*arguments)


def test_a_reader_may_stop_early():
    with started(
        ["sh", "-c", f"{sys.executable} -m launcher preview --step 1 --tokens | head -1"]
    ) as process:
        assert process.communicate(timeout=60)[0] == "The loss is on the tokens between [[ and ]].\n"
