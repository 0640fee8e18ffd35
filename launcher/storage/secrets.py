"""Keeping secrets out of stored configs and of printed text.

Text that came from the environment is stored as a mark, <env:NAME:FINGERPRINT>. A resume reads the variable
again only if its value has that fingerprint. So a stranger's config cannot make us send a token anywhere: its
author would have to know the token.
"""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import PurePath
from typing import Any

from launcher.common.redaction import HIDDEN, is_secret, remember, remember_secret, without_credentials

MARK = re.compile(r"<env:(?P<name>\w+):(?P<fingerprint>[0-9a-f]{16})>")


def storable(config: Any) -> dict[str, Any]:
    """Return a Config as plain data, with marks for text from the environment and without passwords."""
    data = asdict(config)
    names: dict[str, list[str]] = {}
    for entry in config.run.from_env:
        key, _, name = entry.rpartition("=")
        names.setdefault(key, []).append(name)
    for key, found in names.items():
        _mark_key(data, key, found)
    return without_passwords(data)


def storable_position(position: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return a data position without secrets in the names of its sources and its tokenizer."""

    def hide(value: Any, *keys: str) -> Any:
        entries = (entry.rpartition("=") for entry in config.run.from_env)
        names = [name for key, _, name in entries if f"{key}.".startswith(tuple(f"{k}." for k in keys))]
        return without_passwords(_marked(value, names))

    position = copy.deepcopy(position)
    for source in position.get("sources", ()):
        source["keys"] = {key: hide(v, f"data.{key}", "data.mix") for key, v in source["keys"].items()}
    tokenizer = position.get("tokenizer")
    if tokenizer:
        tokenizer["name"] = hide(tokenizer["name"], "data.tokenizer", "model.path")
    return position


def without_passwords(data: Any) -> Any:
    """Return plain data without the secrets that it holds literally, also where another key repeats one."""

    def hide(text: str) -> str:
        return without_credentials(text, unless="<env:" if "<env:" in text else "${")

    return map_texts(hide, _without_named_secrets(data))


def remember_secrets(config: Any) -> None:
    """Keep a config's secrets out of all that this process prints from now on. `config` is a Config."""
    remember([entry.rpartition("=")[2] for entry in config.run.from_env])
    _without_named_secrets(asdict(config))


def _without_named_secrets(data: Any, key: object = "") -> Any:
    if isinstance(data, dict):
        return {name: _without_named_secrets(item, name) for name, item in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_without_named_secrets(item, key) for item in data)
    if not is_secret(key, data):
        return data
    remember_secret(data)
    return HIDDEN


def restored(data: Any) -> Any:
    """Replace each mark by its variable's value, if that is unchanged."""
    return map_texts(lambda text: MARK.sub(_value_or_mark, text), data)


def is_unchanged(mark: re.Match[str]) -> bool:
    """Return True if the environment variable in an `<env:…>` mark still has the value that was stored."""
    value = os.environ.get(mark["name"])
    return value is not None and _fingerprint(mark["name"], value) == mark["fingerprint"]


def map_texts(function: Callable[[str], str], data: Any) -> Any:
    """Apply `function` to every string in nested dicts, lists and tuples."""
    if isinstance(data, dict):
        return {key: map_texts(function, item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map_texts(function, item) for item in data)
    return function(data) if isinstance(data, str) else data


def texts(data: Any) -> Iterator[str]:
    """Yield every string in nested dicts, lists and tuples."""
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list | tuple):
        for item in data:
            yield from texts(item)
    elif isinstance(data, str):
        yield data


def _value_or_mark(mark: re.Match[str]) -> str:
    return os.environ[mark["name"]] if is_unchanged(mark) else mark[0]


def _mark_key(data: dict[str, Any], key: str, names: list[str]) -> None:
    for name, value in data.items():
        if key == str(name):
            data[name] = _marked(value, names)
        elif key.startswith(f"{name}.") and isinstance(value, dict):
            _mark_key(value, key.removeprefix(f"{name}."), names)


def _marked(data: Any, names: list[str]) -> Any:
    """Replace the values of the environment variables `names` by their marks."""
    if any(name not in os.environ for name in names):  # not the environment that composed it
        return map_texts(lambda _: HIDDEN, data)
    forms = []  # a pattern, and its mark
    values = {name: os.environ[name] for name in names if os.environ[name]}
    for name, value in sorted(values.items(), key=lambda item: -len(item[1])):
        pattern = re.escape(value)
        path = str(PurePath(os.path.expanduser(value)))  # noqa: PTH111
        if len(path) > 1:
            pattern += f"|{re.escape(path)}(?=/|$)"  # as it reads in a path that was made absolute
        forms.append((f"({pattern})", f"<env:{name}:{_fingerprint(name, value)}>"))
    if not forms:
        return data
    any_form = re.compile("|".join(pattern for pattern, _ in forms))

    def mark_text(text: str) -> str:
        marked = any_form.sub(lambda found: forms[(found.lastindex or 1) - 1][1], text)
        if marked == text and text and any(text in value for value in values.values()):
            return HIDDEN  # a part of a value, as oc.decode leaves it
        return marked

    return map_texts(mark_text, data)


@cache
def _fingerprint(name: str, value: str) -> str:
    """Return a hash of a variable's value that is slow to compute, and so slow to guess from."""
    return hashlib.scrypt(os.fsencode(value), salt=name.encode(), n=2**14, r=8, p=1, dklen=8).hex()
