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
from launcher.common.messages import either
from launcher.config.data import DataConfig
from launcher.config.parse import expanded
from launcher.data.cache import Cache
from launcher.data.chat.messages import Conversation, read_messages
from launcher.data.read.fields import as_list, as_text, messages_or_text, sample
from launcher.data.read.formats import format_of, holds_tokens
from launcher.data.read.listing import list_files
from launcher.data.read.records import BadRecord, Record, RecordFormat, RecordOrigin, find_field, plain_name
from launcher.data.read.sources import Files, read_all
from launcher.data.tokenize.examples import ExampleReader
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.parallel.world import World
from launcher.storage import journal
from launcher.storage.files import Location, location
from launcher.tracking.ranking import spreadsheet_text

_CHATS = ("messages", "conversations")
_FIELDS = (*_CHATS, "prompt", "instruction", "question", "text")
_SNIFFED_RECORDS = 8
_ANSWER = "\0"  # a field that no file has


@dataclass(frozen=True)
class Prompt:
    fields: dict[str, Any]  # all of the record's fields
    tokens: list[int]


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
            prompts.append(_prompt(record, data, tokenizer, chat))
        except ValueError as fault:
            raise UsageError(f"{record.place}: {fault}. Mend that row, or remove it.") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompt; give --prompts a file that has at least one.")
    return prompts


def encode_messages(messages: Any, data: DataConfig, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens of a chat, up to where the next answer begins."""
    if not isinstance(messages, list | tuple):
        raise UsageError(f"A prompt is {sample(messages)}; give a text or a list of messages.")
    record = Record({"messages": list(messages)}, RecordOrigin("the chat", "message"), 0)
    try:
        if len(_unanswered(list(messages))) < len(messages):
            raise BadRecord("it ends with the assistant's turn, so there is nothing to answer")
        return _prompt(record, data, tokenizer, chat=True).tokens
    except ValueError as fault:
        raise UsageError(f"The chat cannot be used: {fault}.") from None


def _records(file: Path, data: DataConfig) -> Iterator[Record]:
    def read(name: str) -> Iterator[Record]:
        own = replace(
            data, field=name, prompt_field=None, completion_field=None, columns={}, ignore_columns=[]
        )
        return read_all(Files(str(file), [file], own, Cache(data.cache_dir)))

    names, faults = _prompt_fields(data), []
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


def _prompt_fields(data: DataConfig) -> list[str]:
    """Return the names of the fields that may hold a prompt, best first."""
    return list(dict.fromkeys(filter(None, (data.prompt_field, data.field, *_FIELDS))))


def _prompt(record: Record, data: DataConfig, tokenizer: Tokenizer, chat: bool) -> Prompt:
    fields = record.value
    if isinstance(fields, BadRecord):
        raise fields
    if isinstance(fields, str):
        fields = {"prompt": fields}
    if not isinstance(fields, dict):
        raise BadRecord(f"it is {sample(fields)}, not a text or a row of named fields")
    name = _field(fields, data, record)
    value, is_templated = messages_or_text(fields[name]), False
    if plain_name(name) in _CHATS or isinstance(value, list):
        value, chat = _unanswered(as_list(value, name)), True
    elif not as_text(value, name).strip():
        raise BadRecord(f"{name!r} is empty")
    else:
        is_templated = chat and bool(tokenizer.stop_after(as_text(value, name)))

    # With a stand-in for the answer it is a training row, whose system, history, context and tools are read.
    row = replace(record, value=fields | {name: value, _ANSWER: "answer"})
    reader = ExampleReader(row, RecordFormat("pair", [name, _ANSWER]), replace(data, field=None))
    example = reader.example(chat, is_templated)
    if isinstance(example, Conversation):
        unanswered = replace(example, messages=example.messages[:-1], turns=[])
        return Prompt(fields, tokenizer.encode_turns(unanswered))
    assert isinstance(example, list)
    return Prompt(fields, tokenizer.encode_prompt(example[0]))


def _field(fields: dict[str, Any], data: DataConfig, record: Record) -> str:
    names = _prompt_fields(data)
    found = [key for name in names if (key := find_field(fields, name))]
    if not found:
        raise UsageError(
            f"{record.place}: there is no field {either(map(repr, names))}; the fields are "
            f"{', '.join(map(repr, fields))}. Name yours with data.prompt_field."
        )
    return next((key for key in found if fields[key] is not None), found[0])  # a table fills in nulls


def _unanswered(messages: list[Any]) -> list[Any]:
    """Return the messages without the final assistant turns, so that validation examples work as prompts."""
    messages = list(messages)
    while messages and read_messages(messages[-1:])[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRecord("it has no message to answer")
    return messages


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
