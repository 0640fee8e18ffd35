"""Where an export goes: a new folder that appears whole, or a URL that gets its config last."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from launcher.common.errors import RunError, UsageError
from launcher.data.remote.models import UNFINISHED
from launcher.storage.files import Location
from launcher.storage.remote import RemotePath

_LAST = ("model.safetensors.index.json", "config.json", "adapter_config.json")  # loaders look for these


def check_free(folder: Location) -> None:
    with _explained(folder):
        if not folder.exists() or (folder / UNFINISHED).exists():
            return
        if not folder.is_dir() or any(folder.iterdir()):
            raise UsageError(f"{folder} already exists, and an export overwrites nothing; name a new folder.")


@contextmanager
def appearing_whole(folder: Location) -> Iterator[Path]:
    """The local folder to write into."""
    with (
        _explained(folder),
        _uploaded(folder) if isinstance(folder, RemotePath) else _renamed(folder) as aside,
    ):
        yield aside


def place_shard(file: Path, destination: Location) -> None:
    """So that the local disk never holds more than one."""
    if isinstance(destination, RemotePath):
        (destination / file.name).upload(file)
        file.unlink()


def rename_shard(file: Path, name: str, destination: Location) -> None:
    if isinstance(destination, RemotePath):
        (destination / file.name).rename(destination / name)
    else:
        file.rename(file.with_name(name))


@contextmanager
def _renamed(folder: Path) -> Iterator[Path]:
    aside = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        aside.mkdir(parents=True)
        yield aside
        for file in aside.glob("*.safetensors"):  # safetensors leaves its files to their owner alone
            file.chmod(aside.stat().st_mode & 0o666)
        aside.rename(folder)  # fails if something was put there meanwhile
    finally:
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def _uploaded(folder: RemotePath) -> Iterator[Path]:
    check_free(folder)
    folder.mkdir()
    (folder / UNFINISHED).write_bytes(b"")
    for leftover in folder.iterdir():
        if leftover.name != UNFINISHED:
            leftover.unlink()
    with tempfile.TemporaryDirectory(prefix="meshlaunch-") as scratch:
        yield Path(scratch)
        for file in sorted(Path(scratch).rglob("*"), key=lambda file: file.name in _LAST):
            if file.is_file():
                target = folder / file.relative_to(scratch).as_posix()
                target.parent.mkdir()
                target.upload(file)
    (folder / UNFINISHED).unlink()


@contextmanager
def _explained(folder: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cure = "Free some space, or name another folder."
        if isinstance(folder, RemotePath):
            cure = "Check the bucket, the keys in the environment, and the space under TMPDIR."
        raise RunError(f"Could not write {folder}: {error}. {cure}") from None
