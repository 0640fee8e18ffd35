"""Records as they are read from a source, where they came from, and a limit on their nesting."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from launcher.common.errors import UsageError
from launcher.storage.remote import as_path

Kind = Literal["text", "messages", "pair", "ids", "preference", "prompt"]

MAX_DEPTH = 100


class BadRecord(ValueError):
    """Something is wrong with one record. Whoever catches it adds where that record is."""


@dataclass(frozen=True)
class RecordOrigin:
    """The file or dataset that records come from, and the offset at which reading began."""

    name: str
    unit: str = "line"
    offset: int = 0  # in bytes

    @property
    def is_table(self) -> bool:
        """Whether the records come from Arrow, which fills in a null for each key that any other has."""
        return self.unit.endswith("row")

    def at(self, number: int) -> str:
        """Describe where the record `number` is, for a message."""
        return f"{self.name}, {self.unit} {number + self.lines_before()}"

    def lines_before(self) -> int:
        """Count the lines before the offset. A stream reads a file from the middle."""
        lines = 0
        if self.offset:
            with as_path(self.name).open("rb") as file:
                while (left := self.offset - file.tell()) and (block := file.read(min(left, 1 << 20))):
                    lines += block.count(b"\n")
        return lines


@dataclass(slots=True)
class Record:
    """One line, row or text of a source, before it is tokenised."""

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
        """Like `place`, but without a line number where that would mean reading the file up to it."""
        return self.origin.name if self.origin.offset else self.place

    def refusal(self, fault: object) -> UsageError:
        return UsageError(
            f"{self.place}: {fault}. Fix it, or skip such records with data.skip_bad_rows=true."
        )


@dataclass(frozen=True)
class RecordFormat:
    """The kind of example in a source, and the fields that hold it."""

    kind: Kind
    fields: list[str]


def size_of(value: Any) -> int:
    """Return about how many characters or ids a value holds, whatever format it was read from."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(size_of, value))
    if isinstance(value, str | list):
        return len(value)
    return 1


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a column's name, so that `Input IDs`, ` input-ids` and `input_ids` are equal."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def find_field(fields: dict[str, Any], name: str) -> str | None:
    """Return the key that spells `name`, ignoring case and separators, or None."""
    if name in fields:
        return name
    matches = [key for key in fields if plain_name(key) == plain_name(name)]
    if len(matches) > 1:
        raise BadRecord(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}")
    return next(iter(matches), None)


def too_deep() -> BadRecord:
    return BadRecord(f"lists and objects nest more than {MAX_DEPTH} deep, which is the limit")


def check_depth(value: Any, text: str) -> None:
    """Raise BadRecord if `value`, which was parsed from `text`, nests too deeply to recurse on."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep()


def load_json(text: str) -> Any:
    """Parse JSON. Raises `json.JSONDecodeError` if it is invalid, and BadRecord if it nests too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    check_depth(value, text)
    return value
