"""The reader of CSV and TSV: finding the header, and telling a quoted cell from stray quotes."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from launcher.common.errors import UsageError
from launcher.data.read.decoding import Text, record_limit, too_large
from launcher.data.read.fields import candidate_formats, holds_pair, prompt_fields
from launcher.data.read.records import BadRecord, Record, plain_name

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # of a single column, so that a comma in it is text
_HEADER_WITHIN = 30  # lines
_NUMBER = re.compile(r"\s*[-+]?\d[\d.:/-]*\s*")  # or a date
_NO_QUOTING = "If quotes in this file are plain text, set data.quoting=false"
_QUOTING_FIX = f"{_NO_QUOTING}; if they enclose cells, set data.quoting=true."
_EVIDENCE_WITHIN = 1000  # rows

_Row = tuple[int, list[str], list[str]]  # the number of its first line, its cells, and its lines


@dataclass(frozen=True)
class _Line:
    """One of a file's first lines, split at one of the possible delimiters."""

    number: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_csv(text: Text) -> Iterator[Record]:
    lines = (line for _, line in text.lines())
    head = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, head)):
        return
    header = _find_header(head, text)
    names = [name.strip() for name in header.cells]
    rows = _rows(chain(head[header.number :], lines), header, text)
    if text.config.quoting == "auto":
        check = _check_single_column if header.delimiter == _NO_DELIMITER else _check_columns
        rows = check(rows, header, text)
    for number, cells, _ in rows:
        if any(map(str.strip, cells)):
            yield Record(_fields(names, cells, header.delimiter), text.origin, number)


def _rows(lines: Iterator[str], header: _Line, text: Text) -> Iterator[_Row]:
    spanned: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            spanned.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), record_limit(text.config)))
    reader = csv.reader(
        noted(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if text.config.quoting else csv.QUOTE_NONE,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    number = header.number + 1
    try:
        for cells in reader:
            yield number, cells, list(spanned)
            number += len(spanned)
            spanned.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(text.origin.at(number), text.config) from None
        raise UsageError(
            f"{text.origin.at(number)}: a quote is not closed where its cell ends ({error}). "
            f"{_NO_QUOTING}. Otherwise put the whole cell in quotes, and double each quote inside it."
        ) from None


def _fields(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRecord:
    if len(cells) < len(header) - header.count("") or any(map(str.strip, cells[len(header) :])):
        fix = f"a text with {delimiter!r} in it needs quotes"
        return BadRecord(f"it has {len(cells)} cells and the header {len(header)} ({fix})")
    if [cell.strip() for cell in cells] == header:
        return BadRecord("it repeats the header")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _check_columns(rows: Iterator[_Row], header: _Line, text: Text) -> Iterator[_Row]:
    """Yield the rows, and refuse one whose lines look like several rows between stray quotes."""
    for number, cells, lines in rows:
        if len(lines) > 1:
            is_row = [_could_be_row(line, cells, header) for line in lines if line.strip()]
            if is_row[0] and 2 * sum(is_row[1:]) >= len(is_row[1:]):
                raise UsageError(
                    f'{text.origin.at(number)}: a quote (") joins {len(lines)} lines into one row, though '
                    f"they look like rows of their own. {_QUOTING_FIX}"
                )
        yield number, cells, lines


def _check_single_column(rows: Iterator[_Row], header: _Line, text: Text) -> Iterator[_Row]:
    """Yield the rows, and refuse one of several lines unless the rows around it show a CSV writer's work.

    In one column any line could be a row, so the joined lines themselves show nothing.
    """
    earlier: deque[list[str]] = deque(maxlen=_EVIDENCE_WITHIN)
    for row in rows:
        number, _, lines = row
        if len(lines) > 1:
            ahead = [row, *islice(rows, _EVIDENCE_WITHIN)]
            if not _is_by_csv_writer([*earlier, *(spanned for _, _, spanned in ahead)]):
                raise UsageError(
                    f'{text.origin.at(number)}: a quote (") joins {len(lines)} lines into one row, and they '
                    f"may be rows of their own. {_QUOTING_FIX}"
                )
            yield from chain(ahead, rows)
            return
        earlier.append(lines)
        yield row


def _is_by_csv_writer(rows: list[list[str]]) -> bool:
    """Return True if the quotes in a single column look like a CSV writer's, and not like stray ones."""
    cells = ["".join(lines).removesuffix("\n") for lines in rows]
    quoted = [cell[1:-1] for cell in cells if cell.startswith('"')]
    if 1 < len(quoted) == len(cells):  # some writers quote every cell
        return True
    bare = "".join(cell for cell in cells if not cell.startswith('"'))
    if '"' not in bare and any('""' in cell for cell in quoted):
        return True
    if re.search('[,"]', bare) or any(cell and not re.search("[,\n]", cell) for cell in quoted):
        return False
    return len(quoted) >= 3 or any(cell and "\n" not in cell for cell in quoted)


def _could_be_row(line: str, joined: list[str], header: _Line) -> bool:
    """Return True if the line alone has the header's columns, with numbers where the joined row has them."""
    delimiter = re.escape(header.delimiter)
    if header.delimiter != "\t" and not header.is_padded:
        delimiter += "(?! )"  # with a space after it, it is a sentence's
    cells = re.split(delimiter, line.removesuffix("\n"))
    if not len(header.filled) <= len(cells) <= len(header.cells):
        return False
    pairs = zip(cells, joined, strict=False)
    return all(_NUMBER.fullmatch(cell) or not cell for cell, other in pairs if _NUMBER.fullmatch(other))


def _find_header(head: list[str], text: Text) -> _Line:
    """Return the first line that names the fields we look for. Only a title may stand above it."""
    lines = [
        _Line(number, delimiter, next(csv.reader([line[:65536]], delimiter=delimiter)))
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
    ]
    first = next(number for number, line in enumerate(head, 1) if line.strip())
    header = next((line for line in lines if _names_fields(line, text)), None)
    header = header or next((line for line in lines if _names_prompt(line, text)), None)
    if header is None:  # a line stands in, so that the message about a missing field can list its cells
        first = next((line.number for line in lines if _is_tabular(line)), first)
        return _widest(lines, first)
    above = _table_above(header, lines)
    if above:
        fields = ", ".join(repr(cell.strip()) for cell in _widest(lines, above.number).filled)
        raise UsageError(
            f"{text.origin.at(above.number)}: the header has none of the fields that are looked for; the "
            f"fields are {fields}. Name yours with data.field, or with data.prompt_field and "
            f"data.completion_field. If the header is line {header.number}, delete the lines above it."
        )
    cells = [cell.replace('"', "") for cell in header.cells]
    return _Line(header.number, header.delimiter if len(cells) > 1 else _NO_DELIMITER, cells)


def _widest(lines: list[_Line], number: int) -> _Line:
    return max((line for line in lines if line.number == number), key=lambda line: len(line.cells))


def _names_prompt(line: _Line, text: Text) -> bool:
    names = {plain_name(cell).strip('"') for cell in line.cells}
    return not names.isdisjoint(map(plain_name, prompt_fields(text.config)))


def _names_fields(line: _Line, text: Text) -> bool:
    names = [plain_name(cell).strip('"') for cell in line.cells]
    for record_format in candidate_formats(text.config):
        fields = set(map(plain_name, record_format.fields))
        if fields <= set(names):
            twice = [field for field in fields if names.count(field) > 1]
            if twice:
                raise UsageError(
                    f"{text.origin.at(line.number)}: two columns are named {twice[0]!r}. Rename one."
                )
            return True
    return holds_pair(names)


def _is_tabular(line: _Line) -> bool:
    return len(line.filled) > 1 and not line.is_padded


def _table_above(header: _Line, lines: list[_Line]) -> _Line | None:
    """Return the first line of a table that began above `header`, if `header` is really one of its rows."""
    above = [line for line in lines if line.number < header.number and line.filled]
    numbers = {line.number for line in above if not line.cells[0].lower().startswith(("sep=", "#"))}
    above = [line for line in above if line.number in numbers]
    if not above:
        return None
    is_set_apart = max(numbers) < header.number - 1
    for line in above:
        if _is_like_row(line, header, is_set_apart):
            return line
    is_one_word = len(above[0].cells[0].split()) == 1
    if len(header.cells) == 1 and (is_one_word or not is_set_apart):
        return above[0]
    return None


def _is_like_row(line: _Line, header: _Line, is_set_apart: bool) -> bool:
    """Return True if a line above the header looks like a row, and not like a title, sentence or label."""
    if len(line.filled) < 2:
        return False
    if len(line.cells) < len(header.filled):
        return False
    is_sentence = line.is_padded and not header.is_padded
    if is_sentence and (is_set_apart or len(line.cells[0].split()) > 1):
        return False
    is_label = line.cells[0].rstrip().endswith(":") or (is_set_apart and _NUMBER.fullmatch(line.filled[-1]))
    if is_label and not any(map(_NUMBER.fullmatch, header.cells)):
        return False
    # A table's own header lacks a name at most for the index that pandas writes.
    return len(line.filled) >= len(header.filled) - (not line.cells[0].strip())
