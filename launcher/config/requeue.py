"""Recognising a requeued command, which resumes from the latest checkpoint whatever its `resume` says.

A launch that rewinds, branches or has resume=never records a request in starts.jsonl: where it began, and
with what settings. A scheduler repeats the same arguments, so the same request again is taken for a requeue.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.redaction import without_credentials
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.storage.files import location
from launcher.storage.rundir import RunDirectory, read_records, run_of
from launcher.storage.upgrade import RELEASED_DEFAULTS

Request = dict[str, str]

# A resume compares these by their content, and a requeued job may find their files elsewhere.
_COMPARED_BY_CONTENT = ("model.", "data.", "train.init_from", "teacher.path")


def request_of(config: Config, directory: RunDirectory) -> Request | None:
    """Return what identifies the command, or None if it resumes from the latest checkpoint in any case."""
    source = _source(config.resume, directory)
    if not source:
        return None
    return {"source": source, "settings": _digest([_settings(config), config.run.rewind]), "version": "2"}


def is_repeated(config: Config, directory: RunDirectory) -> bool:
    """Return True if this same command made the run's last rewind, branch or fresh start."""
    request, last = request_of(config, directory), _last_request(directory)
    if request is None or request["source"] != last.get("source"):
        return False
    if "version" in last:
        return request == last
    settings = _settings(config, RELEASED_DEFAULTS)
    return _digest([settings, config.run.rewind]) == last.get("settings")


def _settings(config: Config, defaults: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the settings that tell one command from another.

    Defaults are left out, so that a release with more keys recognises the request too.
    """
    values = flatten(asdict(config))
    released = {key: value for key, value in (defaults or {}).items() if values[key] is not None}
    defaults = flatten(asdict(Config())) | released
    ignored = tuple(entry.partition("=")[0] for entry in config.run.from_env)
    if not config.train.new_phase:  # which would take other data for the next phase, and not rewind
        ignored += _COMPARED_BY_CONTENT
    if config.train.length_key != "steps":  # the first launch fills it in
        ignored += ("train.steps",)
    return {
        key: value
        for key, value in values.items()
        if value != defaults.get(key) and Trait.INCIDENTAL not in traits(key) and not key.startswith(ignored)
    }


def config_source(resume: str, run_dir: str | None) -> str:
    """Return the run or checkpoint whose stored config `resume=PATH` starts from.

    A requeued command reads its own run's config if PATH is gone, or lies in another run, which may have
    changed.
    """
    directory = RunDirectory(run_dir) if run_dir else run_of(resume)
    with suppress(OSError):  # the reader of the config, or the lock, names the cause
        if _last_request(directory).get("source", "") != _source(resume, directory):
            return resume
        if not (_is_within(resume, directory) and (location(resume) / "manifest.json").exists()):
            return str(directory.path)
    return resume


def _source(resume: str, directory: RunDirectory) -> str | None:
    """Return a short identifier of where `resume` starts, or None for the run's own latest checkpoint."""
    if resume == "auto":
        return None
    if resume == "never":
        return resume
    path = location(resume)
    if path.resolve() in (directory.path.resolve(), directory.checkpoints_dir.resolve()):
        return None
    if _is_within(resume, directory):
        return path.resolve().name
    return _digest(without_credentials(str(path.absolute())))


def _is_within(resume: str, directory: RunDirectory) -> bool:
    with suppress(UsageError):
        return run_of(resume).path.resolve() == directory.path.resolve()
    return False


def _last_request(directory: RunDirectory) -> Request:
    for record in reversed(list(read_records(directory.starts_file))):
        if isinstance(record.get("request"), dict):
            return record["request"]
    return {}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
