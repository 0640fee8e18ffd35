"""The reference of the keys and presets, as docs/keys.md and `--help NAME` show it.

Python drops the string under a dataclass's field, so each meaning is read from the source.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from itertools import pairwise, takewhile
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from launcher.config.hydra.sources import default_options, packaged_options
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten, is_section, schema_keys
from launcher.config.schema import Config

# What a resume does with a key of each trait. The first that a key has is shown.
ON_RESUME = {
    Trait.PHASE: "It may change in a new phase.",
    Trait.FIXED: "It may not change.",
    Trait.PER_LAUNCH: "It is not inherited.",
    Trait.CODE: "Stored code needs `run.trust_code=true`.",
}
_TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "text", NoneType: "null", dict: "mapping"}
_SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


@dataclass(frozen=True)
class Key:
    """The documentation of one key."""

    name: str  # `optim.groups[].match` for a key of a list's entries
    type: str
    default: str
    meaning: str
    on_resume: str = ""


@dataclass(frozen=True)
class Preset:
    """A packaged option of a group, such as `mesh=ddp`."""

    name: str
    is_default: bool
    comment: str  # the one that its file begins with
    settings: dict[str, str]


@dataclass(frozen=True)
class Group:
    name: str
    summary: str
    presets: list[Preset]
    keys: list[Key]


@cache
def groups() -> dict[str, Group]:
    """Return the documentation by group: the top-level keys, each section of the schema, and the recipes."""
    alone = Group("top-level", "These keys belong to no group.", [], [])
    found = [alone]
    hints = get_type_hints(Config, include_extras=True)
    for field in fields(Config):
        name, hint = field.name, hints[field.name]
        if is_section(hint):
            presets = list(_presets(name))
            chosen = next((preset for preset in presets if preset.is_default), None)
            found.append(Group(name, meanings(Config).get(name, ""), presets, [*_keys(hint, name, chosen)]))
        else:
            alone.keys.extend(_field_keys(Config, field, name, None))
    summary = "A recipe is a whole run. What the command line sets wins over it."
    found.append(Group("recipe", summary, list(_presets("recipe")), []))
    return {group.name: group for group in found}


def all_keys() -> dict[str, Key]:
    return {key.name: key for group in groups().values() for key in group.keys}


@cache
def meanings(section: type) -> dict[str, str]:
    """Return the string under each field of a dataclass that has one, as one line."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def _keys(section: type, prefix: str, preset: Preset | None) -> Iterator[Key]:
    for field in fields(section):
        yield from _field_keys(section, field, f"{prefix}.{field.name}", preset)


def _field_keys(section: type, field: Field[Any], name: str, preset: Preset | None) -> Iterator[Key]:
    """Yield the key of a field, and those of its list's entries. `preset` is the group's default one."""
    hint = get_type_hints(section, include_extras=True)[field.name]
    default = _default(field)
    if preset and preset.settings.get(name, default) != default:
        default += f" ({name.partition('.')[0]}={preset.name}: {preset.settings[name]})"
    on_resume = next((text for trait, text in ON_RESUME.items() if trait in traits(name)), "")
    yield Key(name, _type(hint), default, _meaning(section, name), on_resume)
    for entry in _sections_in(hint):
        yield from _keys(entry, f"{name}[]", None)


def _meaning(section: type, name: str) -> str:
    """Return a key's meaning. A key of a list's entries has a standard one if its group has the same key."""
    group, field = name.partition(".")[0], name.rpartition(".")[2]
    if field in meanings(section):
        return meanings(section)[field]
    if "[]" in name and f"{group}.{field}" in schema_keys():
        return f"It replaces `{group}.{field}` for this entry."
    return ""


def _default(field: Field[Any]) -> str:
    if field.default_factory is not MISSING:
        return _as_typed(field.default_factory())
    if field.default is MISSING:
        return "required"
    return _as_typed(field.default)


def _as_typed(value: object) -> str:
    """Return a value as it is typed on the command line."""
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " | ".join(map(_type, arguments))
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin is Annotated:
        return f"{_type(arguments[0])} ({', '.join(_bounds(arguments[1:]))})"
    if origin is list:
        return f"list[{_type(arguments[0])}]"
    if origin is tuple:
        return f"[{', '.join(map(_type, arguments))}]"
    if is_section(hint):
        return "mapping"
    return _TYPE_NAMES[origin or hint]


def _bounds(constraints: tuple[object, ...]) -> Iterator[str]:
    for constraint in constraints:
        for name, sign in _SIGNS.items():
            limit = getattr(constraint, name, float("inf"))
            if limit >= 10**9 and str(limit).rstrip("0") == "1":
                yield f"{sign} 1e{len(str(limit)) - 1}"
            elif limit != float("inf"):
                yield f"{sign} {limit}"


def _sections_in(hint: Any) -> Iterator[type]:
    if is_section(hint):
        yield hint
    for argument in get_args(hint):
        yield from _sections_in(argument)


def _presets(group: str) -> Iterator[Preset]:
    """Yield the packaged options of a group, the default one first."""
    default = default_options().get(group)
    for file in sorted(packaged_options(group), key=lambda file: file.stem != default):
        text = file.read_text(encoding="utf-8")
        head = list(takewhile(lambda line: line.startswith("#"), text.splitlines()))
        comment = " ".join(line.lstrip("# ") for line in head)
        settings = {}
        if group != "recipe":  # a recipe is too long to list
            prefix = f"{group}."
            settings = {key: _as_typed(value) for key, value in flatten(yaml.safe_load(text), prefix).items()}
        yield Preset(file.stem, file.stem == default, comment, settings)
