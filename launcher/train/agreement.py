"""Checking, as a job starts, that its ranks were given the same work and see the same run directory."""

import hashlib
import json
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoint import fingerprints
from launcher.common.errors import UsageError
from launcher.common.progress import working
from launcher.common.redaction import redact
from launcher.config.keys import may_differ_between_nodes, without_paths
from launcher.config.parse import flatten, literal_values
from launcher.config.schema import Config
from launcher.parallel.rendezvous import some
from launcher.parallel.world import World
from launcher.storage.files import Location, location, unseen, write_atomically, writing
from launcher.storage.remote import is_url
from launcher.storage.secrets import storable
from launcher.version import __version__

# Those that decide the tokens, the model or what the ranks send each other.
_PACKAGES = ("torch", "numpy", "transformers", "tokenizers", "peft", "torchao", "jinja2", "datasets")
_VISIBILITY_SECONDS = 15.0  # for a new file to show on another node of a network file system


class _Fact(NamedTuple):
    """Something that must be equal on all ranks, as a hash."""

    digest: str
    shown: str | None = None  # its value in a message; None for a hash, and for what may be a secret


def check_agreement(config: Config, world: World, **arguments: Any) -> None:
    """Refuse the job unless every rank has rank 0's config, `arguments`, software and files. Collective."""
    if world.size == 1:
        return
    facts = _settings(config) | {f"the argument {name}": _fact(value) for name, value in arguments.items()}
    with suppress(UsageError):  # the start of the run refuses it
        facts["the mesh"] = _public(config.mesh.fit(world.size, world.per_node).record())
    _compare(facts, world, "Start the same command on every node.")
    if world.nodes > 1:
        with working():
            installed = _software() | _files(config) if world.leads_node else None
        _compare(installed, world, "Give every node the same software and the same files.")
        _check_source_visible(config, world)


def check_visible(folder: Location, world: World) -> None:
    """Refuse the job unless every node sees a file that rank 0 writes into `folder`. Collective."""
    if world.nodes == 1:
        return

    def write_probe() -> str:
        name = f".probe-{uuid.uuid4().hex}"
        with writing(folder):
            write_atomically(folder / name, "")
        return name

    probe = world.run_on_rank0(write_probe)
    try:
        _check_all_see(folder, probe, world)
    finally:
        if world.is_main:
            (folder / probe).unlink(missing_ok=True)


def _check_source_visible(config: Config, world: World) -> None:
    """Check that every node sees the run that rank 0 resumes, scores or starts from. Collective."""

    def find() -> Location | None:
        source = config.train.init_from if config.resume in ("auto", "never") else config.resume
        with suppress(OSError):  # opening the checkpoint names the cause
            if source and (location(source) / "config.yaml").exists():
                return location(source)
        return None

    if folder := world.run_on_rank0(find):
        _check_all_see(folder, "config.yaml", world)


def _check_all_see(folder: Location, name: str, world: World) -> None:
    def is_blind() -> bool:
        try:
            return world.leads_node and bool(unseen(folder, [name], _VISIBILITY_SECONDS))
        except OSError:
            return True

    blind = [
        node
        for node in world.all_gather_object(world.node if world.run_and_sync_errors(is_blind) else None)
        if node
    ]
    if blind:
        fix = "Keep the run in a folder that all nodes mount at the same path, or at a bucket's URL."
        if is_url(folder):
            fix = "Give every node the same endpoint and keys in its environment."
        raise UsageError(redact(f"The run directory {folder} cannot be seen from {some(blind)}. {fix}"))


def _compare(facts: Mapping[str, _Fact] | None, world: World, fix: str) -> None:
    """Raise on every rank if the facts of any differ from rank 0's. A rank with None takes no part."""
    first = world.run_on_rank0(lambda: facts) or {}

    def check() -> None:
        if facts is None:
            return
        differences = []
        for name in {**first, **facts}:
            mine, theirs = (side.get(name, _Fact("", "unset")) for side in (facts, first))
            if mine.digest == theirs.digest:
                continue
            if mine.shown and theirs.shown:
                differences.append(f"{name} is {mine.shown} there and {theirs.shown} on rank 0")
            elif fingerprints.MISSING in (mine.digest, theirs.digest):
                differences.append(f"{name} is missing on one of the two")
            else:
                differences.append(f"{name} differs")
        if differences:
            raise UsageError(
                f"Rank {world.rank}, on {world.node}, differs from rank 0: {some(differences, '; ')}. {fix}"
            )

    world.run_and_sync_errors(check)


def _settings(config: Config) -> dict[str, _Fact]:
    stored, facts = flatten(storable(config)), {}
    for key, value in flatten(asdict(config)).items():
        if may_differ_between_nodes(key):
            continue
        is_plain = value is None or isinstance(value, int | float) or value in literal_values(key)
        if is_plain and stored.get(key) == value:
            facts[key] = _public(value)
        else:
            facts[key] = _fact(without_paths(key, value))
    return facts


def _software() -> dict[str, _Fact]:
    versions = {"meshlaunch": __version__, "Python": "{}.{}".format(*sys.version_info)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    facts = {f"the version of {name}": _Fact(version, version) for name, version in versions.items()}
    source = fingerprints.path_fingerprint(Path(__file__).parents[1], ["**/*.py"])
    return facts | {"the source code of meshlaunch": _Fact(source)}


def _files(config: Config) -> dict[str, _Fact]:
    code = {
        f"the code of {key}": _Fact(found) for key, found in fingerprints.code_fingerprints(config).items()
    }
    models = fingerprints.model_fingerprints(config)
    return code | {f"the content of {key}": _Fact(found) for key, found in models.items()}


def _fact(value: Any) -> _Fact:
    return _Fact(hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest())


def _public(value: Any) -> _Fact:
    return _fact(value)._replace(shown=value if isinstance(value, str) else json.dumps(value))
