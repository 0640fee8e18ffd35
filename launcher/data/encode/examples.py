"""The four kinds of row, checked and brought to three forms: texts, a conversation, or ids."""

import json
from contextlib import suppress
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


def parse(record: Record, record_format: RecordFormat, chat: bool) -> Texts | Conversation | Labelled:
    """Raises BadRecord or Skip."""
    values = _fields(record.value, record_format)
    last = values[-1]
    is_blank = isinstance(last, str) and not last.strip() and record.opens and record.closes
    if last is None or last == [] or is_blank:
        raise Skip("empty")
    if record_format.kind == "ids":
        return _labelled(_integers(last, record_format.fields[0]), record.value)
    if record_format.kind == "messages":
        return _conversation([], _messages(last), record.value)
    if record_format.kind == "pair" and (chat or isinstance(last, list)):
        prompt, completion = map(_turns, values, record_format.fields, ("user", "assistant"))
        return _conversation(prompt, completion, record.value)
    return list(map(_text, values, record_format.fields))


def _fields(value: Any, record_format: RecordFormat) -> list[Any]:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str) and record_format.kind == "text":
        return [value]
    if not isinstance(value, dict):
        raise BadRecord(f"it is {_sample(value)}, not a row with the field {record_format.fields[0]!r}")
    values = []
    for name in record_format.fields:
        if (key := find_field(value, name)) is None:
            raise BadRecord(f"there is no field {name!r}; the fields are {', '.join(map(repr, value))}")
        values.append(value[key])
    return values


def _optional(fields: dict[str, Any], name: str) -> Any:
    key = find_field(fields, name)
    if key is None or fields[key] == "":
        return None
    return fields[key]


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
    items = value
    if isinstance(value, str):  # as a CSV cell holds it
        with suppress(ValueError):
            items = json.loads(value)
    if not isinstance(items, list):
        raise BadRecord(f"{name!r} is {_sample(value)}, not a list")
    return items


def _conversation(context: list[Message], messages: list[Message], fields: dict[str, Any]) -> Conversation:
    turns = [turn for turn, message in enumerate(messages, len(context)) if message["role"] == "assistant"]
    if not turns:
        raise Skip("no assistant turn")
    tools = _optional(fields, "tools")
    return Conversation(context + messages, turns, _list(tools, "tools") if tools else None)


def _turns(value: Any, name: str, role: str) -> list[Message]:
    """A prompt or a completion, which is either messages or the text of one."""
    if isinstance(value, list):
        return _messages(value)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any) -> list[Message]:
    return list(map(_message, _list(value, "messages")))


def _message(item: Any) -> Message:
    """With a role and text, also from ShareGPT's `from` and `value`."""
    message = {}
    if isinstance(item, dict):  # Arrow fills in None for every key that any other message has
        message = {key.lower(): value for key, value in item.items() if value is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if not isinstance(role, str) or content is None:
        raise BadRecord(f"the message {_sample(item)} needs a 'role' and a 'content'")
    if not isinstance(content, list):
        content = [content]
    text = "".join(map(_text_of_part, content))
    if (known := _ROLES.get(role.strip().lower())) is None:
        raise BadRecord(f"the role {role!r} is none of {', '.join(_ROLES)}")
    return {**message, "role": known, "content": text}


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict):
        part = part.get("text", part)
    return _text(part, "content")


def _labelled(ids: Ids, fields: dict[str, Any]) -> Labelled:
    def column(name: str, default: Ids) -> Ids:
        if (value := _optional(fields, name)) is None:
            return default
        array = _integers(value, name)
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
        for item in items:
            if not (type(item) is int or (isinstance(item, float) and item.is_integer())):
                raise BadRecord(f"{name!r} holds {_sample(item)}, not a whole number")
        items = list(map(int, items))
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise BadRecord(f"{name!r} holds an id outside every vocabulary") from None


def _sample(value: Any) -> str:
    if value is None:
        return "null"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
