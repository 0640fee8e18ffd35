"""Reading a file of prompts, and writing the answers as JSON or as a table."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.parse import expanded
from launcher.data.cache import Cache
from launcher.data.read.fields import prompt_fields
from launcher.data.read.formats import format_of, holds_tokens
from launcher.data.read.listing import list_files
from launcher.data.read.records import Record, plain_name
from launcher.data.read.sources import Files, read_all
from launcher.data.tokenize.prompts import Prompt, read_prompt
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.parallel.world import World
from launcher.storage import journal
from launcher.storage.files import Location, location
from launcher.tracking.ranking import spreadsheet_text

_SNIFFED_RECORDS = 8


@dataclass(frozen=True)
class Answers:
    """The records of a file of prompts with their answers, which are generated during iteration."""

    columns: list[str]  # every field that any record has
    records: Iterator[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.records


Format = Callable[[Answers], Iterator[str]]  # gives the text piece by piece, as the answers come


def read_prompts(path: str, data: DataConfig, tokenizer: Tokenizer, *, chat: bool) -> list[Prompt]:
    """Read and tokenise a file's prompts, in order, the way that training reads its examples.

    With `chat`, a plain text is a user's turn. Messages always go through the chat template.
    """
    data = replace(data, text_unit="line", streaming=False)
    listing = list_files(expanded(path), "--prompts", data)
    listing.report(())
    if holds_tokens(listing.files[0]):
        raise UsageError(f"{path} holds token ids; give --prompts a file of text, JSON lines or a table.")
    prompts = []
    for record in chain.from_iterable(_records(file, data) for file in listing.files):
        try:
            prompts.append(read_prompt(record, data, tokenizer, chat))
        except ValueError as fault:
            raise UsageError(f"{record.place}: {fault}. Fix that record, or remove it.") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompt; give --prompts a file that has at least one.")
    return prompts


def _records(file: Path, data: DataConfig) -> Iterator[Record]:
    def read(name: str) -> Iterator[Record]:
        own = replace(
            data, field=name, prompt_field=None, completion_field=None, columns={}, ignore_columns=[]
        )
        return read_all(Files(str(file), [file], own, Cache(data.cache_dir)))

    names, faults = prompt_fields(data), []
    if format_of(file) != "csv":
        return read(names[0])
    for name in names:  # the reader of CSV knows the header and the delimiter by the field that is wanted
        try:
            rows = [record.value for record in islice(read(name), _SNIFFED_RECORDS)]
        except UsageError as fault:
            faults.append(fault)
            continue
        if any(plain_name(name) in map(plain_name, row) for row in rows if isinstance(row, dict)):
            return read(name)
    if faults:
        raise faults[0]
    return read(names[0])


def output_format(out: str | None) -> Format:
    """Return the function that formats answers for the suffix of `out`."""
    suffix = PurePath(out or "").suffix.lower()
    if suffix not in _FORMATS:
        raise UsageError(
            f"--out cannot write a {suffix} file; end its name in one of {' '.join(filter(None, _FORMATS))}."
        )
    return _FORMATS[suffix]


def write_answers(pieces: Iterator[str], out: str | None, world: World) -> None:
    """Write the text to `out` or stdout piece by piece, so that an interruption keeps some. Collective."""
    path = location(out) if out else None
    with ExitStack() as stack:
        file = None

        def open_file() -> None:
            nonlocal file
            if path:
                with _writing(path):
                    if any(journal.lines(path)):
                        raise UsageError(f"{path} exists; remove it, or give --out another name.")
                    file = stack.enter_context(closing(journal.open_journal(path)))

        def write(text: str) -> None:
            with _writing(path):
                if file:
                    file.write(text)
                else:  # JSON is UTF-8, whatever the locale
                    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
                    sys.stdout.buffer.flush()

        def flush() -> None:
            if path:
                with _writing(path):
                    journal.flush(path)

        world.run_on_rank0(open_file)
        for piece in pieces:
            world.run_on_rank0(partial(write, piece))
        world.run_on_rank0(flush)


def _json_lines(answers: Answers) -> Iterator[str]:
    return (f"{_as_json(record)}\n" for record in answers)


def _json_array(answers: Answers) -> Iterator[str]:
    for number, record in enumerate(answers):
        yield (",\n" if number else "[\n") + _as_json(record)
    yield "\n]\n"


def _table(answers: Answers, delimiter: str) -> Iterator[str]:
    def line(cells: list[Any]) -> str:
        text = io.StringIO()
        cells = [_as_json(cell) if isinstance(cell, list | dict) else cell for cell in cells]
        csv.writer(text, delimiter=delimiter).writerow(map(spreadsheet_text, cells))
        return text.getvalue()

    header = "\ufeff" + line(answers.columns)  # without the byte-order mark, Excel misreads UTF-8
    for record in answers:
        yield header + line([record.get(column) for column in answers.columns])
        header = ""


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("", ".jsonl", ".ndjson"), _json_lines),
    ".json": _json_array,
    ".csv": partial(_table, delimiter=","),
    ".tsv": partial(_table, delimiter="\t"),
}


@contextmanager
def _writing(path: Location | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = path or "the standard output"
        raise UsageError(
            f"Cannot write the answers to {place}: {error.strerror}. Name a file that can be made with --out."
        ) from None
