"""A limit on how deeply a record nests, checked before anything recurses on it."""

import json
from typing import Any

from launcher.data.read.records import BadRecord

MAX_DEPTH = 100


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
