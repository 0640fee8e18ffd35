"""saved_inputs/: a run's copies of the small files that its model is read with, in case those are deleted.

Only local files are copied, since a hub repository is pinned to a commit and can be fetched again.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher.common.errors import EXIT_FAILED, EXIT_PREEMPTED, LauncherError, UsageError
from launcher.common.redaction import redact
from launcher.storage import journal
from launcher.storage.files import Location, location, user_cache, write_atomically
from launcher.storage.files import writing as writing
from launcher.storage.remote import RemotePath
from launcher.storage.secrets import storable
from launcher.storage.upgrade import upgrade_config

FORMAT_VERSION = 1
_CHECKPOINT_NAME = re.compile(r"step_(\d{8,})")

# A model's folder that has this file has no weights. The file holds the buffers that came with them.
BUFFERS_FILE = "meshlaunch_buffers.safetensors"
TEMPLATE_FILE = "chat_template.jinja"
# The key that names each input, by the name of its copy's folder.
INPUT_KEYS = {
    "model": ("model", "path"),
    "tokenizer": ("data", "tokenizer"),
    "template": ("data", "chat_template"),
}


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


def read_records(path: Location) -> list[dict[str, Any]]:
    """For a short file; `journal.records` holds one row at a time."""
    return list(journal.records(path))


def config_to_yaml(config: Any) -> str:
    """`config` is a Config."""
    return yaml.safe_dump(storable(config), sort_keys=False, allow_unicode=True)


def choose_directory(run_dir: str | None, resume: str) -> RunDirectory:
    """Return the directory that the keys `run.dir` and `resume` name. If neither does, make a new one."""
    if run_dir is None and resume in ("auto", "never"):
        return _make_directory()
    directory = run_of(resume) if run_dir is None else RunDirectory(run_dir)
    with suppress(OSError):  # the lock names the cause
        directory.new_folders = _missing_folders(directory.path)
        if not directory.new_folders and (foreign := _foreign_files(directory)):
            raise UsageError(
                f"A run in {directory.path} would overwrite {foreign[0]}, which no run wrote. "
                "Set run.dir to a new folder."
            )
        inputs = [directory.inputs_dir, *(directory.inputs_dir / kind for kind in INPUT_KEYS)]
        refuse_links(directory.log_file, directory.metrics_file, directory.tasks_file, *inputs)
    return directory


def refuse_links(*paths: Location) -> None:
    """Refuse to append to or clear what is a link, which in someone else's run may lead anywhere."""
    for path in paths:
        if isinstance(path, Path) and path.is_symlink():
            raise UsageError(
                f"{path} is a symbolic link, through which a run does not write. Replace it by a copy, or "
                "set another run.dir."
            )


@contextmanager
def removed_if_refused(directory: RunDirectory) -> Iterator[None]:
    """Remove the folders that were made for a command, if it is refused before it has stored anything."""
    try:
        yield
    except UsageError:
        with suppress(OSError, LauncherError):
            _remove_unused(directory)
        raise


def _make_directory() -> RunDirectory:
    path = stem = Path("runs", time.strftime("%Y-%m-%d_%H-%M-%S"))
    numbers = count(2)
    while True:
        try:
            directory = RunDirectory(path)
            directory.new_folders = _missing_folders(path)
            path.mkdir(parents=True)
            return directory
        except FileExistsError:
            path = Path(f"{stem}_{next(numbers)}")
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Set run.dir.") from None


def _missing_folders(path: Location) -> list[Location]:
    """Return the folder and those above it, as far as they do not exist."""
    folders: list[Location] = [path, *path.parents] if isinstance(path, Path) else [path]
    return list(takewhile(lambda folder: not folder.exists(), folders))


def _foreign_files(directory: RunDirectory) -> list[Location]:
    """Return the files that a run would replace or remove, unless an earlier run wrote them."""
    if any("mesh" in row for row in journal.records(directory.starts_file)):
        return []
    checkpoints = directory.step_folders().values()
    if any((folder / "manifest.json").exists() for folder in checkpoints):
        return []
    files = [directory.metrics_file, directory.starts_file, directory.tasks_file, directory.inputs_dir]
    if not _is_our_result(directory.result_file):  # a run that failed early has only this and its log
        files.append(directory.result_file)
    if not _is_stored_config(directory.config_file):  # a run writes this just before starts.jsonl
        files.append(directory.config_file)
    return [file for file in (*files, *checkpoints) if file.exists()]


def _is_our_result(file: Location) -> bool:
    try:
        return {"status", "step", "mesh", "format_version"} <= json.loads(file.read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _is_stored_config(file: Location) -> bool:
    has_log = any(journal.lines(RunDirectory(file.parent).log_file))
    return has_log and file.exists() and b"\n  from_env:" in file.read_bytes()


def _remove_unused(directory: RunDirectory) -> None:
    if not directory.new_folders:
        return
    leftovers: list[Location] = list(directory.path.iterdir())
    if any(file.name not in (".lock", ".lease") for file in leftovers):
        return
    for file in leftovers:
        if isinstance(file, RemotePath):
            file.rmtree()
        elif file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink()
    for folder in directory.new_folders:
        if isinstance(folder, RemotePath):
            folder.rmtree()
        else:
            folder.rmdir()


def keep_inputs(run: RunDirectory, inputs: Mapping[str, Mapping[str, bytes]], *, afresh: bool) -> None:
    """Write the files of each input. Those that are there already stay, unless the run begins `afresh`."""
    for kind in INPUT_KEYS:
        folder, files = run.inputs_dir / kind, inputs.get(kind, {})
        present = {file.name for file in folder.iterdir()} if folder.exists() else set()
        if afresh:
            for name in present - files.keys():
                (folder / name).unlink()
        for name, content in files.items():
            if afresh or name not in present:
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / name, content)


def use_kept_inputs(config: dict[str, Any], run: RunDirectory) -> None:
    """In a stored config, replace each path that no longer exists by the run's copy of it."""
    for kind, (section, name) in INPUT_KEYS.items():
        path = config.get(section, {}).get(name)
        is_gone = isinstance(path, str) and Path(path).is_absolute() and not os.path.exists(path)  # noqa: PTH110
        if is_gone and (run.inputs_dir / kind).exists():
            folder = _on_this_machine(run.inputs_dir / kind)
            config[section][name] = str(folder / TEMPLATE_FILE if kind == "template" else folder)


def _on_this_machine(folder: Location) -> Path:
    if not isinstance(folder, RemotePath):
        return folder.absolute()
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir(), key=str)}
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:32]
    copy = user_cache().absolute() / "inputs" / digest
    copy.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(copy / name, content)
    return copy
