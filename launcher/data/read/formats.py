"""The file formats of records: their suffixes, and the readers of text, JSON, Parquet and Arrow.

`datasets` would read text, JSON and CSV too, but it keeps a byte-order mark, turns `NA` into None and
`2020-01-01` into a date, and cannot name the line of a fault.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from io import BufferedReader
from itertools import groupby
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.read.decoding import (
    Text,
    check_expansion,
    open_text,
    record_limit,
    too_large,
    unreadable,
)
from launcher.data.read.records import (
    BadRecord,
    Record,
    RecordOrigin,
    check_depth,
    size_of,
    too_deep,
)

# Source code is read as plain text when a glob names it. In a folder it may be a script that made the data.
_CODE = (
    *(".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cs", ".java", ".kt", ".scala", ".go", ".rs"),
    *(".js", ".jsx", ".ts", ".tsx", ".rb", ".php", ".pl", ".lua", ".jl", ".r", ".hs", ".sh", ".sql", ".tex"),
)
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}
_TOKENS = (".npy", ".bin")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

KNOWN_NAMES = (
    f"A name must end in one of {' '.join(_FORMATS)}, perhaps followed by .gz, .zst, .bz2 or .xz; "
    f"or, for token ids, in {' or '.join(_TOKENS)}."
)

_TO_LAST_WORD = re.compile(r".*\S(?=\s)|.*", re.DOTALL)  # or all of a text that has no end of a word
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_JSON = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string

_TABLE_BATCH = 64  # rows
_SMALLEST_ROW = 8  # bytes that a table's row counts for, even if it is empty


def unpacked(file: Path) -> Path:
    """Return the path without a compression's suffix, such as .gz."""
    if file.suffix.lower() in _COMPRESSED:
        return file.with_suffix("")
    return file


def format_of(file: Path) -> str | None:
    """Return the format that a file's suffix names, or None if it is not a file of records."""
    return "text" if is_code(file) else _FORMATS.get(unpacked(file).suffix.lower())


def is_code(file: Path) -> bool:
    return unpacked(file).suffix.lower() in _CODE


def holds_tokens(file: Path) -> bool:
    return unpacked(file).suffix.lower() in _TOKENS


def read_text(text: Text, part_size: int) -> Iterator[Record]:
    if text.config.text_unit == "line":
        for number, line in text.lines():
            if line.strip():
                yield Record(line.removesuffix("\n"), text.origin, number)
    elif text.config.text_unit == "paragraph":
        yield from _paragraphs(text)
    else:
        yield from _parts(text, part_size)


def _paragraphs(text: Text) -> Iterator[Record]:
    for blank, group in groupby(text.lines(), key=lambda numbered: numbered[1].isspace()):
        if not blank:
            lines, size, first = [], 0, text.line - 1
            for _, line in group:
                lines.append(line)
                size += len(line)
                text.check_size(size, first)
            yield Record("".join(lines).removesuffix("\n"), text.origin, max(first, 1))


def _parts(text: Text, size: int) -> Iterator[Record]:
    """Yield a whole file as one document, in parts that end after a word, where a tokenizer would cut too."""
    line, opens = text.line, text.origin.offset == 0
    part = text.read(size)
    while more := text.read(size):
        cut = _TO_LAST_WORD.match(part).end()  # type: ignore[union-attr]
        yield Record(part[:cut], text.origin, line, opens, closes=False)
        line += part.count("\n", 0, cut)
        part, opens = part[cut:] + more, False
    if part:
        yield Record(part, text.origin, line, opens, text.ends_file)


def is_json_lines(head: str) -> bool:
    """Return True if a file that begins with `head` is JSON lines, not an array or an indented object."""
    first, *rest = head.lstrip("\ufeff \t\r\n").split("\n", 2)
    indented = first.rstrip().endswith(("{", "[")) or (rest and rest[0].lstrip().startswith('"'))
    return not first.startswith("[") and not (first.startswith("{") and indented)


def read_json_lines(text: Text) -> Iterator[Record]:
    for number, line in text.lines():
        if _trimmed(line):
            yield Record(parse_json_line(line), text.origin, number)


def parse_json_line(line: str | bytes) -> Any:
    """Return the value on a line of JSON, or a BadRecord that says what is wrong with it."""
    try:
        line = _trimmed(line.decode() if isinstance(line, bytes) else line)
        return _within_limit(_JSON.decode(line), line)
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return BadRecord(f"this is not JSON ({getattr(error, 'msg', error)})")


def _trimmed(line: str) -> str:
    # Files joined with `cat` have a byte-order mark in the middle.
    return line.strip().lstrip("\ufeff").removesuffix(",")


def read_json_values(text: Text) -> Iterator[Record]:
    """Yield the items of a JSON array, or consecutive JSON values, without loading the whole file."""
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _JSON.raw_decode(buffer, at)
        except RecursionError:  # where it ends is unknown, so it cannot be skipped
            raise UsageError(f"{text.origin.at(line)}: {too_deep()}. Fix the file.") from None
        except json.JSONDecodeError as error:
            # Only a string is longer than this, so a fault further from the end is not for want of text.
            certain = len(buffer) - error.pos > 64 and not error.msg.startswith("Unterminated")
            text.check_size(len(buffer) - at, line)
            more = "" if certain else text.read(max(len(buffer) - at, 1 << 16))
            if more:
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and not in_array:
                return
            place = text.origin.at(line + buffer.count("\n", at, error.pos))
            reason = "the array is never closed" if at == len(buffer) else error.msg
            raise UsageError(f"{place}: this is not JSON ({reason}). Fix the file.") from None
        text.check_size(end - at, line)
        yield Record(_within_limit(value, buffer[at:end]), text.origin, line)
        line, at = line + buffer.count("\n", at, end), end


def _within_limit(value: Any, source: str) -> Any:
    """Return the value, or a BadRecord in its place if it nests too deeply."""
    try:
        check_depth(value, source)
    except BadRecord as fault:
        return fault
    return value


def read_table(file: Path, row_group: int | None, config: DataConfig) -> Iterator[Record]:
    """Yield the rows of a Parquet or Arrow file, or of one of its row groups."""
    import pyarrow

    origin = RecordOrigin(str(file), "row" if row_group is None else f"row group {row_group}, row")
    number = expanded = 0
    try:
        with file.open("rb") as handle:
            stored = file.stat().st_size
            for batch in _table_batches(file, handle, row_group, config):
                expanded += max(batch.nbytes, batch.num_rows)
                check_expansion(file, expanded, stored, config)
                suspect = batch.nbytes > record_limit(config)
                for fields in batch.to_pylist():
                    number += 1
                    if suspect and size_of(fields) > record_limit(config):
                        raise too_large(origin.at(number), config)
                    yield Record(fields, origin, number)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(file, error) from None


def open_parquet(file: Path, handle: BufferedReader, config: DataConfig) -> Any:
    """Return a ParquetFile, after checking the sizes that it states against data.max_expansion."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
    stated = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    expanded = max(stated, table.metadata.num_rows * _SMALLEST_ROW)
    check_expansion(file, expanded, file.stat().st_size, config)
    return table


def _table_batches(
    file: Path, handle: BufferedReader, row_group: int | None, config: DataConfig
) -> Iterator[Any]:
    import pyarrow

    if format_of(file) == "parquet":
        table = open_parquet(file, handle, config)
        groups = None if row_group is None else [row_group]
        return table.iter_batches(_TABLE_BATCH, groups, use_threads=False)
    if handle.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(handle)
        return map(table.get_batch, range(table.num_record_batches))
    return pyarrow.ipc.open_stream(handle)


def probe_expansion(file: Path, config: DataConfig) -> None:
    """Refuse a file that another library is about to unpack, if its sizes or its start are over the limit."""
    if format_of(file) in ("parquet", "arrow"):
        next(read_table(file, None, config), None)
    elif unpacked(file) != file:
        with open_text(file, config) as text:
            text.skip(1 << 20)
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            stated = sum(member.file_size for member in archive.infolist())
        check_expansion(file, stated, file.stat().st_size, config)
