"""A record as it was read, and the fields in which its document lies."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from launcher.config.data import DataConfig
from launcher.data.remote.files import as_path
from launcher.errors import UsageError

Kind = Literal["text", "messages", "pair", "ids", "preference"]

ANSWERS = ["chosen", "rejected"]
FOR_PAIRS = "to learn from 'chosen' and 'rejected' as preferences, use recipe=dpo"


class BadRecord(ValueError):
    """Says what is wrong with one record; whoever catches it knows where that record is."""


@dataclass(frozen=True)
class RecordOrigin:
    """A file or a data set, from the place where the reading began."""

    name: str
    unit: str = "line"
    offset: int = 0  # in bytes

    @property
    def is_table(self) -> bool:
        """Whether Arrow holds the rows, which gives an object a null for each key of any other."""
        return self.unit.endswith("row")

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number + self.lines_before()}"

    def lines_before(self) -> int:
        """A stream reads a file from the middle, and counts its lines from there."""
        lines = 0
        if self.offset:
            with as_path(self.name).open("rb") as file:
                while (left := self.offset - file.tell()) and (block := file.read(min(left, 1 << 20))):
                    lines += block.count(b"\n")
        return lines


@dataclass(slots=True)
class Record:
    value: Any  # a dict of fields, bare text, or a BadRecord
    origin: RecordOrigin
    number: int
    opens: bool = True  # a long text comes in parts, of which the first opens and the last closes
    closes: bool = True
    offset: int | None = None  # in bytes, from a source that can go straight there

    @property
    def place(self) -> str:
        return self.origin.at(self.number)

    @property
    def rough_place(self) -> str:
        """With no line in the middle of a file, since counting would mean reading up to it."""
        return self.origin.name if self.origin.offset else self.place

    def refusal(self, fault: object) -> UsageError:
        return UsageError(
            f"{self.place}: {fault}. Mend it, or pass over such rows with data.skip_bad_rows=true."
        )


@dataclass(frozen=True)
class RecordFormat:
    kind: Kind
    fields: list[str]


SHAREGPT = RecordFormat("messages", ["conversations"])
ALPACA = RecordFormat("pair", ["instruction", "output"])


def size_of(value: Any) -> int:
    """Roughly the characters or ids in a value, whatever format it was read from."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(size_of, value))
    if isinstance(value, str | list):
        return len(value)
    return 1


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Input IDs`, ` input-ids` and `input_ids` are one name."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def find_field(fields: dict[str, Any], name: str) -> str | None:
    if name in fields:
        return name
    matches = [key for key in fields if plain_name(key) == plain_name(name)]
    if len(matches) > 1:
        raise BadRecord(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}")
    return next(iter(matches), None)


def holds_pair(names: Iterable[str]) -> bool:
    return set(ANSWERS) <= set(map(plain_name, names))


def detect_pairs(record: Record, config: DataConfig) -> RecordFormat:
    """The format of rows for objective=dpo. Whole conversations need no field for the prompt."""
    names = list(record.value) if isinstance(record.value, dict) else []
    if not holds_pair(names):
        found = f"the fields are {', '.join(map(repr, names))}" if names else "this is plain text"
        raise UsageError(
            f"{record.place}: objective=dpo reads 'prompt', 'chosen' and 'rejected', and {found}. "
            "Name such rows in data.path, or train on these with objective=lm."
        )
    return RecordFormat("preference", [config.prompt_field or "prompt", *ANSWERS])


def candidate_formats(config: DataConfig) -> list[RecordFormat]:
    """The formats that the config allows, best first."""
    if config.field:
        return [RecordFormat("text", [config.field])]
    pair = RecordFormat("pair", [config.prompt_field or "prompt", config.completion_field or "completion"])
    if config.prompt_field or config.completion_field:
        return [pair]
    return [
        RecordFormat("ids", ["input_ids"]),
        RecordFormat("messages", ["messages"]),
        pair,
        RecordFormat("text", ["text"]),
        SHAREGPT,
        ALPACA,
    ]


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
            value = record.value[keys[0]]
            if not (config.field and isinstance(value, list) and value) or isinstance(value[0], str):
                return record_format
            if isinstance(value[0], dict):
                return RecordFormat("messages", record_format.fields)
            return RecordFormat("ids", record_format.fields)
    cure = "Name yours with data.field, or with data.prompt_field and data.completion_field"
    if holds_pair(record.value):
        cure += f"; or, {FOR_PAIRS}"
    wanted = ", or ".join(" and ".join(map(repr, record_format.fields)) for record_format in candidates)
    raise UsageError(
        f"{record.place}: there is no field {wanted}; the fields are {', '.join(map(repr, record.value))}. "
        f"{cure}."
    )
