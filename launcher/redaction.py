"""Keeping values from the environment, and credentials in URLs, out of what is printed and stored."""

import os
import re
from collections.abc import Iterable

HIDDEN = "<secret-not-stored>"

_SHORTEST = 6  # a shorter value would be found in any line
_CREDENTIALS = (
    re.compile(r"(?P<before>\bhttps?://)[^/\s]+(?=@)"),  # a token may stand in for the user
    re.compile(r"(?P<before>://[^/\s:@]*:)[^/\s]+(?=@)"),
)
_URL = re.compile(r"://\S+")
_SECRET_NAME = r"(?i:sig|token|key|secret|pass|credential|auth)"
_QUERY_VALUE = re.compile(rf"(?P<before>[?&][\w.-]*{_SECRET_NAME}[\w.-]*=)[^&\s'\"]+")
_names: dict[str, str] = {}  # of the variables, by their values


def remember(names: Iterable[str]) -> None:
    """From now on `redact` knows these environment variables."""
    for name in names:
        value = os.environ.get(name, "")
        if len(value) >= _SHORTEST and not re.fullmatch(r"[\d.e+-]{,12}", value):
            _names[value] = name


def redact(text: str) -> str:
    """A variable becomes ${NAME}, so that a command which we print still works in the user's shell."""
    for value in sorted(_names, key=len, reverse=True):
        text = text.replace(value, f"${{{_names[value]}}}")
    return without_credentials(text)


def without_credentials(text: str, unless: str = "${") -> str:
    """Hide the password and the query's tokens in each URL, `unless` they only refer to a variable."""

    def hide(match: re.Match[str]) -> str:
        if unless in match[0]:
            return match[0]
        return match["before"] + HIDDEN

    for pattern in _CREDENTIALS:
        text = pattern.sub(hide, text)
    return _URL.sub(lambda url: _QUERY_VALUE.sub(hide, url[0]), text)
