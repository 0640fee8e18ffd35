"""Stopping a chat template that runs on without end. A template is a program, and may be a stranger's.

transformers hands a template plain data alone, so the checks are written into the template, in Jinja.
"""

import re
from functools import lru_cache
from typing import Any

from launcher.common.errors import UsageError
from launcher.data.read.records import size_of

MAX_STEPS = 100_000  # iterations of loops and calls of macros, for a short conversation
MAX_CHARACTERS = 1 << 24  # of its text or of one of its variables, for a short conversation
ADDED_LINES = 1  # before the template's first

_TOO_MANY_STEPS, _TOO_LONG = "meshlaunch: too many steps", "meshlaunch: too long"
_PROLOGUE = "{% set _usage = namespace(steps=0) %}\n"
_COUNT_STEP = (
    "{% set _usage.steps = _usage.steps + 1 %}{% if _usage.steps > _max_steps %}"
    f"{{{{ raise_exception('{_TOO_MANY_STEPS}') }}}}"
)
_CHECK_LENGTH = (
    f"{{% if NAME is sequence and NAME | length > _max_length %}}{{{{ raise_exception('{_TOO_LONG}') }}}}"
)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TAG = re.compile(
    rf"""\{{\#.*?\#\}}
    | \{{%[-+]?\s*raw\s*[-+]?%\}}.*?endraw\s*[-+]?%\}}
    | \{{\{{(?:{_STRING}|(?!\}}\}}).)*+\}}\}}
    | (?P<opening>\{{%[-+]?\s*(?P<name>\w+)(?:\s+(?P<target>[\w.]+)\s*=)?(?:{_STRING}|(?![-+]?%\}}).)*+)
      (?P<closing>[-+]?%\}})""",
    re.DOTALL | re.VERBOSE,
)


@lru_cache(maxsize=64)
def with_checks(source: str) -> str:
    """Return a template that writes the same text, and raises once it is over the limits in `limits_for`."""

    def add_check(tag: re.Match[str]) -> str:
        if tag["name"] in ("for", "macro", "call", "block"):
            check = _COUNT_STEP
        elif tag["name"] == "set" and tag["target"]:
            check = _CHECK_LENGTH.replace("NAME", tag["target"])
        else:
            return tag[0]
        # The last tag takes over the original's control of white space.
        return f"{tag['opening']} %}}{check}{{% endif {tag['closing']}"

    return _PROLOGUE + _TAG.sub(add_check, source)


def limits_for(messages: list[Any], *other_inputs: Any) -> dict[str, int]:
    """Return the arguments of a checked template. They grow with the input, whose messages it may compare."""
    size = size_of([messages, *other_inputs])
    return {
        "_max_steps": MAX_STEPS + 4 * (len(messages) ** 2 + size),
        "_max_length": MAX_CHARACTERS + 8 * size,
    }


def check_length(text: str, limits: dict[str, int]) -> None:
    if len(text) > limits["_max_length"]:
        raise ValueError(_TOO_LONG)


def refuse_if_over_limit(error: Exception) -> None:
    """Raise a UsageError if one of the checks has raised `error`."""
    excess = {
        _TOO_MANY_STEPS: f"runs more than {MAX_STEPS:,} loop iterations and macro calls",
        _TOO_LONG: f"makes a text of more than {MAX_CHARACTERS:,} characters",
    }
    if str(error) in excess:
        raise UsageError(
            f"The chat template {excess[str(error)]} for one conversation, which is the limit. "
            "Fix it, or name another with data.chat_template."
        ) from None
