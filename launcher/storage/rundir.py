"""The files of a run directory. No torch here: the command line and the report read them too."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher.errors import EXIT_FAILED, EXIT_PREEMPTED, RunError, UsageError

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

    @property
    def exit_status(self) -> int:
        if self.status == "failed":
            return EXIT_FAILED
        if self.preempted:
            return EXIT_PREEMPTED
        return 0


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.log_file = self.path / "train.log"
        self.metrics_file = self.path / "metrics.jsonl"
        self.starts_file = self.path / "starts.jsonl"  # a row for each start: step, time, mesh, software
        self.result_file = self.path / "result.json"
        self.checkpoints_dir = self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints_dir / f"step_{step:08d}"

    def checkpoints(self) -> dict[int, Path]:
        """The published checkpoints by step, oldest first, whether or not they are whole."""
        if not self.checkpoints_dir.is_dir():
            return {}
        paths = self.checkpoints_dir.iterdir()
        return dict(sorted((int(m[1]), p) for p in paths if (m := _CHECKPOINT_NAME.fullmatch(p.name))))

    def write_config(self, config: Any) -> None:
        write_atomically(self.config_file, config_to_yaml(config))

    def write_result(self, result: Result) -> None:
        write_atomically(self.result_file, json.dumps(asdict(result), indent=2) + "\n")

    def read_result(self) -> Result | None:
        """None while the run is going, and after it was killed."""
        try:
            stored = json.loads(self.result_file.read_bytes())
            return Result(**{f.name: stored[f.name] for f in fields(Result) if f.name in stored})
        except (OSError, ValueError, TypeError):
            return None


def choose_directory(run_dir: str | None, resume: str) -> RunDirectory:
    """From the keys `run.dir` and `resume`. If neither names one, a new directory is made."""
    if run_dir is not None:
        return RunDirectory(run_dir)
    if resume not in ("auto", "never"):
        return locate(resume)[0]
    path = stem = Path("runs", time.strftime("%Y-%m-%d_%H-%M-%S"))
    numbers = count(2)
    while True:
        try:
            path.mkdir(parents=True)
            return RunDirectory(path)
        except FileExistsError:
            path = Path(f"{stem}_{next(numbers)}")
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Set run.dir.") from None


def locate(path: str | Path) -> tuple[RunDirectory, Path | None]:
    """The run that `path` names, and the checkpoint too if it names one."""
    path = Path(path).expanduser()
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder; give a run directory or one checkpoint in it.")
    if _CHECKPOINT_NAME.fullmatch(path.resolve().name) or (path / "manifest.json").exists():
        return _run_around(path.resolve().parent), path
    run = _run_around(path)
    if not run.config_file.exists() and not run.checkpoints():
        raise UsageError(f"{path} holds no run: it has neither config.yaml nor a checkpoint.")
    return run, None


def _run_around(folder: Path) -> RunDirectory:
    if folder.name == "checkpoints":
        return RunDirectory(folder.resolve().parent)
    return RunDirectory(folder)


def read_stored_config(path: str | Path) -> dict[str, Any]:
    """The config of a run or of one checkpoint, as plain data: nothing in it is interpolated or imported."""
    run, checkpoint = locate(path)
    folders = [checkpoint, run.path] if checkpoint else [run.path, *reversed(run.checkpoints().values())]
    for folder in folders:
        try:
            stored = yaml.safe_load((folder / "config.yaml").read_bytes())
        except (OSError, yaml.YAMLError):
            continue
        if isinstance(stored, dict):
            return stored
    raise UsageError(f"{folders[0] / 'config.yaml'} is missing or damaged; restore it from a copy.")


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON-lines file, less any that a kill cut short."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def config_to_yaml(config: Any) -> str:
    """`config` is a dataclass."""
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are whole; "
            "free some disk space or mend the disk, then resume."
        ) from error


def write_atomically(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with aside.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
