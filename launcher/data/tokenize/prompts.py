"""Reading a record as a prompt, for generation and for online RL.

For RL, a prompt is stored as one document: its tokens, and then the bytes of the record's JSON, which the
rewards read. So the cache, streams, mixes and validation splits carry a record's columns like any tokens.
"""

import datetime
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.data import DataConfig
from launcher.data.chat.messages import Conversation, read_messages
from launcher.data.read.columns import Columns, is_media
from launcher.data.read.fields import (
    CHAT_FIELDS,
    Skip,
    as_list,
    as_text,
    is_empty,
    messages_or_text,
    prompt_fields,
    sample,
)
from launcher.data.read.records import BadRecord, Record, RecordFormat, RecordOrigin, find_field, plain_name
from launcher.data.read.sources import Source, first_record
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.documents import RECORD_BYTE
from launcher.data.tokenize.encoder import EncodedExample, Encoder, EncodeStats
from launcher.data.tokenize.examples import ExampleReader
from launcher.data.tokenize.tokenizer import Tokenizer

_ANSWER = "\0"  # a field that no file has
_NO_ROOM = "skipped: the prompt leaves no room for rollout.max_tokens (raise train.seq_len)"


@dataclass(frozen=True)
class Prompt:
    fields: dict[str, Any]  # all of the record's fields
    name: str  # of the one that holds the prompt
    value: str | list[Any]  # its text, or its messages without a final answer
    tokens: list[int]


def read_prompt(record: Record, data: DataConfig, tokenizer: Tokenizer, chat: bool) -> Prompt:
    """Tokenise a record's prompt the way that training reads its examples. Raises ValueError if it is bad.

    With `chat`, a plain text is a user's turn. Messages always go through the chat template.
    """
    fields = _fields_of(record)
    name = _prompt_field(fields, data, record)
    value, is_templated = messages_or_text(fields[name]), False
    if plain_name(name) in CHAT_FIELDS or isinstance(value, list):
        value, chat = _unanswered(as_list(value, name)), True
    elif not (value := as_text(value, name)).strip():
        raise BadRecord(f"{name!r} is empty")
    else:
        is_templated = chat and bool(tokenizer.stop_after(value))

    # With a stand-in for the answer it is a training row, whose system, history, context and tools are read.
    row = replace(record, value=fields | {name: value, _ANSWER: "answer"})
    reader = ExampleReader(row, RecordFormat("pair", [name, _ANSWER]), replace(data, field=None))
    example = reader.example(chat, is_templated)
    if isinstance(example, Conversation):
        unanswered = replace(example, messages=example.messages[:-1], turns=[])
        return Prompt(fields, name, value, tokenizer.encode_turns(unanswered))
    assert isinstance(example, list)
    return Prompt(fields, name, value, tokenizer.encode_prompt(example[0]))


def encode_messages(messages: Any, data: DataConfig, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens of a chat, up to where the next answer begins."""
    if not isinstance(messages, list | tuple):
        raise UsageError(f"A prompt is {sample(messages)}; give a text or a list of messages.")
    record = Record({"messages": list(messages)}, RecordOrigin("the chat", "message"), 0)
    try:
        if len(_unanswered(list(messages))) < len(messages):
            raise BadRecord("it ends with the assistant's turn, so there is nothing to answer")
        return read_prompt(record, data, tokenizer, chat=True).tokens
    except ValueError as fault:
        raise UsageError(f"The chat cannot be used: {fault}.") from None


def detect_prompts(source: Source, data: DataConfig) -> RecordFormat:
    """Return the format of a source of prompts, from its first record."""
    record = first_record(source, data)
    fields = _fields_of(record)
    try:
        name = _prompt_field(fields, data, record)
    except BadRecord as fault:
        raise UsageError(f"{record.place}: {fault}. Name one with data.prompt_field.") from None
    return RecordFormat("prompt", [name])


def _fields_of(record: Record) -> dict[str, Any]:
    fields = record.value
    if isinstance(fields, BadRecord):
        raise fields
    if isinstance(fields, str):
        return {"prompt": fields}
    if not isinstance(fields, dict):
        raise BadRecord(f"it is {sample(fields)}, not a text or a record of named fields")
    return fields


def _prompt_field(fields: dict[str, Any], data: DataConfig, record: Record) -> str:
    names = prompt_fields(data)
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


class PromptEncoder(Encoder):
    """Encodes the prompts of online RL. A prompt is never cut: one of more than `limit` tokens is skipped."""

    def __init__(
        self, record_format: RecordFormat, tokenizer: Tokenizer, config: DataConfig, limit: int
    ) -> None:
        super().__init__(record_format, tokenizer, config, limit)
        self._longest = limit

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, {"prompts": 1, "ignored": self._config.ignore_columns}]

    def _read(self, record: Record, stats: EncodeStats) -> list[Any]:
        if not (record.opens and record.closes):
            raise UsageError(
                f"{record.origin.name} is one long text; for a prompt a line, set data.text_unit=line."
            )
        fields = _fields_of(record)
        name = find_field(fields, self.format.fields[0])
        if name is None:
            raise BadRecord(f"there is no field {self.format.fields[0]!r}")
        if is_empty(fields[name]):
            raise Skip("empty")
        prompt = read_prompt(record, replace(self._config, prompt_field=name), self._tokenizer, self.chat)
        if len(prompt.tokens) > self._longest:
            stats.notes[_NO_ROOM] += 1
            return []
        stored = {"prompt": prompt.value, "columns": self._columns(record, prompt)}
        return [(prompt.tokens, json.dumps(stored, default=_as_text, sort_keys=True).encode())]

    def _columns(self, record: Record, prompt: Prompt) -> dict[str, Any]:
        """Return the fields that the rewards get. The prompt's own is among them if it has another name."""
        columns = Columns(record, self.format, self._config)
        kept = {name: value for name, value in prompt.fields.items() if not columns.ignores(name)}
        for name, value in kept.items():
            if is_media(name) and not is_empty(value):
                raise BadRecord(
                    f"the column {name!r} holds images, audio or video, which are not supported (if the "
                    f"prompt makes sense without them, add {columns.ignoring(name)})"
                )
        if plain_name(prompt.name) == "prompt":
            kept.pop(prompt.name, None)
        return kept

    def _tokenised(self, examples: Sequence[tuple[Record, Any]]) -> Iterator[EncodedExample]:
        for record, (tokens, stored) in examples:
            ids = np.concatenate([tokens, np.frombuffer(stored, np.uint8)], dtype=np.int32, casting="unsafe")
            # The prompt's tokens count as labelled, so that a validation split is sized by them.
            labels = np.concatenate([[IGNORE], tokens[1:], np.full(len(stored), RECORD_BYTE)])
            yield EncodedExample(record, ids, labels.astype(np.int32))

    def _shortened(self, encoded: Iterator[EncodedExample], stats: EncodeStats) -> Iterator[EncodedExample]:
        return encoded


def _as_text(value: Any) -> str:
    """Return the text of a table's value that JSON has no type for."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return str(value)
    raise BadRecord(
        f"it holds {sample(value)}, and rewards get only text, numbers, lists and objects (to leave its "
        "column out, name it in data.ignore_columns)"
    )
