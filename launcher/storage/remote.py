"""Locations that are URLs, such as s3://bucket/run."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from launcher.common.errors import UsageError
from launcher.common.redaction import redact
from launcher.storage import fence
from launcher.storage.retries import retried

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PARALLEL_REQUESTS = 8

# A forked child that freed one of these would close connections that its parent still uses.
_opened: dict[int, Any] = {}


def is_url(location: object) -> bool:
    return _URL.match(str(location)) is not None


def filesystem(url: str, **options: Any) -> Any:
    """The fsspec file system of `url`. Its endpoint and keys come from the environment."""
    import fsspec

    scheme, _, _ = url.partition("://")
    try:
        # A cache would hide other ranks' files.
        opened, _ = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        cure = f"{str(error).rstrip('.')}."
        if isinstance(error, ImportError) and scheme in _PACKAGES:
            cure = f"{scheme}:// needs its package; install it with `pip install {_PACKAGES[scheme]}`."
        elif scheme not in fsspec.available_protocols():
            cure = f"fsspec knows no {scheme}://; mend the spelling, or install the package that adds it."
        raise UsageError(redact(f"Cannot open {url}: {cure}")) from None
    return _opened.setdefault(id(opened), opened)


def _without_own_retries(url: str) -> Any:
    """s3fs and botocore would each multiply our attempts by theirs, and show no progress meanwhile."""
    if not url.startswith(("s3://", "s3a://")):
        return filesystem(url)
    from fsspec.config import conf

    users = conf.get("s3", {}).get("config_kwargs", {})
    opened = filesystem(url, config_kwargs={**users, "retries": {"total_max_attempts": 1}})
    opened.retries = 1
    return opened


@dataclass(frozen=True)
class RemotePath:
    """The part of pathlib's interface that we use. Calls are retried, and a write replaces a whole file.

    It is no os.PathLike, so that no library can take it for a local folder named `s3:`.
    """

    url: str
    # Of a folder: files in it that were downloaded already, by name.
    downloaded: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        if "/" not in self.url.partition("://")[2]:
            return self
        return RemotePath(self.url.rpartition("/")[0])

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def size(self) -> int:
        return int(self._call("info")["size"])

    def sizes(self) -> dict[str, int]:
        """Of what is in this folder, by name. Empty if there is no such folder."""
        try:
            entries = self._call("ls", detail=True)
        except FileNotFoundError:
            return {}
        # Some tools mark a folder by an empty file whose name ends in a slash.
        entries = [entry for entry in entries if entry["type"] != "file" or not entry["name"].endswith("/")]
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] or 0 for entry in entries}

    def iterdir(self) -> list["RemotePath"]:
        return [self / name for name in self.sizes()]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._call("cat_file", start=start, end=end)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def mkdir(self, *, parents: bool = True, exist_ok: bool = True) -> None:
        """For the backends that have real folders. A bucket is never made: its name may be a slip."""
        if not _without_own_retries(self.url).async_impl:
            self._call("makedirs", exist_ok=True)

    def write_bytes(self, content: bytes, *, fenced: bool = True) -> None:
        self._call("pipe_file", content, fenced=fenced)

    def create(self, content: bytes) -> None:
        """Write it unless it exists. Only reading it back tells which, since a reply can be lost."""
        try:
            self._call("pipe_file", content, mode="create")
        except OSError:
            if not self.exists():
                raise

    def upload(self, file: Path) -> None:
        self._request(lambda files: files.put_file(str(file), self._inner(files)))

    def copy_to(self, target: "RemotePath") -> None:
        """On the server."""
        target._request(lambda files: files.cp_file(self._inner(files), target._inner(files)))

    def rename(self, target: "RemotePath") -> None:
        """Of a file, and not atomic."""
        self.copy_to(target)
        self.unlink()

    def unlink(self, *, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):  # also when the reply to an earlier attempt was lost
            self._call("rm_file", fenced=True)

    def rmtree(self) -> None:
        """Of a folder that holds only files."""
        in_parallel(RemotePath.unlink, self.iterdir())
        if not _without_own_retries(self.url).async_impl:
            with suppress(OSError):
                self._call("rmdir")

    def _kind(self) -> str | None:
        try:
            return self._call("info")["type"]
        except FileNotFoundError:  # fsspec's own `exists` would say no to an outage too
            return None

    def _inner(self, files: Any) -> str:
        return files._strip_protocol(self.url)

    def _call(self, method: str, *args: Any, fenced: bool = False, **options: Any) -> Any:
        return self._request(
            lambda files: getattr(files, method)(self._inner(files), *args, **options), fenced=fenced
        )

    def _request(self, work: Callable[[Any], T], *, fenced: bool = True) -> T:
        def attempt() -> T:
            if fenced:  # before each attempt, since an outage can outlast the lease
                fence.check(self)
            return work(_without_own_retries(self.url))

        try:
            return retried(attempt, self)
        except OSError as error:
            if error.strerror is None:  # which our messages quote
                error.strerror = redact(f"{type(error).__name__}: {error}")
            raise


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(work, items))
