"""Readers of text, JSON and CSV.

`datasets` would read these too, but it keeps a byte-order mark, turns `NA` into None and `2020-01-01`
into a date, and cannot name the line of a fault.
"""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, groupby, islice

from launcher.data.read.decoding import Text, record_limit, too_large
from launcher.data.read.records import BadRecord, Record, candidate_formats, plain_name
from launcher.errors import UsageError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
_TO_LAST_WORD = re.compile(r".*\S(?=\s)|.*", re.DOTALL)  # or all of a text that has no end of a word
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_JSON = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string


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
                text.check_size(size := size + len(line), first)
            yield Record("".join(lines).removesuffix("\n"), text.origin, max(first, 1))


def _parts(text: Text, size: int) -> Iterator[Record]:
    """One document, in parts that end with a word, where a tokenizer would cut it too."""
    part, opens = text.read(size), text.origin.offset == 0
    while more := text.read(size):
        cut = _TO_LAST_WORD.match(part).end()  # type: ignore[union-attr]
        yield Record(part[:cut], text.origin, text.line, opens, closes=False)
        part, opens = part[cut:] + more, False
    if part:
        yield Record(part, text.origin, text.line, opens, text.ends_file)


def is_json_lines(head: str) -> bool:
    """Whether a file that begins so has a value a line, and is not an array or an indented object."""
    first, *rest = head.lstrip("\ufeff \t\r\n").split("\n", 2)
    indented = first.rstrip().endswith(("{", "[")) or (rest and rest[0].lstrip().startswith('"'))
    return not first.startswith("[") and not (first.startswith("{") and indented)


def read_json_lines(text: Text) -> Iterator[Record]:
    for number, line in text.lines():
        # Files joined with `cat` have a byte-order mark in the middle.
        if line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                value = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                value = BadRecord(f"this is not JSON ({getattr(error, 'msg', error)})")
            yield Record(value, text.origin, number)


def read_json_values(text: Text) -> Iterator[Record]:
    """The items of an array, or values one after another, of a file that need not fit in memory."""
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _JSON.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            # Only a string is longer than this, so a fault further from the end is not for want of text.
            certain = len(buffer) - error.pos > 64 and not error.msg.startswith("Unterminated")
            text.check_size(len(buffer) - at, line)
            if not certain and (more := text.read(max(len(buffer) - at, 1 << 16))):
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and not in_array:
                return
            place = text.origin.at(line + buffer.count("\n", at, error.pos))
            reason = error.msg
            if at == len(buffer):
                reason = "the array is never closed"
            raise UsageError(f"{place}: this is not JSON ({reason}). Mend the file.") from None
        text.check_size(end - at, line)
        yield Record(value, text.origin, line)
        line, at = line + buffer.count("\n", at, end), end


def read_csv(text: Text) -> Iterator[Record]:
    lines = (line for _, line in text.lines())
    head = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, head)):
        return
    skip, delimiter, header = _find_header(head, text)
    csv.field_size_limit(max(csv.field_size_limit(), record_limit(text.config)))
    padded = all(name.startswith(" ") for name in header[1:]) and len(header) > 1
    reader = csv.reader(chain(head[skip:], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
    header = [name.strip() for name in header]
    number = skip + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(_csv_fields(header, cells, delimiter), text.origin, number)
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(text.origin.at(number), text.config) from None
        raise UsageError(
            f"{text.origin.at(number)}: a quote is not closed where its cell ends ({error}). "
            "Put the whole cell in quotes, and double each quote inside it."
        ) from None


def _csv_fields(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRecord:
    if len(cells) < len(header) - header.count("") or any(map(str.strip, cells[len(header) :])):
        cure = f"a text with {delimiter!r} in it needs quotes"
        return BadRecord(f"it has {len(cells)} cells and the header {len(header)} ({cure})")
    if [cell.strip() for cell in cells] == header:
        return BadRecord("it repeats the header")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(head: list[str], text: Text) -> tuple[int, str, list[str]]:
    """The first line that names the fields we want: its number, its delimiter and its cells."""
    wanted = [set(map(plain_name, record_format.fields)) for record_format in candidate_formats(text.config)]
    splits = [
        (number, delimiter, next(csv.reader([line[:65536]], delimiter=delimiter)))
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
    ]
    for number, delimiter, cells in splits:
        names = [plain_name(cell).strip('"') for cell in cells]
        for fields in wanted:
            if fields <= set(names):
                if twice := [field for field in fields if names.count(field) > 1]:
                    raise UsageError(
                        f"{text.origin.at(number)}: two columns are named {twice[0]!r}. Rename one."
                    )
                if len(cells) == 1:
                    delimiter = "\x1f"  # a single column has no delimiter, so a comma in it is text
                return number, delimiter, [cell.replace('"', "") for cell in cells]
    # The first line stands in, so that the message about a missing field can list its cells.
    first = next(number for number, line in enumerate(head, 1) if line.strip())
    return max((split for split in splits if split[0] == first), key=lambda split: len(split[2]))
