"""A run's directory: its files, claiming it for a new run, and the inputs that it keeps copies of.

The command line and the report read these too, so nothing here imports torch.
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
from launcher.storage.files import Location, location, refuse_links, user_cache, write_atomically
from launcher.storage.remote import RemotePath
from launcher.storage.secrets import storable
from launcher.storage.upgrade import upgrade_config

FORMAT_VERSION = 1
_CHECKPOINT_NAME = re.compile(r"step_\d{8,}")
_ROLLOUTS_NAME = re.compile(r"step_(\d{8,})\.jsonl")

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
    precedence: int = 0  # of the reason for a failure; see results.py
    failed_at: float | None = None  # which also tells one launch's failure from the next one's
    best_step: int | None = None  # by the validation loss

    @property
    def was_cut_short(self) -> bool:
        """Whether a failure or an outage ended the run, so that its last step may not be saved."""
        return self.status == "failed" or self.failed_at is not None

    @property
    def exit_status(self) -> int:
        if self.status == "failed":
            return EXIT_FAILED
        if self.preempted:
            return EXIT_PREEMPTED
        return 0


class RunDirectory:
    """The paths of a run's files."""

    def __init__(self, path: str | Location) -> None:
        self.path = location(path)
        self.config_file = self.path / "config.yaml"
        self.log_file = self.path / "train.log"
        self.metrics_file = self.path / "metrics.jsonl"
        self.starts_file = self.path / "starts.jsonl"  # a record for each launch: step, time, mesh, software
        self.result_file = self.path / "result.json"
        self.tasks_file = self.path / "tasks.jsonl"
        self.answers_dir = self.path / "task_answers"  # what the model answered, for each line of tasks.jsonl
        self.layers_file = self.path / "layers.jsonl"
        self.wall_time_file = self.path / "wall_time.json"
        self.checkpoints_dir = self.path / "checkpoints"
        self.rollouts_dir = self.path / "rollouts"
        self.inputs_dir = self.path / "saved_inputs"  # copies of the small files that a model is read with
        self.new_folders: list[Location] = []  # this one and those above it, if this command makes them

    def checkpoint(self, step: int) -> Location:
        return self.checkpoints_dir / f"step_{step:08d}"

    def checkpoints(self) -> dict[int, Location]:
        """Return the published checkpoints by step, oldest first. Their content is not checked."""
        return {step: path for step, path in self.step_folders().items() if _is_published(path)}

    def newest_checkpoint(self) -> Location | None:
        return next(reversed(self.checkpoints().values()), None)

    def step_folders(self) -> dict[int, Location]:
        """Return every checkpoint folder by step. At a URL these include unfinished saves."""
        if isinstance(self.checkpoints_dir, Path) and not self.checkpoints_dir.is_dir():
            return {}
        paths = [path for path in self.checkpoints_dir.iterdir() if _CHECKPOINT_NAME.fullmatch(path.name)]
        return dict(sorted((int(path.name.removeprefix("step_")), path) for path in paths))

    def rollouts_file(self, step: int) -> Location:
        return self.rollouts_dir / f"step_{step:08d}.jsonl"

    def rollout_files(self) -> dict[int, Location]:
        """Return the files of saved rollouts by step, oldest first."""
        if isinstance(self.rollouts_dir, Path) and not self.rollouts_dir.is_dir():
            return {}
        names = ((_ROLLOUTS_NAME.fullmatch(path.name), path) for path in self.rollouts_dir.iterdir())
        return dict(sorted((int(match[1]), path) for match, path in names if match))

    def last_start(self) -> dict[str, Any]:
        """Return the record of the latest launch, or {} if there is none."""
        starts = read_records(self.starts_file)
        return starts[-1] if starts else {}

    def write_config(self, config: Any) -> None:
        write_atomically(self.config_file, config_to_yaml(config))

    def write_result(self, result: Result) -> None:
        if isinstance(self.path, RemotePath):
            journal.flush(self.metrics_file)
        stored = {**asdict(result), "reason": result.reason and redact(result.reason)}
        write_atomically(self.result_file, json.dumps(stored, indent=2) + "\n")

    def read_result(self) -> Result | None:
        """Return how the run ended, or None if it is running or was killed."""
        try:
            return from_known_fields(Result, json.loads(self.result_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def from_known_fields(kind: Any, stored: dict[str, Any]) -> Any:
    """Build a dataclass from stored JSON, and ignore the keys that a later release has added."""
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})


def _is_published(folder: Location) -> bool:
    """Return True if a save has finished: on a disk by a rename, and at a URL by its manifest."""
    return isinstance(folder, Path) or (folder / "manifest.json").exists()


def run_of(path: str | Location) -> RunDirectory:
    """Return the run that `path` names. It may name a checkpoint that has been deleted."""
    path = location(path)
    if _CHECKPOINT_NAME.fullmatch(path.name) and path.parent.name == "checkpoints":
        run = _run_around(path.resolve().parent)
        with _reading(path):
            if run.config_file.exists():
                return run
    return locate(path)[0]


def locate(path: str | Location) -> tuple[RunDirectory, Location | None]:
    """Return the run that `path` names, and the checkpoint too if it names one."""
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
    """Return the config of a run or a checkpoint as plain data, with nothing interpolated or imported."""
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
    """Return all records of a short JSON-lines file. `journal.records` streams a long one."""
    return list(journal.records(path))


def config_to_yaml(config: Any) -> str:
    """Return a Config as the YAML that is stored, without its secrets."""
    return yaml.safe_dump(storable(config), sort_keys=False, allow_unicode=True)


def choose_directory(run_dir: str | None, resume: str) -> RunDirectory:
    """Return the directory that the keys `run.dir` and `resume` name, or else make a new one.

    Refuses a directory in which a run would overwrite the user's files.
    """
    if run_dir is None and resume in ("auto", "never"):
        return _make_directory()
    directory = run_of(resume) if run_dir is None else RunDirectory(run_dir)
    with suppress(OSError):  # the lock names the cause
        directory.new_folders = _missing_folders(directory.path)
        foreign = [] if directory.new_folders else _foreign_files(directory)
        if foreign:
            raise UsageError(
                f"A run in {directory.path} would overwrite {foreign[0]}, which no run wrote. "
                "Set run.dir to a new folder."
            )
        inputs = [directory.inputs_dir, *(directory.inputs_dir / kind for kind in INPUT_KEYS)]
        journals = directory.log_file, directory.metrics_file, directory.tasks_file, directory.layers_file
        refuse_links(*journals, directory.rollouts_dir, directory.answers_dir, *inputs)
    return directory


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
    if any(journal.records(directory.starts_file, having="mesh")):
        return []
    checkpoints = directory.step_folders().values()
    if any((folder / "manifest.json").exists() for folder in checkpoints):
        return []
    files = [directory.metrics_file, directory.starts_file, directory.tasks_file, directory.inputs_dir]
    files += [directory.layers_file, directory.wall_time_file]
    if not _is_our_result(directory.result_file):  # a run that failed early has only this and its log
        files.append(directory.result_file)
    if not _is_stored_config(directory.config_file):  # a run writes this just before starts.jsonl
        files.append(directory.config_file)
    return [file for file in (*files, *checkpoints, *directory.rollout_files().values()) if file.exists()]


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
    """Copy the small local files that the model is read with to saved_inputs/, in case they are deleted.

    Copies that exist stay, unless the run begins `afresh`. A hub repository needs none, since it is pinned to
    a commit.
    """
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
    """Return a local path of the folder, and download it first if it is at a URL."""
    if not isinstance(folder, RemotePath):
        return folder.absolute()
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir(), key=str)}
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:32]
    copy = user_cache().absolute() / "inputs" / digest
    copy.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(copy / name, content)
    return copy
