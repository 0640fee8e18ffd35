"""Files on a disk or at a URL, and the few operations that differ between the two."""

import errno
import json
import os
import re
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from launcher.common import progress
from launcher.common.errors import RunError, UsageError
from launcher.common.redaction import redact
from launcher.storage import remote
from launcher.storage.remote import RemotePath, is_url
from launcher.storage.retries import pause

Location = Path | RemotePath

NFS_PATIENCE = 65.0  # seconds; by default a client remembers "no such file" for up to 60
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EBADF, errno.EACCES, 524)
_BLOCK = 2**25
_LINK_IN_RUN = (
    "is a symbolic link, through which a run does not write. Replace it by a copy, or set another run.dir."
)
_MANGLED_URL = re.compile(r"([a-z][a-z0-9]+:(:[a-z0-9]+:)*)/")


def location(path: str | Location) -> Location:
    """Return a Path, or a RemotePath for a URL. Refuse a URL that Path has mangled, such as s3:/bucket."""
    if isinstance(path, RemotePath):
        return path
    text = str(path).removeprefix("file://")
    if is_url(text):
        return RemotePath(text.rstrip("/"))
    mangled = _MANGLED_URL.match(text)
    if mangled and not Path(mangled[1]).exists():
        raise UsageError(
            redact(
                f"{text} would be a local folder named {mangled[1]}; write a URL as text, as in s3://bucket/run."
            )
        )
    return Path(text).expanduser()


def size_of(file: Location) -> int:
    if isinstance(file, RemotePath):
        return file.size()
    return file.stat().st_size


def blocks(file: Location, size: int) -> Iterator[bytes]:
    """Yield the content of a file of the given size, in blocks."""
    if isinstance(file, RemotePath):
        for start in range(0, size, _BLOCK):
            yield file.read_bytes(start, min(size, start + _BLOCK))
        return
    with file.open("rb") as opened:
        while block := opened.read(1 << 20):
            progress.tick()
            yield block


def write_atomically(path: Location, content: str | bytes) -> None:
    """Write a file so that a reader sees its old content or all of the new, even after a kill."""
    if isinstance(content, str):
        content = content.encode()
    if isinstance(path, RemotePath):
        path.write_bytes(content)
        return
    remote.check_lease(path)
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        aside.write_bytes(content)
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk, if its file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with progress.working():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def unseen(folder: Location, names: Collection[str], patience: float) -> list[str]:
    """Return the files that do not appear within `patience` seconds.

    NFS may hide another node's new files.
    """
    if isinstance(folder, RemotePath):
        return sorted(set(names) - folder.sizes().keys())
    began = time.monotonic()
    while missing := [name for name in names if not (folder / name).exists()]:
        listed: set[str] = set()
        for place in (folder.parent, folder):  # opening a folder makes NFS ask the server about it
            with suppress(OSError):
                listed = {path.name for path in place.iterdir()}
        if listed.issuperset(missing):
            patience = max(patience, NFS_PATIENCE)
        if time.monotonic() - began >= patience:
            break
        pause(0.1)
    return missing


@contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turn an OSError in the block into a RunError that says what to do."""
    try:
        yield
    except OSError as error:
        fix = "free some disk space or repair the disk"
        if isinstance(path, RemotePath):
            fix = "check the keys in the environment, and the bucket's permissions and quota"
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are whole; "
            f"{fix}, then resume."
        ) from error


@contextmanager
def on_disk(folder: Location) -> Iterator[Path]:
    """Yield a local folder for a library that cannot write to a URL, and upload its files after the block."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="meshlaunch-", ignore_cleanup_errors=True) as scratch:
        try:
            yield Path(scratch)
        finally:
            with writing(folder):
                _upload(Path(scratch), folder)


def _upload(source: Path, target: RemotePath) -> None:
    target.mkdir()
    for path in source.iterdir():
        if path.is_symlink():
            continue
        if path.is_dir():
            _upload(path, target / path.name)
        elif path.is_file():
            (target / path.name).upload(path)


def user_cache() -> Path:
    """Return the root of this user's cache."""
    return Path(os.environ.get("MESHLAUNCH_CACHE") or "~/.cache/meshlaunch").expanduser()


def refuse_links(*paths: Location, complaint: str = _LINK_IN_RUN) -> None:
    """Refuse to write through a symbolic link, which in someone else's folder may lead anywhere."""
    for path in paths:
        if isinstance(path, Path) and os.path.islink(path):  # noqa: PTH114 (is_symlink may raise)
            raise UsageError(f"{path} {complaint}")


def digest(*values: Any) -> str:
    """Return a hash of JSON values. Cache keys and stored data positions depend on it."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def read_json(path: Path | None) -> dict[str, Any]:
    """Return the JSON object in a file, or {} if there is no such file."""
    if path is None or not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} holds no JSON object ({error}); repair or remove it.") from None
