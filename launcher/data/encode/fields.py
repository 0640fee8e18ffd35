"""The fields of a record, checked to be text, a list or whole numbers."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from launcher.data.encode.documents import Ids
from launcher.data.read.nesting import load_json
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field


class Skip(Exception):
    """A record that is well formed but has nothing to learn from."""


def main_fields(record: Record, record_format: RecordFormat) -> list[Any]:
    """The values of the format's fields. Raises Skip if the last of them is empty."""
    values = _values(record.value, record_format)
    last = values[-1]
    is_blank = isinstance(last, str) and not last.strip() and record.opens and record.closes
    if last is None or last == [] or is_blank:
        raise Skip("empty")
    return values


def _values(value: Any, record_format: RecordFormat) -> list[Any]:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str) and record_format.kind == "text":
        return [value]
    if not isinstance(value, dict):
        raise BadRecord(f"it is {sample(value)}, not a row with the field {record_format.fields[0]!r}")
    values = []
    for name in record_format.fields:
        if (key := find_field(value, name)) is None:
            raise BadRecord(f"there is no field {name!r}; the fields are {', '.join(map(repr, value))}")
        values.append(value[key])
    return values


def optional(fields: dict[str, Any], name: str) -> Any:
    key = find_field(fields, name)
    if key is None or fields[key] == "":
        return None
    return fields[key]


def as_text(value: Any, name: str) -> str:
    if type(value) is int:  # an answer such as 72
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{name!r} is {sample(value)}, not text")
    if "\0" in value[:256] and value.count("\0") > len(value) / 8:
        raise BadRecord("it is binary data, or UTF-16 that needs data.encoding=utf-16-le or utf-16-be")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # JSON can spell what no tokenizer takes
            raise BadRecord(f"{name!r} holds half of a surrogate pair") from None
    return value


def decoded(value: Any) -> Any:
    """The value of JSON text, as a CSV cell holds a list or an object. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return load_json(value)
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(items := decoded(value), list):
        raise BadRecord(f"{name!r} is {sample(value)}, not a list")
    return items


def as_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(fields := decoded(value), dict):
        raise BadRecord(f"{name!r} is {sample(value)}, not a JSON object")
    return fields


def as_integers(value: Any, name: str) -> Ids:
    items = as_list(value, name)
    if not set(map(type, items)) <= {int}:
        for item in items:
            if not (type(item) is int or (isinstance(item, float) and item.is_integer())):
                raise BadRecord(f"{name!r} holds {sample(item)}, not a whole number")
        items = list(map(int, items))
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise BadRecord(f"{name!r} holds an id outside every vocabulary") from None


def sample(value: Any) -> str:
    if value is None:
        return "null"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
