"""Files at an fsspec URL, such as s3://bucket/run, and the check of a lease that precedes each write."""

import errno
import io
import math
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeVar, cast

from launcher.common.errors import LauncherError, RunError, Unavailable, UsageError, first_line
from launcher.common.redaction import redact
from launcher.storage.retries import patience_seconds, retrying

lease_checks: dict[str, Callable[[], None]] = {}  # by folder; each raises LeaseLost
os.register_at_fork(after_in_child=lease_checks.clear)

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PARALLEL_REQUESTS = 8

# A forked child that freed one of these would close connections that its parent still uses.
_opened: dict[int, Any] = {}
_gave_up = -math.inf  # when a RemotePath last gave up on an outage, unless a request has worked since

Info = dict[str, Any]

# What the stores call a hash of the content, and the time of the last change.
_TAGS = ("ETag", "md5Hash", "etag", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
_READ_AHEAD = 1 << 14, 1 << 23  # bytes after a seek, and at most


class LeaseLost(RunError):
    """Another run has taken over the folder, so this one must write nothing more there."""


def check_lease(location: object) -> None:
    """Raise LeaseLost if `location` is in a folder whose lease this process has lost."""
    for folder, held in list(lease_checks.items()):
        if f"{location}/".startswith(f"{folder}/"):
            held()


def is_url(location: object) -> bool:
    return _URL.match(str(location)) is not None


def _filesystem(url: str) -> Any:
    """Return the fsspec file system of `url`. Its endpoint and keys come from the environment."""
    import fsspec

    scheme = url.partition("://")[0]
    is_s3 = scheme in ("s3", "s3a")
    options: dict[str, Any] = {"use_listings_cache": False}  # a cache would hide other ranks' files
    if is_s3:  # s3fs and botocore would each multiply our attempts by theirs, and show no progress meanwhile
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {**users, "retries": {"total_max_attempts": 1}}
    try:
        opened, _ = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        fix = f"{str(error).rstrip('.')}."
        if isinstance(error, ImportError) and scheme in _PACKAGES:
            fix = f"{scheme}:// needs its package; install it with `pip install {_PACKAGES[scheme]}`."
        elif scheme not in fsspec.available_protocols():
            fix = f"fsspec knows no {scheme}://; fix the spelling, or install the package that adds it."
        raise UsageError(redact(f"Cannot open {url}: {fix}")) from None
    if is_s3:
        opened.retries = 1
    return _opened.setdefault(id(opened), opened)


@dataclass(frozen=True)
class RemotePath:
    """A file or folder at a URL, with the part of pathlib's interface that we use.

    Requests are retried, and a write replaces a whole file. It is no os.PathLike, so that no library can take
    it for a local folder named `s3:`.
    """

    url: str
    # Of a folder: files in it that were downloaded already, by name.
    downloaded: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return self._at(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        if "/" not in self.url.partition("://")[2]:
            return self
        return self._at(self.url.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def size(self) -> int:
        return int(self._call("info")["size"])

    def modified(self) -> float:
        """Return when the file was written, in seconds since 1970."""
        return float(self._call("modified").timestamp())

    def sizes(self) -> dict[str, int]:
        """Return the size of each item in this folder, by name, or {} if there is no such folder."""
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
        """Create the folder, on backends that have folders.

        A bucket is never created: its name may be a typo.
        """
        if not _filesystem(self.url).async_impl:
            self._call("makedirs", exist_ok=True)

    def write_bytes(self, content: bytes, *, fenced: bool = True) -> None:
        self._call("pipe_file", content, fenced=fenced)

    def create(self, content: bytes) -> None:
        """Write the file unless it exists. Only reading it back tells which, since a reply can be lost."""
        try:
            self._call("pipe_file", content, mode="create")
        except OSError:
            if not self.exists():
                raise

    def upload(self, file: Path) -> None:
        self.request(lambda files: files.put_file(str(file), self._inner(files)), fenced=True)

    def copy_to(self, target: "RemotePath") -> None:
        """Copy the file on the server, without downloading it."""
        target.request(lambda files: files.cp_file(self._inner(files), target._inner(files)), fenced=True)

    def rename(self, target: "RemotePath") -> None:
        """Move a file by copying and deleting it, which is not atomic."""
        self.copy_to(target)
        self.unlink()

    def unlink(self, *, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):  # also when the reply to an earlier attempt was lost
            self._call("rm_file", fenced=True)

    def rmtree(self) -> None:
        """Remove a folder that holds only files."""
        in_parallel(RemotePath.unlink, self.iterdir())
        if not _filesystem(self.url).async_impl:
            with suppress(OSError):
                self._call("rmdir")

    def request(self, work: Callable[[Any], T], *, fenced: bool = False) -> T:
        """Call `work` with the fsspec file system, and retry it in an outage. A refusal raises OSError.

        A `fenced` request is one that writes, and so needs the lease of its folder.
        """
        global _gave_up

        def attempt() -> T:
            if fenced:  # before each attempt, since an outage can outlast the lease
                check_lease(self)
            return work(_filesystem(self.url))

        def is_hopeless() -> bool:
            # Once one request has given up, those on the way out of the run must not each wait as long again.
            return time.monotonic() - _gave_up < patience_seconds()

        try:
            value = retrying(self.url, attempt, quiet=True, is_hopeless=is_hopeless)  # the log may be here
        except Unavailable:
            _gave_up = time.monotonic()
            raise
        except LauncherError:
            raise
        except OSError as error:
            if error.strerror is None:  # which our messages quote
                error.strerror = redact(f"{type(error).__name__}: {error}")
            raise
        except Exception as error:  # each store's client has its own
            raise OSError(errno.EINVAL, first_line(error)) from error
        _gave_up = -math.inf
        return value

    def _at(self, url: str) -> Self:
        return replace(self, url=url, downloaded={})

    def _info(self) -> Info:
        try:
            return self._call("info")
        except FileNotFoundError:  # fsspec's own `exists` would say no to an outage too
            return {}

    def _inner(self, files: Any) -> str:
        return files._strip_protocol(self.url)

    def _call(self, method: str, *args: Any, fenced: bool = False, **options: Any) -> Any:
        return self.request(
            lambda files: getattr(files, method)(self._inner(files), *args, **options), fenced=fenced
        )


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `work` for each item on a few threads, so that their requests overlap."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(work, items))


def as_path(location: str) -> Path:
    """Return a Path for a local name, or a RemoteFile that passes for one."""
    if is_url(location):
        return cast(Path, RemoteFile(location.rstrip("/")))
    return Path(location).expanduser()


class _Stat(NamedTuple):
    st_size: int
    st_mtime_ns: str  # only ever compared
    st_ctime_ns: int = 0


@dataclass(frozen=True)
class RemoteFile(RemotePath):
    """A RemotePath for reading data, which takes the place of a Path in the readers.

    Data are listed once and then only read, so it remembers what the server has said about each file.
    """

    known: dict[str, Info] = field(default_factory=dict, compare=False, repr=False)  # shared by derived paths

    def __lt__(self, other: Self) -> bool:
        return self.parts < other.parts

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.url.split("/"))

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def stat(self) -> _Stat:
        size = self._info().get("size")
        if size is None:
            raise UsageError(f"{self} is missing, or its server does not tell its size. Download it first.")
        return _Stat(size, self.tag or str([self._info().get(key) for key in _TIMES]))

    @property
    def tag(self) -> str | None:
        """The store's hash of the content, such as an ETag, if it has one."""
        return next((str(tag).strip('"') for key in _TAGS if (tag := self._info().get(key))), None)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        if not self.exists():
            raise FileNotFoundError(f"there is no {self}")
        return io.BufferedReader(_Reader(self))

    def walk(self) -> list[Self]:
        """Return the files at any depth of a folder."""
        return self._listed("find")

    def matches(self) -> list[Self]:
        """Return the files that this URL names: itself, its Megatron index, or its matches as a glob."""
        for file in (self, replace(self, url=f"{self}.idx")):
            if file.is_file():
                return [file]
        if not set(self.url) & set("*?["):
            return []
        return [file for file in self._listed("glob") if not file.name.startswith(".")]

    def request(self, work: Callable[[Any], T], *, fenced: bool = False) -> T:
        """Call `work` with the fsspec file system, and retry it in an outage. A refusal raises UsageError."""
        try:
            return retrying(self.url, partial(work, _filesystem(self.url)))
        except (LauncherError, FileNotFoundError):
            raise
        except Exception as error:  # each store's client has its own
            raise UsageError(
                f"Cannot read {self} ({first_line(error)[:200]}). Check the address, and the endpoint and "
                "the keys in the environment."
            ) from None

    def _info(self) -> Info:
        if self.url not in self.known:
            self.known[self.url] = super()._info()
        return self.known[self.url]

    def _listed(self, method: str) -> list[Self]:
        import fsspec.core

        def list_files(files: Any) -> dict[str, Info]:
            # fsspec's own walk leaves out a folder that fails to be listed. Object stores have another.
            walks = getattr(files.find, "__func__", None) is fsspec.AbstractFileSystem.find
            return getattr(files, method)(self.url, detail=True, **{"on_error": "raise"} if walks else {})

        found: dict[str, Info] = {}
        with suppress(FileNotFoundError):
            found = self.request(list_files)
        # A listing leaves out the start of the address, and for some stores that holds the host.
        start = self.url.removesuffix(fsspec.core.strip_protocol(self.url))
        if start == self.url:  # it is not as the store spells it
            start = f"{self.url.partition('://')[0]}://"
        files = {start + name: info for name, info in found.items() if info["type"] == "file"}
        self.known.update(files)
        return sorted(replace(self, url=url) for url in files if not url.endswith("/"))


class _Reader(io.RawIOBase):
    """A seekable reader that fetches little after a seek, and more the longer it is read in order."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._size = file, file.stat().st_size
        self._handle: Any = None
        self._at = self._start = 0  # where the next read begins, and where `_held` does
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        end, (least, most) = self._start + len(self._held), _READ_AHEAD
        if not self._start <= self._at < end:
            count = max(len(buffer), least, 2 * len(self._held) * (self._at == end))
            self._held = self._file.request(partial(self._fetch, min(count, most, self._size - self._at)))
            self._start = self._at
        part = memoryview(self._held)[self._at - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def close(self) -> None:
        if self._handle:
            self._handle.close()
        super().close()

    def _fetch(self, count: int, files: Any) -> bytes:
        self._handle = self._handle or files.open(self._file.url, "rb", cache_type="none")
        self._handle.seek(self._at)
        content = self._handle.read(count)
        if len(content) != count:
            raise OSError("it has changed since it was listed")
        return content
