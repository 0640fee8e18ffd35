"""The reward functions that `objective.rewards` can name by a bare word. They have trl's signature."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?:(?<![\w)])-)?(?<![\w.])\.\d+"
)


def exact_match(
    completions: Sequence[Any], column: str = "answer", ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """Return 1 where the answer is the column's text, apart from white space around it, and otherwise 0."""

    def normal(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    return [
        None if expected is None else float(normal(_answer(completion)) == normal(expected))
        for completion, expected in zip(completions, _references(columns, column), strict=True)
    ]


def final_number(completions: Sequence[Any], column: str = "answer", **columns: Any) -> list[float | None]:
    """Return 1 where the last number in the answer equals the last number in the column, and otherwise 0."""
    rewards: list[float | None] = []
    for completion, expected in zip(completions, _references(columns, column), strict=True):
        if expected is None:
            rewards.append(None)
        elif (number := _last_number(expected)) is None:
            raise ValueError(f"the column {column!r} is {expected!r:.80}, which holds no number")
        else:
            rewards.append(float(_last_number(_answer(completion)) == number))
    return rewards


def regex(completions: Sequence[Any], pattern: str) -> list[float]:
    """Return 1 where the pattern occurs in the answer, and otherwise 0. A dot also matches a line's end."""
    return [float(bool(re.search(pattern, _answer(completion), re.DOTALL))) for completion in completions]


def length(completion_ids: Sequence[Sequence[int]], limit: int, free: int = 0) -> list[float]:
    """Return 0 up to `free` tokens, and from there a penalty that reaches -1 at `limit`, as DAPO's does."""
    if not 0 <= free < limit:
        raise ValueError(f"free={free} must be at least 0, and below limit={limit}")
    return [-min(1.0, max(0, len(ids) - free) / (limit - free)) for ids in completion_ids]


def _answer(completion: str | list[dict[str, Any]]) -> str:
    """Return a text, or the model's last turn of a conversation."""
    if isinstance(completion, str):
        return completion
    return next((turn["content"] for turn in reversed(completion) if turn["role"] == "assistant"), "")


def _references(columns: dict[str, Any], name: str) -> list[str | None]:
    """Return a column as texts, with None for an empty cell."""
    if name not in columns:
        raise ValueError(f"the data have no column {name!r}; name yours with args: {{column: NAME}}")
    texts: list[str | None] = []
    for value in columns[name]:
        if isinstance(value, dict) or (
            isinstance(value, list) and not all(isinstance(x, dict) for x in value)
        ):
            raise ValueError(
                f"the column {name!r} is {value!r:.80}, and must be a text, a number or messages"
            )
        if isinstance(value, float):  # as a table with an empty cell holds whole numbers
            value = None if value != value else format(Decimal(str(value)).normalize(), "f")
        text = _answer(value) if isinstance(value, list) else value
        texts.append(None if text is None or not str(text).strip() else str(text))
    return texts


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
