"""Token files give the batches of the same documents as input_ids rows, or one refusal whose cure works."""

import gzip
import json
import pickle
import re
import resource
import shutil
import struct
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
import pytest

from launcher.common.errors import UsageError
from launcher.config.data import MixPart
from launcher.data.tokenize import mapped
from tests.data.support import (
    EOS,
    all_rows,
    numbered_documents,
    open_data,
    open_validation,
    predictions,
    steps,
    write_ids,
    write_jsonl,
)

END = 7
DOCUMENTS = [[*document, END] for document in numbered_documents(60, first=300)]
IDS = np.concatenate(DOCUMENTS)


def write_megatron(prefix, documents, dtype="<u2", code=8):
    """Each document is a list of sequences."""
    sequences = list(chain(*documents))
    np.array(list(chain(*sequences)), dtype).tofile(f"{prefix}.bin")
    lengths = list(map(len, sequences))
    offsets = [np.dtype(dtype).itemsize * first for first in accumulate(lengths[:-1], initial=0)]
    bounds = list(accumulate(map(len, documents), initial=0))
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(bounds)}q"
    index = struct.pack(layout, b"MMIDIDX", 1, code, len(lengths), len(bounds), *lengths, *offsets, *bounds)
    prefix.with_suffix(".idx").write_bytes(index)


def llmc(magic, version, dtype):
    return struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()


def write_shards(folder):
    parts = [np.concatenate(DOCUMENTS[first : first + 20]) for first in (0, 20, 40)]
    np.save(folder / "0.npy", parts[0].astype("int32"))
    parts[1].astype("uint16").tofile(folder / "1.bin")
    (folder / "2.bin").touch()
    write_megatron(folder / "3", [[document] for document in DOCUMENTS[40:]])


SENTENCES = [[document[:1], document[1:]] for document in DOCUMENTS]
FORMS = {
    "npy": (lambda folder: np.save(folder / "a.npy", IDS), {}),
    "big-endian": (lambda folder: np.save(folder / "a.npy", IDS.astype(">u2")), {}),
    "column": (lambda folder: np.save(folder / "a.npy", IDS[:, None]), {}),
    "bare npy": (lambda folder: IDS.astype("uint32").tofile(folder / "a.npy"), {"token_dtype": "uint32"}),
    "uint16": (lambda folder: IDS.astype("uint16").tofile(folder / "a.bin"), {"token_dtype": "uint16"}),
    "int32": (lambda folder: IDS.astype("int32").tofile(folder / "a.bin"), {"token_dtype": "int32"}),
    "unstated int64": (lambda folder: IDS.tofile(folder / "a.bin"), {}),
    "llm.c": (lambda folder: (folder / "a.bin").write_bytes(llmc(20240520, 1, "<u2")), {}),
    "llm.c wide": (lambda folder: (folder / "a.bin").write_bytes(llmc(20240801, 7, "<u4")), {}),
    "megatron": (
        lambda folder: write_megatron(folder / "a", [[], *SENTENCES, [[]]], "<i4", 4),
        {"eos_id": None},
    ),
    "shards": (write_shards, {}),
}


@pytest.fixture
def rows(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("rows") / "ids.jsonl", DOCUMENTS)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(mapped, "_STEP", 17)
    monkeypatch.setattr("launcher.data.read.token_files._STEP", 17)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_batches_of_input_ids_rows(tmp_path, rows, form):
    write, keys = FORMS[form]
    write(tmp_path)
    corpus, expected = open_data(tmp_path, **{"eos_id": END, **keys}), open_data(rows)
    assert steps(corpus, range(1, 30)) == steps(expected, range(1, 30))
    assert (corpus.vocab_size, corpus.tokenizer) == (expected.vocab_size, None)


@pytest.mark.parametrize("packing", ["fit", "none"])
@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_packings_across_files(tmp_path, rows, caplog, packing, overlong):
    caplog.set_level("INFO", "launcher")
    write_shards(tmp_path)
    keys = {"packing": packing, "overlong": overlong}
    expected = steps(open_data(rows, **keys), range(1, 40))
    note = caplog.messages[-2].partition(": ")[2]
    assert "longer than" in note
    assert steps(open_data(tmp_path, eos_id=END, **keys), range(1, 40)) == expected
    assert f"{tmp_path}: {note.partition(';')[0]}" in caplog.messages


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", ["concat", "fit"])
def test_held_out_and_training_share_nothing_and_miss_nothing(tmp_path, packing, streaming):
    write_shards(tmp_path)
    corpus = open_data(
        tmp_path, eos_id=END, eval_fraction=0.5, packing=packing, streaming=streaming, batch=200
    )
    held_out, trained = (
        predictions(all_rows(corpus.validation)),
        predictions(corpus.train.batch(1, range(200))),
    )
    assert sorted([*held_out, *set(trained)]) == sorted(chain(*map(pairwise, DOCUMENTS)))


def test_a_folder_as_nanogpt_prepares_it(tmp_path, caplog):
    np.array([1, 2, 3], "uint16").tofile(tmp_path / "train.bin")
    np.array([4, 5], "uint16").tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("abc")
    assert open_data(tmp_path).tokenizer
    assert "2 files left out (2 .bin)" in caplog.text
    advised = re.search(r"such as 'data.path=(.*)'", caplog.text)[1]
    for path, keys in ((advised, {}), (str(tmp_path), {"token_dtype": "uint16"})):
        corpus = open_data(path, eval_path=path, **keys)
        assert set(predictions(corpus.train.batch(1, range(4)))) == {(1, 2), (2, 3)}
        assert predictions(all_rows(corpus.validation)) == [(4, 5)]


@pytest.mark.parametrize("name", ["a", "a.idx", "a.bin", "a.*"])
def test_any_name_of_a_megatron_pair(tmp_path, rows, name):
    write_megatron(tmp_path / "a", SENTENCES)
    assert steps(open_data(tmp_path / name), [1]) == steps(open_data(rows), [1])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_of_tokens_and_text(tmp_path, streaming):
    np.array([98, 98, EOS] * 50, "uint32").tofile(tmp_path / "b.bin")
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": "aa"}] * 50)
    mix = [MixPart(str(text)), MixPart(str(tmp_path / "b.bin"), 3, token_dtype="uint32")]
    batch = open_data(mix=mix, packing="none", seq_len=3, streaming=streaming).train.batch(1, range(4))
    assert sorted(batch.tokens.tolist()) == [[97, 97, EOS], *[[98, 98, EOS]] * 3]


def documents_in(path, **keys):
    rows = all_rows(open_validation(path, packing="none", **keys))
    return [tokens[is_text].tolist() for tokens, is_text in zip(rows.tokens, rows.is_text, strict=True)]


def test_the_end_token_is_the_tokenizers_unless_the_ids_are_plainly_anothers(tmp_path, caplog):
    np.save(file := tmp_path / "a.npy", [1, EOS, 300, 2])
    assert documents_in(file) == [[1, EOS, 300, 2]]
    assert "no end token is known, so each file is one document" in caplog.text
    assert documents_in(file, tokenizer="bytes") == [[1, EOS], [300, 2]]
    assert documents_in(file, tokenizer="bytes", eos_id=300) == [[1, EOS, 300], [2]]
    with pytest.raises(UsageError, match="would lose nearly all"):
        documents_in(file, overlong="truncate")


def test_each_row_of_a_matrix_begins_a_document(tmp_path):
    matrix = np.arange(300, 340).reshape(8, 5)
    np.save(tmp_path / "a.npy", matrix)
    assert documents_in(tmp_path) == matrix.tolist()
    assert documents_in(tmp_path, eos_id=301) == [[300, 301], [302, 303, 304], *matrix[1:].tolist()]


def test_the_ids_are_read_once_and_never_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_STEP", 1 << 16)
    np.save(tmp_path / "a.npy", np.arange(500_000, dtype="uint16") % 1000)
    keys = {"eos_id": 999, "cache_dir": str(tmp_path / ".cache")}
    expected = steps(open_data(tmp_path, **keys), [1])
    assert sum(file.stat().st_size for file in tmp_path.glob(".cache/**/*.*")) < 10_000
    monkeypatch.setattr(mapped, "_write_scan", lambda *_: pytest.fail("read again"))
    assert steps(open_data(tmp_path, **keys), [1]) == expected


def test_more_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_MAPPED_AT_ONCE", 4)
    for number in range(100):
        np.save(tmp_path / f"{number:03}.npy", [number, number])
    already_open = len(list(Path("/proc/self/fd").iterdir()))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (already_open + 60, limits[1]))
    try:
        batch = open_data(tmp_path, seq_len=200).train.batch(1, range(1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert predictions(batch) == [(number, number) for number in range(100)]


def test_a_resume_goes_by_content(tmp_path):
    IDS.astype("uint16").tofile(tmp_path / "a.bin")
    first = open_data(tmp_path / "a.bin", eos_id=END)
    position = json.loads(json.dumps(first.train.position(3)))
    np.save(moved := tmp_path / "moved.npy", IDS.astype("uint16"))
    resumed = open_data(moved, eos_id=END)
    resumed.train.seek(3, position)
    assert steps(resumed, [4]) == steps(first, [4])
    with pytest.raises(UsageError, match=r"data\.eos_id was 7 and is now 301"):
        open_data(tmp_path / "a.bin", eos_id=301).train.seek(3, position)
    np.save(moved, np.where(IDS == 400, 401, IDS).astype("uint16"))
    with pytest.raises(UsageError, match=r"The content of data\.path"):
        open_data(moved, eos_id=END).train.seek(3, position)


@pytest.mark.parametrize("top", [4, 200, 50_000])
@pytest.mark.parametrize(
    ("written", "stated"),
    [("uint16", "uint32"), ("uint32", "uint16"), ("int64", "int32"), ("int32", "int64")],
)
def test_a_wrong_dtype_is_refused_and_a_missing_one_is_said(tmp_path, caplog, written, stated, top):
    ids = np.random.default_rng(0).integers(top, size=400)
    ids.astype(written).tofile(file := tmp_path / "a.bin")
    with pytest.raises(UsageError, match=f"does not look like {stated} ids") as refusal:
        open_data(file, token_dtype=stated)
    advised = re.search(r"data.token_dtype=(\w+)", str(refusal.value))[1]
    assert (
        documents_in(file, seq_len=400, token_dtype=advised)
        == documents_in(file, seq_len=400)
        == [ids.tolist()]
    )
    assert f"read as {advised} ids" in caplog.text


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


def overwrite(file, at, content):
    with file.open("r+b") as handle:
        handle.seek(at, 0 if at >= 0 else 2)
        handle.write(content)


REFUSED = {
    "cut npy": ("a.npy", lambda file: cut(file, -8), "and its header says .* cut short"),
    "cut header": ("a.npy", lambda file: cut(file, 20), "Cannot read"),
    "no header": ("a.npy", IDS.tofile, "lacks the header .* data.token_dtype=int64"),
    "objects": ("a.npy", lambda file: np.save(file, np.array(DOCUMENTS, object)), "pickled"),
    "pickle": ("a.npy", lambda file: file.write_bytes(pickle.dumps(IDS)), "pickled"),
    "floats": ("a.npy", lambda file: np.save(file, IDS / 1), "holds float64 values"),
    "cube": ("a.npy", lambda file: np.save(file, np.ones((2, 2, 2), int)), r"shape \(2, 2, 2\)"),
    "columns": ("a.npy", lambda file: np.save(file, np.ones((2, 3), int).T), "Fortran order"),
    "negative": ("a.npy", lambda file: np.save(file, [1, 2, -100]), "token 2: the id -100 is outside"),
    "vocabulary": ("a.npy", lambda file: np.save(file, [1, 5000]), "token 1: the token id 5000 .* of 5000"),
    "absurd": ("a.npy", lambda file: np.save(file, [1, 2**40]), "limit of a vocabulary, 16,777,216"),
    "one token": ("a.npy", lambda file: np.save(file, [1]), "no token to predict"),
    "empty": ("b.bin", lambda file: file.touch(), "is empty"),
    "odd": ("b.bin", lambda file: file.write_bytes(b"\1\0\2"), "3 bytes, which is no whole number of uint16"),
    "cut llm.c": ("b.bin", lambda file: file.write_bytes(llmc(20240520, 1, "<u2")[:-2]), "cut short"),
    "pointer": ("b.bin", lambda file: file.write_text("version https://git-lfs.github.com"), "git lfs pull"),
    "archive": ("b.bin", lambda file: shutil.copy(file.with_name("z.npz"), file), "is an archive"),
    "packed": ("b.bin.gz", lambda file: file.write_bytes(gzip.compress(b"12")), "Unpack it"),
    "misnamed": ("b.bin", lambda file: file.write_bytes(gzip.compress(b"12")), "Unpack it"),
    "cut bin": ("m.bin", lambda file: cut(file, -2), r"m\.idx says .* cut short"),
    "cut index": ("m.idx", lambda file: cut(file, -8), "it is cut short"),
    "other index": ("m.idx", lambda file: file.write_bytes(b"TNTIDX"), "not Megatron's index"),
    "gap": ("m.idx", lambda file: overwrite(file, 34, b"\5"), "do not follow one another"),
    "disorder": ("m.idx", lambda file: overwrite(file, -16, b"\1"), "out of order"),
    "lone index": ("m.idx", lambda file: file.with_suffix(".bin").unlink(), "m.bin is missing"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_fault_is_named(tmp_path, case):
    name, spoil, message = REFUSED[case]
    np.save(tmp_path / "a.npy", IDS)
    np.savez(tmp_path / "z.npz", IDS)
    write_megatron(tmp_path / "m", SENTENCES)
    spoil(tmp_path / name)
    with pytest.raises(UsageError, match=message):
        open_data(tmp_path / name, vocab_size=5000)


def test_the_keys_of_token_files_are_refused_without_any(rows):
    with pytest.raises(UsageError, match="are for token files"):
        open_data(rows, token_dtype="uint16")
