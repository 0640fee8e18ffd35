"""The four kinds of row, checked and brought to three forms: texts, a conversation, or ids."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.data.encode.chat import Conversation, Message
from launcher.data.encode.documents import Ids
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field
from launcher.data.rows import IGNORE

# A role outside these is refused: were it a misspelt `assistant`, the turn would silently teach nothing.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
}


class Skip(Exception):
    """A record that is well formed but has nothing to learn from."""


@dataclass(frozen=True)
class Labelled:
    ids: Ids
    labels: Ids  # unshifted


# A text, or a prompt and its completion.
Texts = list[str]


def parse(record: Record, layout: RecordFormat, chat: bool) -> Texts | Conversation | Labelled:
    """Raises BadRecord or Skip."""
    values = _fields(record.value, layout)
    last = values[-1]
    is_blank = isinstance(last, str) and not last.strip() and record.opens and record.closes
    if last is None or last == [] or is_blank:
        raise Skip("empty")
    if layout.kind == "ids":
        return _labelled(_integers(last, layout.fields[0]), record.value)
    if layout.kind == "messages":
        return _conversation([], _messages(last), record.value)
    if layout.kind == "pair" and (chat or isinstance(last, list)):
        prompt, completion = (
            _messages(value) if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]
            for role, value, name in zip(("user", "assistant"), values, layout.fields, strict=True)
        )
        return _conversation(prompt, completion, record.value)
    return list(map(_text, values, layout.fields))


def _fields(value: Any, layout: RecordFormat) -> list[Any]:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str) and layout.kind == "text":
        return [value]
    if not isinstance(value, dict):
        raise BadRecord(f"it is {_sample(value)}, not a row with the field {layout.fields[0]!r}")
    values = []
    for name in layout.fields:
        if (key := find_field(value, name)) is None:
            raise BadRecord(f"there is no field {name!r}; the fields are {', '.join(map(repr, value))}")
        values.append(value[key])
    return values


def _optional(fields: dict[str, Any], name: str) -> Any:
    key = find_field(fields, name)
    return None if key is None or fields[key] == "" else fields[key]


def _text(value: Any, name: str) -> str:
    if type(value) is int:  # an answer such as 72
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{name!r} is {_sample(value)}, not text")
    if "\0" in value[:256] and value.count("\0") > len(value) / 8:
        raise BadRecord("it is binary data, or UTF-16 that needs data.encoding=utf-16-le or utf-16-be")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # JSON can spell what no tokenizer takes
            raise BadRecord(f"{name!r} holds half of a surrogate pair") from None
    return value


def _list(value: Any, name: str) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value  # as a CSV cell holds it
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise BadRecord(f"{name!r} is {_sample(value)}, not a list")
    return items


def _conversation(context: list[Message], messages: list[Message], fields: dict[str, Any]) -> Conversation:
    turns = [turn for turn, message in enumerate(messages, len(context)) if message["role"] == "assistant"]
    if not turns:
        raise Skip("no assistant turn")
    tools = _optional(fields, "tools")
    return Conversation(context + messages, turns, _list(tools, "tools") if tools else None)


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
        parts = content if isinstance(content, list) else [content]
        text = "".join(_text(p.get("text", p) if isinstance(p, dict) else p, "content") for p in parts)
        if (known := _ROLES.get(role.strip().lower())) is None:
            raise BadRecord(f"the role {role!r} is none of {', '.join(_ROLES)}")
        messages.append({**message, "role": known, "content": text})
    return messages


def _labelled(ids: Ids, fields: dict[str, Any]) -> Labelled:
    def column(name: str, default: Ids) -> Ids:
        array = default if (value := _optional(fields, name)) is None else _integers(value, name)
        if len(array) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(array)} {name}")
        return array

    real = column("attention_mask", np.ones_like(ids)) != 0  # rows that were padded before they were saved
    row = Labelled(ids[real], column("labels", ids)[real])
    if not len(row.ids):
        raise Skip("empty")
    for array in (row.ids, row.labels[row.labels != IGNORE]):
        if len(outside := array[(array < 0) | (array >= 2**31)]):
            raise BadRecord(f"the id {outside[0]} is outside every vocabulary (only a label may be {IGNORE})")
    return row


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
