"""Finding the fields that hold a source's examples, from its first record."""

from collections.abc import Iterable
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.data import DataConfig
from launcher.data.read.cells import messages_or_text
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field, plain_name

FOR_PAIRS = "to learn from the chosen and the rejected answer as preferences, use recipe=dpo"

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


def holds_pair(names: Iterable[str]) -> bool:
    present = set(map(plain_name, names))
    return any(set(map(plain_name, answers)) <= present for answers in _USUAL_ANSWERS)


def candidate_formats(config: DataConfig) -> list[RecordFormat]:
    """Return the formats that the config allows, best first."""
    if config.field:
        return [RecordFormat("text", [config.field])]
    if config.prompt_field or config.completion_field:
        fields = [config.prompt_field or "prompt", config.completion_field or "completion"]
        return [RecordFormat("pair", fields)]
    return [one for one in _USUAL_FORMATS if all(_is_free(name, config) for name in one.fields)]


def detect_format(record: Record, config: DataConfig) -> RecordFormat:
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
    cure = "Name yours with data.field, or with data.prompt_field and data.completion_field"
    if holds_pair(record.value):
        cure += f"; or, {FOR_PAIRS}"
    wanted = ", or ".join(" and ".join(map(repr, record_format.fields)) for record_format in candidates)
    raise UsageError(
        f"{record.place}: there is no field {wanted}; the fields are {', '.join(map(repr, record.value))}. "
        f"{cure}."
    )


def detect_pairs(record: Record, config: DataConfig) -> RecordFormat:
    """Return the format of rows for objective=dpo. Answers that hold their prompt need no field for it."""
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
        "columns with data.columns.NAME=chosen and data.columns.NAME=rejected, or train on these rows with "
        "objective=lm."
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
    """Return the first usual name that the row has. A copy of the whole chosen chat is not the prompt."""
    for name in _USUAL_PROMPTS:
        if name in free and (name not in fields or fields[name] != fields.get("chosen")):
            return name
    return "prompt"
