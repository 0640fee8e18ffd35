"""The software behind one start of a run, and how it differs from that of an earlier start."""

import hashlib
import inspect
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.config.targets import import_target

_GIT_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")


def provenance(config: Config) -> dict[str, Any]:
    """What cannot be found out is None. The user's repository is the one of the working directory."""
    versions: dict[str, str | None] = {"meshlaunch": None, "torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        versions["meshlaunch"] = metadata.version("meshlaunch")
    code = {key: _checksum(key, target) for key, target in _targets(config).items()}
    return {"versions": versions, "git": _git(), "code": code}


def describe_drift(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each fact that both starts know, and that differs. `earlier` is a row of starts.jsonl."""
    old, lines = flatten(earlier), []
    for fact, new in flatten(now).items():
        if new is None or old.get(fact) in (None, new):
            continue
        kind, _, name = fact.partition(".")
        if kind == "versions":
            lines.append(f"the version of {name}: {old[fact]} -> {new}")
        elif kind == "code":
            lines.append(f"the code in the file of {name}")
        elif name == "commit":
            lines.append(f"the git commit: {old[fact]!s:.12} -> {new:.12}")
        elif new:
            lines.append("the git tree: it has uncommitted changes now")
        else:
            lines.append("the git tree: it had uncommitted changes, and has none now")
    return lines


def _git() -> dict[str, Any] | None:
    try:
        status = subprocess.run(_GIT_STATUS, capture_output=True, check=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
    commit = status[0].removeprefix(b"# branch.oid ").decode()
    if commit == "(initial)":
        return None
    return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in status)}


def _targets(config: Config) -> dict[str, str]:
    """By key rather than by path, since a file may move."""
    targets = {f"{group}.target": getattr(config, group).target for group in ("model", "objective", "optim")}
    for index, callback in enumerate(config.callbacks):
        targets[f"callbacks[{index}]"] = getattr(callback, "target", callback)
    return {key: target for key, target in targets.items() if target}


def _checksum(key: str, target: str) -> str | None:
    """The SHA-256 of the one file, and not of those that it imports."""
    try:
        return hashlib.sha256(_source_file(key, target).read_bytes()).hexdigest()
    except (OSError, TypeError):  # a missing file is told of where it is imported; a built-in has none
        return None


def _source_file(key: str, target: str) -> Path:
    file = target.rpartition(":")[0]
    if file.endswith(".py"):
        return Path(file).expanduser()
    found = inspect.unwrap(import_target(key, target))
    if not (inspect.isclass(found) or inspect.isfunction(found)):  # an object's class may well be ours
        found = sys.modules.get(file or target.rpartition(".")[0])
    return Path(inspect.getfile(found))
