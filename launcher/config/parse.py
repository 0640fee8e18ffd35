"""Plain data to `Config`. It goes by the dataclasses' type hints, so a new key needs nothing here."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.schema import Config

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


def parse_config(data: Mapping[str, Any]) -> Config:
    """Keys that are absent take their defaults. The first mistake is raised as a UsageError."""
    return parse_section(Config, data)


def parse_section(section: type[T], data: Any, prefix: str = "") -> T:
    hints = _hints(section)
    if data is None:  # a section with nothing under it
        return section()
    if not isinstance(data, Mapping):
        name = prefix.rstrip(".")
        raise UsageError(f"{name} is a section, not a value ({data!r}); its keys are {', '.join(hints)}.")
    values = {}
    for name, value in data.items():
        if name not in hints:
            raise unknown_key(next(iter(flatten({f"{prefix}{name}": value}))))
        if is_section(hint := hints[name]):
            values[name] = parse_section(hint, value, f"{prefix}{name}.")
        else:
            values[name] = _parse_value(f"{prefix}{name}", hint, value)
    return section(**values)


@cache
def schema_keys(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """The type of every dotted key that holds a value."""
    keys = {}
    for name, hint in _hints(section).items():
        if is_section(hint):
            keys.update(schema_keys(hint, f"{prefix}{name}."))
        else:
            keys[prefix + name] = hint
    return keys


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
    """The words among the values that a key takes."""
    kinds = _alternatives(schema_keys().get(key))
    if bool in kinds:
        return [*_literals(kinds), "true", "false"]
    return _literals(kinds)


def unknown_key(key: str) -> UsageError:
    keys = schema_keys()
    if key in keys:
        return UsageError(f"YAML does not split {key} at its dots; nest it, one level of indent to a dot.")
    section, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in keys if other.rpartition(".")[0] == section]
    guesses = [other for other in keys if other.endswith(f".{name}")]
    guesses = guesses or [f"{section}.{other}".lstrip(".") for other in closest(name, siblings)]
    if not guesses and section and siblings:
        return UsageError(f"{key} is not a config key; {section} has {', '.join(siblings)}.")
    if guesses := guesses or closest(key, keys):
        return UsageError(f"{key} is not a config key; did you mean {either(guesses)}?")
    return UsageError(f"{key} is not a config key; `--cfg job` lists them all.")


def closest(word: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.65)


def _parse_value(key: str, hint: Any, value: Any) -> Any:
    kinds = _alternatives(hint)
    if isinstance(value, str) and value.lower() in _literals(kinds):
        value = value.lower()
    elif type(value) is int and str in kinds and int not in kinds:
        value = str(value)  # YAML reads `dir: 2024` as a number
    wrong = f"{key}={value!r} is not valid; it takes {either(_describe(hint))}."
    if isinstance(value, bool) and bool not in kinds:  # pydantic would count true as 1
        raise UsageError(wrong)
    try:
        return TypeAdapter(hint).validate_python(value, extra="forbid")
    except ValidationError as error:
        for fault in error.errors():
            if fault["type"] == "less_than_equal":  # only the limits of sizes are closed above
                raise UsageError(f"{key}={value} is over the limit of {int(fault['ctx']['le']):,}.") from None
        inner = max(error.errors(), key=lambda found: len(found["loc"]))
        if isinstance(value, list | dict) and inner["input"] != value:
            place = inner["loc"][-1]
            wrong = f"{key} is not valid at {place!r} ({inner['input']!r}): {inner['msg']}."
        raise UsageError(wrong) from None


def _describe(hint: Any) -> Iterator[str]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        for argument in arguments:
            yield from _describe(argument)
    elif origin is Literal:
        yield from map(str, arguments)
    elif origin is Annotated:
        bounds = [
            f"{words} {limit:,}"
            for bound in arguments[1:]
            for name, words in _BOUNDS.items()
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


def _hints(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in fields(section)}
