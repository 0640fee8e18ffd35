"""Turning plain data into a checked `Config`, and looking up the schema's dotted keys.

It goes by the dataclasses' type hints, so a new key needs nothing here.
"""

import difflib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.commands import is_task_file
from launcher.config.schema import Config
from launcher.storage.remote import is_url

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    dict: "a mapping such as {name: value}",
    list: "a list such as [a, b]",
    tuple: "a list such as [a, b]",
}
_BOUNDS = {"ge": "at least", "gt": "above", "lt": "below"}
_PATH_NAMES = {"path", "eval_path", "tokenizer", "chat_template", "init_from", "base"}
_CODE_NAMES = {"target", "callbacks", "rewards"}


def parse_config(data: Mapping[str, Any]) -> Config:
    """Return the Config for plain data. Absent keys take their defaults, and a mistake raises UsageError."""
    return parse_section(Config, data)


def parse_section(section: type[T], data: Any, prefix: str = "") -> T:
    hints = _hints(cast(type, section))
    if data is None:  # a section with nothing under it
        return section()
    if not isinstance(data, Mapping):
        name = prefix.rstrip(".")
        raise UsageError(f"{name} is a section, not a value ({data!r}); its keys are {', '.join(hints)}.")
    values = {}
    for name, value in data.items():
        if name not in hints:
            raise unknown_key(next(iter(flatten({f"{prefix}{name}": value}))))
        if is_section(hints[name]):
            values[name] = parse_section(hints[name], value, f"{prefix}{name}.")
        else:
            values[name] = _parse_value(f"{prefix}{name}", value)
    return section(**values)


@cache
def schema_keys(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """Return the type hint of every dotted key that holds a value."""
    keys = {}
    for name, hint in _hints(section).items():
        if is_section(hint):
            keys.update(schema_keys(hint, f"{prefix}{name}."))
        else:
            keys[prefix + name] = hint
    return keys


def enclosing_keys(leaves: Iterable[str]) -> set[str]:
    """Return the keys of the schema that hold these, such as `model.overrides` for one of its entries."""
    prefixes = {prefix for leaf in leaves for prefix in accumulate(leaf.split("."), "{}.{}".format)}
    return prefixes & schema_keys().keys()


@cache
def default_of(key: str) -> Any:
    """Return the default value of a dotted key, or None for a section. The caller must not change it."""
    return flatten(asdict(Config())).get(key)


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in data.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def takes_text(key: str) -> bool:
    return str in _alternatives(schema_keys().get(key))


def literal_values(key: str) -> list[str]:
    """Return the fixed choices that a key takes, as they are typed on the command line."""
    kinds = _alternatives(schema_keys().get(key))
    if bool in kinds:
        return [*_literals(kinds), "true", "false"]
    return _literals(kinds)


def unknown_key(key: str) -> UsageError:
    """Return the error for a key that the schema lacks, with a guess at what was meant."""
    keys = schema_keys()
    if key in keys:
        return UsageError(f"YAML does not split {key} at its dots; nest it, one level of indent to a dot.")
    section, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in keys if other.rpartition(".")[0] == section]
    guesses = [other for other in keys if other.endswith(f".{name}")]
    guesses = guesses or [f"{section}.{other}".lstrip(".") for other in closest(name, siblings)]
    if not guesses and section and siblings:
        return UsageError(f"{key} is not a config key; {section} has {', '.join(siblings)}.")
    guesses = guesses or closest(key, keys)
    if guesses:
        return UsageError(f"{key} is not a config key; did you mean {either(guesses)}?")
    return UsageError(f"{key} is not a config key; `--cfg job` lists them all.")


def closest(word: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.65)


def _parse_value(key: str, value: Any) -> Any:
    hint = schema_keys()[key]
    kinds = _alternatives(hint)
    if isinstance(value, str) and value.lower() in _literals(kinds):
        value = value.lower()
    elif type(value) is int and str in kinds and int not in kinds:
        value = str(value)  # YAML reads `dir: 2024` as a number
    wrong = f"{key}={value!r} is not valid; it takes {either(_describe(hint))}."
    if isinstance(value, bool) and bool not in kinds:  # pydantic would count true as 1
        raise UsageError(wrong)
    try:
        return _validator(key).validate_python(value, extra="forbid")
    except ValidationError as error:
        for fault in error.errors():
            if fault["type"] == "less_than_equal":  # only the limits of sizes are closed above
                raise UsageError(f"{key}={value} is over the limit of {int(fault['ctx']['le']):,}.") from None
        inner = max(error.errors(), key=lambda found: len(found["loc"]))
        if isinstance(value, list | dict) and inner["input"] != value:
            place = inner["loc"][-1]
            wrong = f"{key} is not valid at {place!r} ({inner['input']!r}): {inner['msg']}."
        raise UsageError(wrong) from None


@cache
def _validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(schema_keys()[key])


def _describe(hint: Any) -> Iterator[str]:
    """Yield a phrase for each kind of value that a type hint allows."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        for argument in arguments:
            yield from _describe(argument)
    elif origin is Literal:
        yield from map(str, arguments)
    elif origin is Annotated:
        bounds = [
            f"{phrase} {limit:,}"
            for bound in arguments[1:]
            for name, phrase in _BOUNDS.items()
            if (limit := getattr(bound, name, None)) not in (None, float("inf"))
        ]
        yield f"{either(_describe(arguments[0]))} ({' and '.join(bounds)})".removesuffix(" ()")
    else:
        yield _KINDS.get(origin or hint, _KINDS[dict])


def _alternatives(hint: Any) -> list[Any]:
    if get_origin(hint) in (Union, UnionType):
        return [kind for argument in get_args(hint) for kind in _alternatives(argument)]
    if get_origin(hint) is Annotated:
        return _alternatives(get_args(hint)[0])
    return [hint]


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and is_dataclass(hint)


def _literals(kinds: list[Any]) -> list[str]:
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


@cache
def _hints(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in fields(section)}


def with_absolute_paths(value: Any, name: str = "") -> Any:
    """Return plain config data with absolute paths, so that a stored config works from any folder.

    `name` is the last part of the key of `value`.
    """
    if name == "vars":
        return value
    if isinstance(value, dict):
        return {key: with_absolute_paths(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_absolute_paths(item, name) for item in value]
    if not isinstance(value, str) or value in ("", "bytes", "chatml") or is_url(value):
        return value
    if name in _CODE_NAMES and ".py:" in value:
        file, _, symbol = value.rpartition(":")
        return f"{_absolute_if_found(file)}:{symbol}"
    if name in _PATH_NAMES or (name == "tasks" and is_task_file(value)):
        return _absolute_if_found(value)
    if name == "cache_dir":
        return str(Path(expanded(value)).absolute())
    if name == "dir":
        return expanded(value)
    return value


def expanded(path: str) -> str:
    """Return the path with `~` replaced as a shell would. pathlib raises at an unknown `~name`."""
    if path.startswith("~"):
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    return path


def _absolute_if_found(value: str) -> str:
    """Return the absolute path if it exists. Anything else may be a hub name, and stays as it is."""
    path = Path(expanded(value))
    if os.path.exists(path) or any(glob.iglob(str(path), recursive=True)):  # noqa: PTH110, PTH207
        return str(path.absolute())
    return value
