"""From records to documents: the four kinds of row, and what is supervised in each."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.chat import Message
from launcher.data.decoding import record_limit, too_large
from launcher.data.documents import Documents
from launcher.data.records import BadRecord, Layout, Record, find_field, size_of
from launcher.data.rows import IGNORE
from launcher.data.tokenizer import Ids, Tokenizer
from launcher.errors import UsageError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class _Skip(Exception):
    """A record that is well formed but has nothing to learn from."""


@dataclass
class Tally:
    """What became of the records."""

    notes: Counter[str] = field(default_factory=Counter)
    labelled: int = 0
    top_id: int = -1
    top_place: str = ""


def take(records: Iterator[Record], size: int) -> list[Record]:
    """The next records, until they hold `size` characters."""
    batch = []
    while size > 0 and (record := next(records, None)):
        batch.append(record)
        size -= max(size_of(record.value), 16)
    return batch


class Encoder:
    def __init__(self, layout: Layout, tokenizer: Tokenizer | None, config: DataConfig, seq_len: int) -> None:
        self.layout, self._config = layout, config
        self._tokenizer: Any = tokenizer if layout.kind != "ids" else None
        self.chat = layout.kind == "messages" or (
            layout.kind == "pair" and (self._tokenizer.is_chat if config.chat == "auto" else config.chat)
        )
        self._limit = None if config.overlong == "split" else seq_len
        self.dtype = "uint16" if self._tokenizer and self._tokenizer.vocab_size <= 2**16 else "int32"

    @property
    def identity(self) -> list[Any]:
        """All that the tokens of given records depend on."""
        config, tokenizer = self._config, self._tokenizer and self._tokenizer.identity
        return [self.layout.kind, self.layout.fields, tokenizer, self.chat, config.overlong, self._limit]

    def encode(self, records: Sequence[Record], tally: Tally) -> Documents:
        kept, values = [], []
        for record in records:
            try:
                values.append(self._parse(record))
                kept.append(record)
            except _Skip as reason:
                tally.notes[f"skipped: {reason}"] += 1
            except ValueError as error:
                if not self._config.skip_bad_rows:
                    reason_ = "it has half of a Unicode pair" if isinstance(error, UnicodeError) else error
                    raise UsageError(
                        f"{record.place}: {reason_}. Mend it, or pass over such rows with data.skip_bad_rows=true."
                    ) from None
                tally.notes["skipped: malformed"] += 1

        # Texts wait until now, since a tokenizer spreads a batch of them over the cores.
        texts = [part for parts, _ in values for part in parts if isinstance(part, str)]
        encoded = iter(self._tokenizer.encode(texts) if texts else ())
        tokens, labels, starts, owners, size = [], [], [], [], 0
        for record, (parts, targets) in zip(kept, values, strict=True):
            ids, targets = self._frame(
                record, [next(encoded) if isinstance(p, str) else p for p in parts], targets
            )
            if self._limit and not (record.opens and record.closes):
                raise UsageError(
                    f"data.overlong={self._config.overlong} would lose nearly all of {record.origin.name}, "
                    "which is one document; set data.text_unit=paragraph or line."
                )
            if self._limit and len(ids) > self._limit:
                drop = self._config.overlong == "drop"
                tally.notes[f"{'skipped' if drop else 'truncated'}: longer than train.seq_len"] += 1
                if drop:
                    continue
            if record.opens:
                starts.append(size)
            tokens.append(ids[: self._limit])
            owners.append(record)
            size += len(tokens[-1])
            if targets is not None:
                labels.append(targets[: self._limit])
                tally.labelled += int(np.count_nonzero(labels[-1][1:] != IGNORE))
            else:
                tally.labelled += len(tokens[-1]) - record.opens

        documents = Documents(
            np.concatenate(tokens or [[]], dtype=self.dtype, casting="unsafe"),
            np.concatenate(labels, dtype=np.int32) if labels else None,
            np.array(starts, np.int64),
        )
        for array in (documents.tokens, documents.labels):
            if array is not None and size and array[top := array.argmax()] > tally.top_id:
                owner = owners[np.cumsum(list(map(len, tokens))).searchsorted(top, "right")]
                # Naming a line in the middle of a file means reading up to it.
                tally.top_place = owner.origin.name if owner.origin.offset else owner.place
                tally.top_id = int(array[top])
        return documents

    def _frame(self, record: Record, parts: list[Ids], labels: Ids | None) -> tuple[Ids, Ids | None]:
        """Add the special tokens around text, or around a prompt and its completion."""
        if labels is not None:
            return parts[0], labels
        bos, eos = self._tokenizer.bos_ids if record.opens else [], self._tokenizer.eos_id
        ends = record.closes and eos is not None and not (len(parts[-1]) and parts[-1][-1] == eos)
        ids = np.concatenate([bos, *parts, [eos] * ends], dtype=np.int32, casting="unsafe")
        if self.layout.kind == "text":
            return ids, None
        labels = ids.copy()
        labels[: len(bos) + len(parts[0])] = IGNORE
        return ids, labels

    def _parse(self, record: Record) -> tuple[list[Any], Ids | None]:
        """Either texts still to be tokenised and None, or one array of ids and its labels."""
        values = self._fields(record.value)
        if size_of(values) > record_limit(self._config) and not isinstance(record.value, str):
            raise too_large(record.place, self._config)
        last = values[-1]
        whole = record.opens and record.closes
        if last is None or last == [] or (isinstance(last, str) and whole and not last.strip()):
            raise _Skip("empty")
        if self.layout.kind == "ids":
            return _parse_ids(last, record.value, self.layout.fields[0])
        if self.layout.kind == "messages":
            return self._parse_chat([], _messages(last))
        if self.layout.kind == "pair" and (self.chat or isinstance(last, list)):
            prompt, completion = (
                _messages(
                    value if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]
                )
                for role, value, name in zip(("user", "assistant"), values, self.layout.fields, strict=True)
            )
            return self._parse_chat(prompt, completion)
        return list(map(_text, values, self.layout.fields)), None

    def _fields(self, value: Any) -> list[Any]:
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str) and self.layout.kind == "text":
            return [value]
        if not isinstance(value, dict):
            raise BadRecord(f"it is {_sample(value)}, not a row with the field {self.layout.fields[0]!r}")
        values = []
        for name in self.layout.fields:
            if (key := find_field(value, name)) is None:
                raise BadRecord(f"there is no field {name!r}; the fields are {', '.join(map(repr, value))}")
            values.append(value[key])
        return values

    def _parse_chat(self, context: list[Message], messages: list[Message]) -> tuple[list[Any], Ids]:
        turns = [
            turn for turn, message in enumerate(messages, len(context)) if message["role"] == "assistant"
        ]
        if not turns:
            raise _Skip("no assistant turn")
        ids, supervised = self._tokenizer.encode_chat(context + messages, turns)
        return [ids], np.where(supervised, ids, IGNORE)


def _text(value: Any, name: str) -> str:
    if type(value) is int:  # an answer such as 72
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{name!r} is {_sample(value)}, not text")
    if "\0" in value[:256] and value.count("\0") > len(value) / 8:
        raise BadRecord("it is binary data, or UTF-16 that needs data.encoding=utf-16-le")
    if not value.isascii():
        value.encode()  # JSON can spell a lone surrogate, which no tokenizer takes
    return value


def _list(value: Any, name: str) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value  # as a CSV cell holds it
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise BadRecord(f"{name!r} is {_sample(value)}, not a list")
    return items


def _messages(value: Any) -> list[Message]:
    """Messages with a role and text, also from ShareGPT's `from` and `value` or from a list of parts."""
    messages = []
    for item in _list(value, "messages"):
        # Arrow fills in None for every key that any other message has.
        message = {k.lower(): v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        role = message.pop("from", message.get("role"))
        content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
        if not isinstance(role, str) or content is None:
            raise BadRecord(f"the message {_sample(item)} needs a 'role' and a 'content'")
        if isinstance(content, list):
            content = "".join(
                _text(p.get("text", p) if isinstance(p, dict) else p, "content") for p in content
            )
        role = role.strip().lower()
        messages.append({**message, "role": _ROLES.get(role, role), "content": _text(content, "content")})
    return messages


def _parse_ids(value: Any, fields: dict[str, Any], name: str) -> tuple[list[Any], Ids]:
    def column(name: str, default: Ids) -> Ids:
        key = find_field(fields, name)
        array = default if key is None or fields[key] in (None, "") else _integers(fields[key], name)
        if len(array) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(array)} {name}")
        return array

    ids = _integers(value, name)
    labels = column("labels", ids)
    real = column("attention_mask", np.ones_like(ids)) != 0  # rows that were padded before they were saved
    ids, labels = ids[real], labels[real]
    if not len(ids):
        raise _Skip("empty")
    for array in (ids, labels[labels != IGNORE]):
        if len(outside := array[(array < 0) | (array >= 2**31)]):
            raise BadRecord(f"the id {outside[0]} is outside every vocabulary (only a label may be {IGNORE})")
    return [ids], labels


def _integers(value: Any, name: str) -> Ids:
    items = _list(value, name)
    if not set(map(type, items)) <= {int}:
        items = [int(item) if isinstance(item, float) and item.is_integer() else item for item in items]
        if wrong := [item for item in items if type(item) is not int]:
            raise BadRecord(f"{name!r} holds {_sample(wrong[0])}, not a whole number")
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise BadRecord(f"{name!r} holds an id outside every vocabulary") from None


def _sample(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def check_vocabulary(tally: Tally, vocab_size: int | None) -> None:
    if vocab_size is not None and tally.top_id >= vocab_size:
        raise UsageError(
            f"{tally.top_place}: the token id {tally.top_id} is outside the model's vocabulary of "
            f"{vocab_size}. Use the model's own tokenizer (data.tokenizer), or raise model.vocab_size."
        )


def describe(notes: Counter[str]) -> str:
    return "; ".join(f"{count:,} row{'s' * (count > 1)} {note}" for note, count in sorted(notes.items()))
