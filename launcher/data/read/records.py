"""A limit on how deeply a record nests, checked before anything recurses on it."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from launcher.common.errors import UsageError
from launcher.storage.remote import as_path

Kind = Literal["text", "messages", "pair", "ids", "preference"]

MAX_DEPTH = 100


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


def too_deep() -> BadRecord:
    return BadRecord(f"lists and objects nest more than {MAX_DEPTH} deep, which is the limit")


def check_depth(value: Any) -> None:
    """Goes level by level, with no recursion of its own."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep()


def check_parsed(value: Any, text: str) -> None:
    """`value` was parsed from `text`. Most texts have too few brackets to need a closer look."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)


def load_json(text: str) -> Any:
    """Raises `json.JSONDecodeError` if the text is not JSON, and `BadRecord` if it nests too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    check_parsed(value, text)
    return value
