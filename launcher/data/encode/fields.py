"""The fields of a record, checked to be text, a list or whole numbers."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from launcher.data.encode.documents import Ids, Values
from launcher.data.read.cells import parse_cell
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field

_VERDICTS = {
    **dict.fromkeys(("true", "1", "+1", "yes", "good", "correct", "desirable", "chosen", "accepted"), True),
    **dict.fromkeys(("false", "0", "-1", "no", "bad", "incorrect", "undesirable", "rejected"), False),
}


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


def is_empty(value: Any) -> bool:
    """Return True for what stands in a cell that holds nothing."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list):
        return all(item is None for item in value)
    return value is None or value == {} or (isinstance(value, float) and math.isnan(value))


def as_verdict(value: Any) -> bool | None:
    """Return whether a label marks a good answer or a bad one, or None if it says neither."""
    return _VERDICTS.get(str(value).strip().lower().removesuffix(".0"))


def as_weight(value: Any) -> int | None:
    """Return a weight of 0 or 1, however it is spelt, or None for any other value."""
    return {"0": 0, "false": 0, "1": 1, "true": 1}.get(str(value).strip().lower().removesuffix(".0"))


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
    """Return the list or object that a cell spells. Anything else stays as it is."""
    return parse_cell(value) if isinstance(value, str) else value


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


def numbers(record: Record, name: str) -> Values:
    """Return a column of objective.columns: one number, or a list of them."""
    key = find_field(record.value, name) if isinstance(record.value, dict) else None
    if key is None or is_empty(record.value[key]):
        raise BadRecord(f"it has no {name!r}, which objective.columns lists")
    value = decoded(record.value[key])
    if isinstance(value, str):  # as a CSV file spells a truth value
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        array = np.array(value, np.float32)
        if array.ndim <= 1 and np.isfinite(array).all():
            return array
    raise BadRecord(f"{name!r} is {sample(value)}, and objective.columns takes finite numbers")
