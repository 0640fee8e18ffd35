"""Hashes of the files that a config names, and the versions of the software behind a launch.

The fingerprints depend on content and not on paths, and no user code is imported to compute them.
"""

import ast
import hashlib
import inspect
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.commands import is_task_file
from launcher.config.data import DataConfig
from launcher.config.keys import imports_code, target_of
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.config.targets import import_target
from launcher.data.cache import Cache, digest
from launcher.data.read.listing import list_files
from launcher.data.read.sources import hash_files
from launcher.storage.remote import is_url

MISSING = "missing"
_TARGET_GROUPS = ("model", "objective", "rollout", "optim")  # those with a key `target`
# Sweeps store these hashes, so another pattern here would make their finished jobs look outdated.
_TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")
_MODEL_FILES = ("*config.json", "*.safetensors", "*_model*.bin", "*.py")
_SAMPLES, _SAMPLE_SIZE = 256, 2**16  # a larger file is known by its size and that many pieces
_GIT_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")


def code_fingerprints(config: Config) -> dict[str, str]:
    """Return, by key, a hash of the code that the key names and of the user's files that it imports."""
    return {key: _code_fingerprint(target) for key, target in code_targets(config).items()}


def code_targets(config: Config) -> dict[str, str]:
    """Return the `file.py:Name`, `module.Name` or task file of each key that imports code."""
    targets = {}
    for key, value in flatten(asdict(config)).items():
        if not imports_code(key, value):
            continue
        if isinstance(value, str):
            targets[key] = value
        elif isinstance(value, list):
            for index, entry in enumerate(value):
                if imports_code(key, [entry]):
                    targets[f"{key}[{index}]"] = target_of(entry)
    return targets


def model_fingerprints(config: Config) -> dict[str, str]:
    """Return, by key, a hash of the model, the tokenizer and the chat template that are local files."""
    named = {
        "model.path": (config.model.path, (*_MODEL_FILES, *_TOKENIZER_FILES)),
        "model.base": (config.model.base, (*_MODEL_FILES, *_TOKENIZER_FILES)),
        "teacher.path": (config.teacher.path, _MODEL_FILES),
        "data.tokenizer": (config.data.tokenizer, _TOKENIZER_FILES),
        "data.chat_template": (config.data.chat_template, ()),
    }
    return {
        key: path_fingerprint(Path(name), patterns)
        for key, (name, patterns) in named.items()
        if name and Path(name).is_absolute()  # a config has made those absolute that exist
    }


def path_fingerprint(path: Path, patterns: Sequence[str] = ()) -> str:
    """Return a hash of a file, or of the files in a folder that match one of the patterns."""
    try:
        if not path.is_dir():
            return _sampled_hash(path)
        files = sorted({file for pattern in patterns for file in path.glob(pattern) if file.is_file()})
        return digest([(file.name, _sampled_hash(file)) for file in files])
    except OSError:
        return MISSING


def data_fingerprint(path: str, key: str, data: DataConfig) -> str | None:
    """Return a hash of the files that `data.path` or `data.eval_path` names, or None for data on the hub."""
    if data.source == "hub" and not (is_url(path) or Path(path).is_absolute()):
        return None
    try:
        files = list_files(path, key, data).files
        # Token files are never read in full before training, and nor is a stream.
        sampled = data.streaming or files[0].suffix in (".bin", ".npy")
        return hash_files(files, replace(data, streaming=sampled, eval_seed=None), Cache(data.cache_dir))
    except (UsageError, OSError):  # the job names the cause as it opens them
        return MISSING


def _sampled_hash(file: Path) -> str:
    size = file.stat().st_size
    content = hashlib.sha256(str(size).encode())
    with file.open("rb") as handle:
        for start in range(0, size, max(_SAMPLE_SIZE, size // _SAMPLES)):
            handle.seek(start)
            content.update(handle.read(_SAMPLE_SIZE))
    return content.hexdigest()[:16]


def _code_fingerprint(target: str) -> str:
    name = target.rpartition(":")[0] or target
    if is_task_file(target) or name.endswith(".py"):
        file = Path(target if is_task_file(target) else name).expanduser()
        first, roots = [file], [file.parent, Path.cwd()]
    else:
        first, roots = list(_module_files(name, [Path.cwd(), *map(Path, sys.path)])), [Path.cwd()]
        if first and not {"site-packages", "dist-packages"} & set(first[0].parts):
            roots.append(first[0].parents[first[0].name == "__init__.py"])
    if not first or not first[0].is_file():
        return MISSING
    files = list(first)
    for file in files:  # which grows meanwhile
        files += [found for found in dict.fromkeys(_imported_files(file, roots)) if found not in files]
    return digest(sorted(map(path_fingerprint, files)))


def _imported_files(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files under `roots` that the import statements of `file` name."""
    with suppress(OSError, SyntaxError, ValueError, IndexError):  # importing it gives the better message
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _module_files(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                folders = [file.parents[node.level - 1]] if node.level else roots
                for alias in node.names:
                    yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), folders)


def _module_files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files of a dotted name's packages and module, up to the first part that is neither."""
    if name.partition(".")[0] == "launcher":  # ours, in a checkout that is the working directory
        return
    search = list(map(str, folders))
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search)
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin)
        if spec.submodule_search_locations is None:
            return
        search = [str(Path(folder, part)) for folder in search]


def provenance(config: Config) -> dict[str, Any]:
    """Return the package versions, the working directory's git commit, and hashes of the user's code.

    What cannot be found out is None.
    """
    import torch  # a sweep imports this module, and needs no torch

    versions: dict[str, str | None] = {"meshlaunch": None, "torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        versions["meshlaunch"] = metadata.version("meshlaunch")
    code = {key: _checksum(key, target) for key, target in training_code(config).items()}
    return {"versions": versions, "git": _git(), "code": code}


def describe_drift(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a line for each fact of `provenance` that has changed. `earlier` is a record of starts.jsonl."""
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


def training_code(config: Config) -> dict[str, str]:
    """Return, by key, the user's code that takes part in training."""
    targets = {f"{group}.target": getattr(config, group).target for group in _TARGET_GROUPS}
    targets |= {
        key: target for key, target in code_targets(config).items() if key.startswith("objective.rewards")
    }
    for index, callback in enumerate(config.callbacks):
        targets[f"callbacks[{index}]"] = getattr(callback, "target", callback)
    return {key: target for key, target in targets.items() if target}


def _checksum(key: str, target: str) -> str | None:
    """Return the SHA-256 of the file that defines `target`, without the files that it imports."""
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
