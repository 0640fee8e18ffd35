"""The files of a run directory. No torch here: the command line and the report read them too."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher.common.errors import EXIT_FAILED, EXIT_PREEMPTED, UsageError
from launcher.common.redaction import redact
from launcher.storage import journal
from launcher.storage.files import Location, location, write_atomically
from launcher.storage.files import writing as writing
from launcher.storage.remote import RemotePath
from launcher.storage.secrets import storable
from launcher.storage.upgrade import upgrade_config

FORMAT_VERSION = 1
_CHECKPOINT_NAME = re.compile(r"step_(\d{8,})")


@dataclass(frozen=True)
class Result:
    """How a run ended: the content of result.json."""

    status: Literal["completed", "stopped", "failed"]
    step: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    mesh: dict[str, int] = field(default_factory=dict)
    reason: str | None = None  # why it stopped or failed
    preempted: bool = False  # stopped by a signal or the time limit, rather than by train.stop_at
    format_version: int = FORMAT_VERSION
    precedence: int = 0  # of the reason for a failure; see failure.py
    failed_at: float | None = None  # which also tells one start's failure from the next one's
    best_step: int | None = None  # by the held-out loss

    @property
    def was_cut_short(self) -> bool:
        """By a failure or an outage, so that its step need not have been saved."""
        return self.status == "failed" or self.failed_at is not None

    @property
    def exit_status(self) -> int:
        if self.status == "failed":
            return EXIT_FAILED
        if self.preempted:
            return EXIT_PREEMPTED
        return 0


class RunDirectory:
    def __init__(self, path: str | Location) -> None:
        self.path = location(path)
        self.config_file = self.path / "config.yaml"
        self.log_file = self.path / "train.log"
        self.metrics_file = self.path / "metrics.jsonl"
        self.starts_file = self.path / "starts.jsonl"  # a row for each start: step, time, mesh, software
        self.result_file = self.path / "result.json"
        self.tasks_file = self.path / "tasks.jsonl"
        self.checkpoints_dir = self.path / "checkpoints"
        self.inputs_dir = self.path / "saved_inputs"  # copies of the small files that a model is read with
        self.new_folders: list[Location] = []  # this one and those above it, if this command makes them

    def checkpoint(self, step: int) -> Location:
        return self.checkpoints_dir / f"step_{step:08d}"

    def checkpoints(self) -> dict[int, Location]:
        """The published checkpoints by step, oldest first, whether or not they are whole."""
        return {step: path for step, path in self.step_folders().items() if _is_published(path)}

    def newest_checkpoint(self) -> Location | None:
        return next(reversed(self.checkpoints().values()), None)

    def step_folders(self) -> dict[int, Location]:
        """At a URL these include saves that were never finished."""
        if isinstance(self.checkpoints_dir, Path) and not self.checkpoints_dir.is_dir():
            return {}
        paths = self.checkpoints_dir.iterdir()
        return dict(sorted((int(m[1]), p) for p in paths if (m := _CHECKPOINT_NAME.fullmatch(p.name))))

    def write_config(self, config: Any) -> None:
        write_atomically(self.config_file, config_to_yaml(config))

    def write_result(self, result: Result) -> None:
        if isinstance(self.path, RemotePath):
            journal.flush(self.metrics_file)
        stored = {**asdict(result), "reason": result.reason and redact(result.reason)}
        write_atomically(self.result_file, json.dumps(stored, indent=2) + "\n")

    def read_result(self) -> Result | None:
        """None while the run is going, and after it was killed."""
        try:
            stored = json.loads(self.result_file.read_bytes())
            return Result(**{f.name: stored[f.name] for f in fields(Result) if f.name in stored})
        except (OSError, ValueError, TypeError):
            return None


def _is_published(folder: Location) -> bool:
    """A disk publishes a checkpoint by renaming it. An object store cannot, so there the manifest does."""
    return isinstance(folder, Path) or (folder / "manifest.json").exists()


def run_of(path: str | Location) -> RunDirectory:
    """The run that `path` names, also by a checkpoint that it no longer has."""
    path = location(path)
    if _CHECKPOINT_NAME.fullmatch(path.name) and path.parent.name == "checkpoints":
        run = _run_around(path.resolve().parent)
        with _reading(path):
            if run.config_file.exists():
                return run
    return locate(path)[0]


def locate(path: str | Location) -> tuple[RunDirectory, Location | None]:
    """The run that `path` names, and the checkpoint too if it names one."""
    path = location(path)
    with _reading(path):
        is_folder = path.is_dir()
    if not is_folder:
        raise UsageError(f"{path} is not a folder; give a run directory or one checkpoint in it.")
    if _CHECKPOINT_NAME.fullmatch(path.resolve().name) or (path / "manifest.json").exists():
        return _run_around(path.resolve().parent), path
    run = _run_around(path)
    if not run.config_file.exists() and not run.checkpoints():
        raise UsageError(f"{path} holds no run: it has neither config.yaml nor a checkpoint.")
    return run, None


@contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Check its permissions, or the keys in the environment."
        ) from None


def _run_around(folder: Location) -> RunDirectory:
    if folder.name == "checkpoints":
        return RunDirectory(folder.resolve().parent)
    return RunDirectory(folder)


def read_stored_config(path: str | Location) -> dict[str, Any]:
    """The config of a run or of one checkpoint, as plain data: nothing in it is interpolated or imported."""
    run, checkpoint = locate(path)
    folders = [checkpoint, run.path] if checkpoint else [run.path, *reversed(run.checkpoints().values())]
    for folder in folders:
        try:
            stored = yaml.safe_load((folder / "config.yaml").read_bytes())
        except (OSError, yaml.YAMLError):
            continue
        if isinstance(stored, dict):
            return upgrade_config(stored, lambda: checkpoint or run.newest_checkpoint())
    raise UsageError(f"{folders[0] / 'config.yaml'} is missing or damaged; restore it from a copy.")


def read_rows(path: Location) -> list[dict[str, Any]]:
    """For a short file; `journal.rows` holds one row at a time."""
    return list(journal.rows(path))


def config_to_yaml(config: Any) -> str:
    """`config` is a Config."""
    return yaml.safe_dump(storable(config), sort_keys=False, allow_unicode=True)
