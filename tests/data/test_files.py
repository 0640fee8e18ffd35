"""Files as people save them give the same documents, or a message with the file, the line and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from launcher.common.errors import UsageError
from tests.data.support import open_data, steps, texts_of, write_jsonl

TEXTS = ["Hello, world", "NA", "2020-01-01", 'Café "x"; ok', "two\nlines", "null", "007", "a\u2028b"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    rows = [list(row.values())[-len(header) :] for row in ROWS]
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return buffer.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("sheet.xml"), content)
    return buffer.getvalue()


SAME = {
    "clean.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n").encode(),
    "cr.jsonl": JSONL.replace("\n", "\r").encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-be"),
    "blank.jsonl": ("\n" + JSONL.replace("\n", "\n  \n")).encode(),
    "capital.jsonl": JSONL.replace('"text"', '"Text"').encode(),
    "odd [1] é=x.JSONL": JSONL.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "unpacked.jsonl.gz": JSONL.encode(),
    "frames.jsonl.zst": zstd(JSONL[:40].encode()) + zstd(JSONL[40:].encode()),
    "pzstd.jsonl.zst": b"P*M\x18\x04\0\0\0size" + zstd(JSONL.encode()),
    "zstd-unnamed.jsonl": zstd(JSONL.encode()),
    "unpacked.jsonl.zst": JSONL.encode(),
    "pzstd-unnamed.jsonl": b"P*M\x18\x04\0\0\0size" + zstd(JSONL.encode()),
    "xz-misnamed.jsonl.gz": lzma.compress(JSONL.encode()),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "packed.jsonl.bz2": bz2.compress(JSONL.encode()),
    "packed.csv.xz": lzma.compress(as_csv().encode()),
    "clean.csv": as_csv().encode(),
    "excel.csv": ("sep=;\n" + as_csv(";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs.csv": as_csv("\t").encode("utf-16"),
    "title.csv": ("Export of texts, 2020\n\n" + as_csv(header=("ID", " Text "))).encode(),
    "one-column.csv": as_csv(";", header=("text",)).encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_gives_the_same_documents_and_batches(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert texts_of(tmp_path / name) == TEXTS
    clean = write_jsonl(tmp_path / "reference.jsonl", ROWS)
    for streaming in (False, True):
        expected = steps(open_data(clean, streaming=streaming), [1, 2, 3])
        assert steps(open_data(tmp_path / name, streaming=streaming), [1, 2, 3]) == expected


def test_parquet_and_arrow(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    assert texts_of(tmp_path / "a.parquet") == texts_of(tmp_path / "a.arrow") == TEXTS


def test_an_array_longer_than_the_read_buffer(tmp_path):
    texts = [f"é {number} " * (number % 90 + 1) for number in range(700)] + ["long " * 40_000]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts]))
    assert texts_of(tmp_path / "a.json") == texts


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\nb\n\n \nc\n"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_text_units(tmp_path, unit, expected):
    (tmp_path / "a.txt").write_bytes("a\r\nb\r\n\r\n \r\nc\r\n".encode("utf-8-sig"))
    assert texts_of(tmp_path / "a.txt", text_unit=unit) == expected


def test_a_text_read_in_parts_is_one_document(tmp_path):
    text = "".join(f"line {number} é\n" for number in range(60_000))
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert texts_of(tmp_path / "a.txt") == [text]


def test_a_named_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nCafé €\n".encode("cp1252"))
    assert texts_of(tmp_path / "a.csv", encoding="cp1252") == ["Café €"]


def test_a_named_encoding_yields_to_a_mark_and_not_to_a_guess(tmp_path):
    (tmp_path / "marked.txt").write_bytes("Café".encode("utf-16"))
    assert texts_of(tmp_path / "marked.txt", encoding="cp1252") == ["Café"]
    (tmp_path / "bare.txt").write_bytes("一二".encode("utf-16-le"))  # begins with a zero, as big-endian does
    assert texts_of(tmp_path / "bare.txt", encoding="utf-16-le") == ["一二"]


def test_folders_and_globs(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.txt", "a.txt", "sub/c.txt", ".hidden.txt", "README.md", "picture.png"):
        (tmp_path / name).write_text(name)
    assert texts_of(tmp_path) == texts_of(tmp_path / "**/*.txt") == ["a.txt", "b.txt", "sub/c.txt"]


GOOD = b'{"text": "fine"}\n'
REFUSED = {
    "broken.jsonl": (GOOD * 2 + b'{"text": "cut\n', r"broken.jsonl, line 3: this is not JSON"),
    "broken.json": (b'[\n{"text": "a"},\n{"text" "b"}\n]', r"broken.json, line 3: this is not JSON"),
    "cut.json": (b'[{"text": "a"},\n', r"line 2: .*never closed"),
    "fields.jsonl": (b'{"body": "a", "id": 1}\n', r"line 1: .*the fields are 'body', 'id'.*data.field"),
    "later.jsonl": (GOOD + b'{"body": "a"}\n', r"line 2: there is no field 'text'; the fields are 'body'"),
    "fields.csv": (b"id;body\n1;a\n", r"the fields are 'id', 'body'"),
    "two.jsonl": (b'{"Text": "a", "TEXT": "b"}\n', r"line 1: both 'Text' and 'TEXT'"),
    "two.csv": (b"text,Text\na,b\n", r"line 1: two columns are named 'text'"),
    "type.jsonl": (GOOD + b'{"text": {"a": 1}}\n', r"line 2: 'text' is \{'a': 1\}, not text"),
    "surrogate.jsonl": (GOOD + b'{"text": "\\ud83d"}\n', r"line 2: .*surrogate"),
    "latin.txt": (b"one\ntwo\nCaf\xe9\n", r"latin.txt, line 3: byte 0xe9 is not utf-8.*data.encoding"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,c, d\n', r"comma.csv, line 4: it has 3 cells and the header 2"),
    "quote.csv": (b'id,text\n1,a\n2,"b\n3,c\n', r"quote.csv, line 3: a quote is not closed"),
    "cut.jsonl.gz": (gzip.compress(GOOD * 99)[:-12], r"Cannot read .*cut.jsonl.gz"),
    "cut.jsonl.zst": (zstd(GOOD * 99)[:-4], r"Cannot read .*ended before"),
    "garbled.jsonl.gz": (gzip.compress(GOOD)[:10] + b"\xff" * 30, r"Cannot read .*garbled.jsonl.gz"),
    "fake.parquet": (b"not parquet", r"Cannot read .*fake.parquet"),
    "book.csv": (zipped(GOOD), r"zip archive or a workbook"),
    "empty.jsonl": (b"", r"empty.jsonl is empty"),
    "blank.jsonl": (b'{"text": ""}\n', r"no token to predict \(1 example skipped: empty\)"),
    "a.docx": (b"", r"format of .*a.docx is unknown"),
    "huge.jsonl": (GOOD + b'{"text": "' + b"x" * 200_000 + b'"}\n', r"line 2: .* over the limit of 0.1 MB"),
    "huge.json": (b'[{"text": "' + b"x" * 200_000 + b'"}]', r"line 1: .* over the limit of 0.1 MB"),
    "labels.jsonl": (b'{"input_ids": [1, 2], "labels": [1]}\n', r"line 1: it has 2 input_ids and 1 labels"),
    "negative.jsonl": (b'{"input_ids": [1, -100]}\n', r"line 1: the id -100 is outside"),
    "fraction.jsonl": (b'{"input_ids": [1, 2.5]}\n', r"line 1: 'input_ids' holds 2.5"),
    "vocab.jsonl": (b'{"input_ids": [1]}\n{"input_ids": [1, 300]}\n', r"line 2: the token id 300 .* of 300"),
    "label.jsonl": (b'{"input_ids": [1, 2], "labels": [1, 999]}\n', r"line 1: the token id 999"),
    "role.jsonl": (b'{"messages": [{"role": "asistant", "content": "a"}]}\n', r"line 1: the role 'asistant'"),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_a_fault_is_named(tmp_path, name, streaming):
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        steps(open_data(tmp_path / name, vocab_size=300, max_record_mb=0.1, streaming=streaming), [1])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"data.path=.*nothing.txt matches no file"):
        open_data(tmp_path / "nothing.txt")


def test_skipped_rows_are_counted_on_every_opening(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_bytes(b"oops\n" + GOOD + b'{"text": null}\n{"text": " "}\n')
    for _ in ("cold", "warm"):
        caplog.clear()
        assert texts_of(tmp_path / "a.jsonl", skip_bad_rows=True) == ["fine"]
        assert "2 examples skipped: empty; 1 example skipped: malformed" in caplog.text
