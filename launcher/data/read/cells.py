"""Telling a list of messages from text, also where a table's cell holds the list as text."""

import ast
import json
import re
from typing import Any

from launcher.data.read.nesting import load_json
from launcher.data.read.records import BadRecord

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
    """Return a list if the value is messages or text that spells them, and otherwise the value itself."""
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
