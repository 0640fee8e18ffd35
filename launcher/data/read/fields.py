"""The fields of a record: detecting which hold the example, and checking the types of their values."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.data import DataConfig
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field, load_json, plain_name
from launcher.data.sequences import Ids, Values

_VERDICTS = {
    **dict.fromkeys(("true", "1", "+1", "yes", "good", "correct", "desirable", "chosen", "accepted"), True),
    **dict.fromkeys(("false", "0", "-1", "no", "bad", "incorrect", "undesirable", "rejected"), False),
}

# A role outside these is refused: were it a misspelt `assistant`, the turn would silently teach nothing.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **{"function_call": "assistant", "tool_call": "assistant"},
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_BODY_KEYS = {"content", "value", "tool_calls"}
_OPENS_MESSAGE = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value|tool_calls)["']\s*:""")
_HAS_QUESTION_OR_ANSWER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")

FOR_PAIRS = "to learn from the chosen and the rejected answer as preferences, add objective=dpo"

_USUAL_FORMATS = [
    RecordFormat("ids", ["input_ids"]),
    RecordFormat("messages", ["messages"]),
    RecordFormat("pair", ["prompt", "completion"]),
    RecordFormat("messages", ["conversations"]),
    RecordFormat("messages", ["conversation"]),
    RecordFormat("pair", ["instruction", "output"]),
    RecordFormat("pair", ["instruction", "response"]),
    RecordFormat("text", ["text"]),
]
_USUAL_ANSWERS = [
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
]
_USUAL_PROMPTS = ("prompt", "question", "instruction", "query", "input", "conversations", "messages")
CHAT_FIELDS = ("messages", "conversations")
_PROMPT_FIELDS = (*CHAT_FIELDS, "prompt", "instruction", "question", "problem", "text")


class Skip(Exception):
    """The record is well formed, but has nothing to learn from."""


def main_fields(record: Record, record_format: RecordFormat) -> list[Any]:
    """Return the values of the format's fields. Raises Skip if the last of them is empty."""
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
        raise BadRecord(f"it is {sample(value)}, not a record with the field {record_format.fields[0]!r}")
    values = []
    for name in record_format.fields:
        key = find_field(value, name)
        if key is None:
            raise BadRecord(f"there is no field {name!r}; the fields are {', '.join(map(repr, value))}")
        values.append(value[key])
    return values


def is_empty(value: Any) -> bool:
    """Return True for None, NaN, blank text, an empty dict, and a list of only nulls."""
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
    items = decoded(value)
    if not isinstance(items, list):
        raise BadRecord(f"{name!r} is {sample(value)}, not a list")
    return items


def as_object(value: Any, name: str) -> dict[str, Any]:
    fields = decoded(value)
    if not isinstance(fields, dict):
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
    """Return a short repr of a value, for a message."""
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


def parse_cell(text: str) -> Any:
    """Return the value that a cell spells in JSON or in Python, as pandas writes it, or else the text."""
    try:
        return load_json(text)
    except json.JSONDecodeError:
        pass
    if not text.lstrip().startswith(("[", "{")):
        return text
    try:
        return load_json(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def messages_or_text(value: Any) -> Any:
    """Return a list of messages if the value is one or spells one, and otherwise the value itself."""
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if "role" not in value and "from" not in value:
        return value
    parsed = parse_cell(value)
    if isinstance(parsed, str):
        is_whole = value.rstrip().endswith("]") and _OPENS_MESSAGE.match(value)
        if is_whole and _HAS_QUESTION_OR_ANSWER.search(value):
            raise BadRecord(f"{value[:40]!r}... looks like a list of messages, but is not valid JSON")
        return value
    items = parsed if isinstance(parsed, list) else [parsed]
    return items if items and all(map(_is_message, items)) else value


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not item.keys() & _BODY_KEYS:
        return False
    return str(item.get("role") or item.get("from")).lower() in ROLES


def holds_pair(names: Iterable[str]) -> bool:
    """Return True if the column names include those of a chosen and a rejected answer."""
    present = set(map(plain_name, names))
    return any(set(map(plain_name, answers)) <= present for answers in _USUAL_ANSWERS)


def prompt_fields(config: DataConfig) -> list[str]:
    """Return the names of the fields that may hold a prompt with no answer, best first."""
    usual = [name for name in _PROMPT_FIELDS if _is_free(name, config)]
    return list(dict.fromkeys(filter(None, (config.prompt_field, config.field, *usual))))


def candidate_formats(config: DataConfig) -> list[RecordFormat]:
    """Return the formats that the config allows, best first."""
    if config.field:
        return [RecordFormat("text", [config.field])]
    if config.prompt_field or config.completion_field:
        fields = [config.prompt_field or "prompt", config.completion_field or "completion"]
        return [RecordFormat("pair", fields)]
    return [one for one in _USUAL_FORMATS if all(_is_free(name, config) for name in one.fields)]


def detect_format(record: Record, config: DataConfig) -> RecordFormat:
    """Return the format of a source from its first record, or refuse it if no known fields are there."""
    if isinstance(record.value, str):
        return RecordFormat("text", [config.field or "text"])
    candidates = candidate_formats(config)
    for record_format in candidates:
        try:
            keys = [key for name in record_format.fields if (key := find_field(record.value, name))]
        except BadRecord as error:
            raise UsageError(f"{record.place}: {error}. Name one with data.field.") from None
        if len(keys) == len(record_format.fields):
            if record_format.kind != "text":
                return record_format
            return _by_value(record, keys[0], record_format)
    fix = "Name yours with data.field, or with data.prompt_field and data.completion_field"
    if holds_pair(record.value):
        fix += f"; or, {FOR_PAIRS}"
    wanted = ", or ".join(" and ".join(map(repr, record_format.fields)) for record_format in candidates)
    raise UsageError(
        f"{record.place}: there is no field {wanted}; the fields are {', '.join(map(repr, record.value))}. "
        f"{fix}."
    )


def detect_pairs(record: Record, config: DataConfig) -> RecordFormat:
    """Return the format of preference pairs, from the first record. The answers may hold their prompt."""
    fields = record.value if isinstance(record.value, dict) else {}
    present = set(map(plain_name, fields))
    usable = {name for name in present if _is_free(name, config)}
    named = {meaning: name for name, meaning in config.columns.items()}
    for chosen, rejected in _USUAL_ANSWERS:
        answers = [named.get("chosen", chosen), named.get("rejected", rejected)]
        if all(plain_name(name) in (present if name in config.columns else usable) for name in answers):
            free = usable - set(map(plain_name, answers))
            return RecordFormat("preference", [config.prompt_field or _prompt_field(fields, free), *answers])
    found = f"the fields are {', '.join(map(repr, fields))}" if fields else "this is plain text"
    raise UsageError(
        f"{record.place}: objective=dpo reads 'prompt', 'chosen' and 'rejected', and {found}. Name your "
        "columns with data.columns.NAME=chosen and data.columns.NAME=rejected, or train on these "
        "examples with objective=lm."
    )


def check_named_columns(records: Iterable[Record], config: DataConfig, source: str) -> None:
    """Refuse a name in data.columns that none of the records has, since it is probably misspelt."""
    missing = {plain_name(name): name for name in config.columns}
    for record in records if missing else ():
        if isinstance(record.value, dict):
            for name in record.value:
                missing.pop(plain_name(name), None)
        if not missing:
            return
    if missing:
        raise UsageError(
            f"data.columns names {either(map(repr, missing.values()))}, which is no column of {source}. "
            "Check the spelling. A part of data.mix or data.eval_sets can have `columns` of its own."
        )


def _is_free(name: str, config: DataConfig) -> bool:
    """Return True unless the user has given the column a meaning, or has said to ignore it."""
    taken = [*config.columns, *config.ignore_columns, config.prompt_field or ""]
    return plain_name(name) not in map(plain_name, taken)


def _by_value(record: Record, key: str, as_text: RecordFormat) -> RecordFormat:
    """Return the format of a single field, which may hold text, messages or ids."""
    try:
        value = messages_or_text(record.value[key])
    except BadRecord as fault:
        raise UsageError(f"{record.place}: {fault}. Write the lists with json.dumps.") from None
    if not isinstance(value, list) or not value or isinstance(value[0], str):
        return as_text
    return RecordFormat("messages" if isinstance(value[0], dict) else "ids", as_text.fields)


def _prompt_field(fields: dict[str, Any], free: set[str]) -> str:
    """Return the name of a pair's prompt column. A copy of the whole chosen chat does not count."""
    for name in _USUAL_PROMPTS:
        if name in free and (name not in fields or fields[name] != fields.get("chosen")):
            return name
    return "prompt"
