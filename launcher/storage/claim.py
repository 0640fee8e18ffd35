"""Taking a folder for a run: nothing of the user's is overwritten, and a refused command leaves no trace."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from launcher.common.errors import LauncherError, UsageError
from launcher.storage import journal
from launcher.storage.files import Location
from launcher.storage.inputs import KEYS as INPUT_KEYS
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory, run_of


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
    if any("mesh" in row for row in journal.rows(directory.starts_file)):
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
