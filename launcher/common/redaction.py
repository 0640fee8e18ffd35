"""Keeping secrets out of what is printed and stored: from the environment, in URLs, or in a config."""

import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from types import TracebackType

HIDDEN = "<secret-not-stored>"

_SHORTEST = 6  # a shorter value would be found in any line
_SHORTEST_TOKEN = 10  # a shorter "token" is one of a vocabulary
_CREDENTIALS = (
    re.compile(r"(?P<before>\bhttps?://)[^/\s]+(?=@)"),  # a token may stand in for the user
    re.compile(r"(?P<before>://[^/\s:@]*:)[^/\s]+(?=@)"),
)
_URL = re.compile(r"://\S+")
_SECRET_NAME = r"(?i:sig|token|key|secret|pass|credential|auth)"
_QUERY_VALUE = re.compile(rf"(?P<before>[?&][\w.-]*{_SECRET_NAME}[\w.-]*=)[^&\s'\"]+")
_SECRET_KEY = re.compile(
    r"(?i)(^|[._-])(password|passwd|secret|credentials?|authorization|(api|access|private|secret)[_-]?key)$"
    r"|(^|\.)token$|(hf|hub|api|auth|access|bearer|session|refresh|github|gitlab|slack|bot|wandb)[_-]?token$"
)
# The forms of Hugging Face's, OpenAI's, GitHub's, Slack's and wandb's tokens, and of AWS's key ids.
_TOKEN = re.compile(
    r"\b((hf|gh[pousr])_[A-Za-z0-9]{30,}|(github_pat|wandb_v1)_\w{30,}|sk-(?=[\w-]*[A-Z])[\w-]{40,}"
    r"|xox[abp]-\d[\w-]{20,}|(AKIA|ASIA)[A-Z0-9]{16}\b)"
)
_literals: set[str] = set()  # secrets that were typed into a config
_names: dict[str, str] = {}  # the names of remembered environment variables, by their values


def remember(names: Iterable[str]) -> None:
    """Have `redact` hide the values of these environment variables from now on."""
    for name in names:
        value = os.environ.get(name, "")
        if len(value) >= _SHORTEST and not re.fullmatch(r"[\d.e+-]{,12}", value):
            _names[value] = name


def is_secret(key: object, value: object) -> bool:
    """Return True if the key's name says that its text is a secret, as `api_key` does and `eos_token` not."""
    if not (isinstance(value, str) and value and _SECRET_KEY.search(str(key))):
        return False
    if str(key).lower().endswith("token") and len(value) < _SHORTEST_TOKEN:
        return False
    return not value.startswith(("<", "${", "/"))  # a mark or a special token, a reference, or a file


def remember_secret(value: str) -> None:
    """Have `redact` and `without_credentials` hide this text from now on."""
    if len(value) >= _SHORTEST and value not in _names:
        _literals.add(value)


def redact(text: str, form: str = "${{{}}}") -> str:
    """Return the text without secrets. A variable's value becomes ${NAME}, so printed commands still work."""
    for value in sorted(_names, key=len, reverse=True):
        text = text.replace(value, form.format(_names[value]))
    return without_credentials(text)


def without_credentials(text: str, unless: str = "${") -> str:
    """Hide known secrets, and each URL's password and tokens `unless` they only refer to a variable."""

    def hide(match: re.Match[str]) -> str:
        if unless in match[0]:
            return match[0]
        return match["before"] + HIDDEN

    for secret in sorted(_literals, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = _TOKEN.sub(HIDDEN, text)
    for pattern in _CREDENTIALS:
        text = pattern.sub(hide, text)
    return _URL.sub(lambda url: _QUERY_VALUE.sub(hide, url[0]), text)


def redact_tracebacks() -> None:
    """Redact the traceback of any uncaught exception, in any thread. Only for a process that we own."""

    def show(kind: type[BaseException], error: BaseException | None, trace: TracebackType | None) -> None:
        print(redact("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)

    sys.excepthook = show
    threading.excepthook = lambda caught: show(caught.exc_type, caught.exc_value, caught.exc_traceback)
