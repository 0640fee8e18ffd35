"""Refusing YAML that nests without end, or multiplies itself by aliases, interpolations or `defaults`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.common.errors import UsageError

MAX_DEPTH = 32
MAX_REPEATED = 10_000  # values that the aliases of a file, or the interpolations of a config, stand for
MAX_DEFAULTS = 500  # entries of all the `defaults` lists of a config, counted each time they are reached

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.values):\s*['\"]?)?([\w.\[\]-]+)['\"]?\s*[,}]")

Key = tuple[str, ...]


@dataclass
class _Node:
    anchor: str | None = None
    size: int = 1  # values, with aliases expanded
    depth: int = 0


def check_yaml(file: Path | str, text: str | bytes) -> None:
    """Refuse YAML that nests too deep or repeats too much by aliases. Bad syntax raises YAMLError.

    It goes by the parser's events, so that nothing is built.
    """
    opened, closed, repeated = [_Node()], dict[str | None, _Node](), 0
    for event in yaml.parse(text, yaml.SafeLoader):
        place = f"{file}, line {event.start_mark.line + 1}"  # type: ignore[union-attr]
        node = _Node(getattr(event, "anchor", None))
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(node)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = opened.pop()
            node.depth += 1
        elif isinstance(event, yaml.AliasEvent):
            if any(outer.anchor == event.anchor for outer in opened):
                raise UsageError(
                    f"{place}: *{event.anchor} is inside what it names, so it has no end. Remove it."
                )
            node = closed.get(event.anchor, node)
            repeated += node.size
        if repeated > MAX_REPEATED:
            raise UsageError(
                f"{place}: the aliases stand for more than {MAX_REPEATED:,} values, "
                "which is the limit. Use fewer."
            )
        if len(opened) - 1 + node.depth > MAX_DEPTH:
            raise UsageError(
                f"{place}: this nests more than {MAX_DEPTH} deep, which is the limit. Flatten it."
            )
        if not isinstance(event, yaml.CollectionStartEvent):
            closed[node.anchor] = node
            opened[-1].size += node.size
            opened[-1].depth = max(opened[-1].depth, node.depth)


def check_defaults(count: int) -> None:
    """Refuse a config in whose composition Hydra has reached too many entries."""
    if count > MAX_DEFAULTS:
        raise UsageError(
            f"The `defaults` lists reach more than {MAX_DEFAULTS} entries, which is the limit. "
            "Look for files that list the same file more than once."
        )


def check_interpolations(data: dict[str, Any]) -> None:
    """Refuse unresolved data whose `${key}` references form a cycle, or expand beyond the limits."""
    repeated = 0

    def visit(key: Key, value: Any, chain: tuple[Key, ...]) -> None:
        nonlocal repeated
        repeated += bool(chain)
        if repeated > MAX_REPEATED:
            raise UsageError(
                f"{'.'.join(chain[0])}: the interpolations stand for more than {MAX_REPEATED:,} values, "
                "which is the limit. Use fewer."
            )
        if key in chain:
            cycle = " -> ".join(".".join(link) for link in (*chain[chain.index(key) :], key))
            raise UsageError(f"Recursive interpolation: {cycle}. Give one of these a value of its own.")
        if max(len(key), len(chain)) > MAX_DEPTH:
            start = ".".join([*chain, key][0][:2])
            raise UsageError(f"{start} nests more than {MAX_DEPTH} deep, which is the limit. Flatten it.")
        for name, item in _children(value).items():
            visit((*key, name), item, chain)
        for target in _targets(key, value):
            visit(*_follow(data, target), (*chain, key))

    visit((), data, ())


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(name): item for name, item in value.items()}
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    return {}


def _targets(key: Key, value: Any) -> Iterator[Key]:
    if isinstance(value, str):
        for reference in _REFERENCE.findall(value):
            names = tuple(re.findall(r"[\w-]+", reference))
            dots = len(reference) - len(reference.lstrip("."))
            if dots:  # relative to the key's own section
                names = (*key[:-dots], *names)
            yield names


def _follow(data: Any, target: Key) -> tuple[Key, Any]:
    """Return the key and its value, which is None for an unknown key. OmegaConf reports those later."""
    for name in target:
        data = _children(data).get(name)
    return target, data
