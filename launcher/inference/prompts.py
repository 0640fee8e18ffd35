"""The prompts of a file, read as training reads its rows, and their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.data import DataConfig
from launcher.config.paths import expanded
from launcher.data.cache import Cache
from launcher.data.chat.messages import Conversation, read_messages
from launcher.data.read.fields import as_list, as_text, messages_or_text, sample
from launcher.data.read.formats import format_of, holds_tokens
from launcher.data.read.listing import list_files
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field, plain_name
from launcher.data.read.sources import Files, read_all
from launcher.data.tokenize.examples import ExampleReader
from launcher.data.tokenize.tokenizer import Tokenizer

_CHATS = ("messages", "conversations")
_FIELDS = (*_CHATS, "prompt", "instruction", "question", "text")
_TRIAL_ROWS = 8
_ANSWER = "\0"  # a field that no file has


@dataclass(frozen=True)
class Prompt:
    fields: dict[str, Any]  # the whole row
    tokens: list[int]


def read_prompts(path: str, data: DataConfig, tokenizer: Tokenizer, *, chat: bool) -> list[Prompt]:
    """In the order of the file. With `chat`, a text is a user's turn; messages always take the template."""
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


def _records(file: Path, data: DataConfig) -> Iterator[Record]:
    def read(name: str) -> Iterator[Record]:
        own = replace(
            data, field=name, prompt_field=None, completion_field=None, columns={}, ignore_columns=[]
        )
        return read_all(Files(str(file), [file], own, Cache(data.cache_dir)))

    names, faults = _names(data), []
    if format_of(file) != "csv":
        return read(names[0])
    for name in names:  # the reader of CSV knows the header and the delimiter by the field that is wanted
        try:
            rows = [record.value for record in islice(read(name), _TRIAL_ROWS)]
        except UsageError as fault:
            faults.append(fault)
            continue
        if any(plain_name(name) in map(plain_name, row) for row in rows if isinstance(row, dict)):
            return read(name)
    if faults:
        raise faults[0]
    return read(names[0])


def _names(data: DataConfig) -> list[str]:
    """Of the fields that may hold a prompt, best first."""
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
    example = ExampleReader(row, RecordFormat("pair", [name, _ANSWER]), replace(data, field=None)).example(
        chat, is_templated
    )
    if isinstance(example, Conversation):
        return Prompt(
            fields, tokenizer.encode_turns(replace(example, messages=example.messages[:-1], turns=[]))
        )
    assert isinstance(example, list)
    return Prompt(fields, tokenizer.encode_prompt(example[0]))


def _field(fields: dict[str, Any], data: DataConfig, record: Record) -> str:
    names = _names(data)
    found = [key for name in names if (key := find_field(fields, name))]
    if not found:
        raise UsageError(
            f"{record.place}: there is no field {either(map(repr, names))}; the fields are "
            f"{', '.join(map(repr, fields))}. Name yours with data.prompt_field."
        )
    return next((key for key in found if fields[key] is not None), found[0])  # a table fills in nulls


def _unanswered(messages: list[Any]) -> list[Any]:
    """Less the answer that they end with, so that held-out rows can be asked."""
    messages = list(messages)
    while messages and read_messages(messages[-1:])[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRecord("it has no message to answer")
    return messages
