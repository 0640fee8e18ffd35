"""Files at an fsspec URL, with as much of `Path` as the readers of data use."""

import io
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar, cast

from launcher.common.errors import LauncherError, RunError, UsageError, first_line
from launcher.common.redaction import redact
from launcher.storage.retries import retried, retrying

lease_checks: dict[str, Callable[[], None]] = {}  # by folder; each raises LeaseLost
os.register_at_fork(after_in_child=lease_checks.clear)

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PARALLEL_REQUESTS = 8

# A forked child that freed one of these would close connections that its parent still uses.
_opened: dict[int, Any] = {}

Info = dict[str, Any]

# What the stores call a hash of the content, and the time of the last change.
_TAGS = ("ETag", "md5Hash", "etag", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
_READ_AHEAD = 1 << 14, 1 << 23  # bytes after a seek, and at most


class LeaseLost(RunError):
    """Another run holds the folder now, so not even this failure is recorded there."""


def check_lease(location: object) -> None:
    for folder, held in list(lease_checks.items()):
        if f"{location}/".startswith(f"{folder}/"):
            held()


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
                check_lease(self)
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


def as_path(location: str) -> Path:
    if is_url(location):
        return cast(Path, RemoteFile(location.rstrip("/")))
    return Path(location).expanduser()


class _Stat(NamedTuple):
    st_size: int
    st_mtime_ns: str  # only ever compared
    st_ctime_ns: int = 0


@dataclass(frozen=True)
class RemoteFile:
    """Or a folder. Each request outlasts an outage."""

    url: str
    known: dict[str, Info] = field(default_factory=dict, compare=False, repr=False)  # shared with its kin

    def __str__(self) -> str:
        return self.url

    def __lt__(self, other: "RemoteFile") -> bool:
        return self.parts < other.parts

    def __truediv__(self, name: str) -> "RemoteFile":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.url.split("/"))

    @property
    def parent(self) -> "RemoteFile":
        return replace(self, url=self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_suffix(self, suffix: str) -> "RemoteFile":
        return self.parent / (self.stem + suffix)

    def resolve(self) -> "RemoteFile":
        return self

    def exists(self) -> bool:
        return bool(self._info)

    def is_file(self) -> bool:
        return self._info.get("type") == "file"

    def is_dir(self) -> bool:
        return self._info.get("type") == "directory"

    def stat(self) -> _Stat:
        if (size := self._info.get("size")) is None:
            raise UsageError(f"{self} is missing, or its server does not tell its size. Download it first.")
        return _Stat(size, self.tag or str([self._info.get(key) for key in _TIMES]))

    @property
    def tag(self) -> str | None:
        """What stands for its content, if the store has such a thing."""
        return next((str(tag).strip('"') for key in _TAGS if (tag := self._info.get(key))), None)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        if not self.exists():
            raise FileNotFoundError(f"there is no {self}")
        return io.BufferedReader(_Reader(self))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def walk(self) -> list["RemoteFile"]:
        """The files at any depth of a folder."""
        return self._listed("find")

    def matches(self) -> list["RemoteFile"]:
        """The files that it stands for as a name, as what Megatron's pair shares, or else as a glob."""
        for file in (self, replace(self, url=f"{self}.idx")):
            if file.is_file():
                return [file]
        if not set(self.url) & set("*?["):
            return []
        return [file for file in self._listed("glob") if not file.name.startswith(".")]

    def ask(self, request: Callable[[Any], T]) -> T:
        """`request` gets the file system."""
        try:
            return retrying(self.url, partial(request, filesystem(self.url)))
        except (LauncherError, FileNotFoundError):
            raise
        except Exception as error:  # each store's client has its own
            raise UsageError(
                f"Cannot read {self} ({first_line(error)[:200]}). Check the address, and the endpoint and "
                "the keys in the environment."
            ) from None

    @property
    def _info(self) -> Info:
        if self.url not in self.known:
            info = {}
            with suppress(FileNotFoundError):
                info = self.ask(lambda files: files.info(self.url))
            self.known[self.url] = info
        return self.known[self.url]

    def _listed(self, verb: str) -> list["RemoteFile"]:
        import fsspec.core

        def request(files: Any) -> dict[str, Info]:
            # fsspec's own walk leaves out a folder that fails to be listed. Object stores have another.
            walks = getattr(files.find, "__func__", None) is fsspec.AbstractFileSystem.find
            return getattr(files, verb)(self.url, detail=True, **{"on_error": "raise"} if walks else {})

        found: dict[str, Info] = {}
        with suppress(FileNotFoundError):
            found = self.ask(request)
        # A listing leaves out the start of the address, and for some stores that holds the host.
        start = self.url.removesuffix(fsspec.core.strip_protocol(self.url))
        if start == self.url:  # it is not as the store spells it
            start = f"{self.url.partition('://')[0]}://"
        files = {start + name: info for name, info in found.items() if info["type"] == "file"}
        self.known.update(files)
        return sorted(replace(self, url=url) for url in files if not url.endswith("/"))


class _Reader(io.RawIOBase):
    """Fetches little after a seek, and more at a time the longer it is read in order."""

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
            self._held = self._file.ask(partial(self._fetch, min(count, most, self._size - self._at)))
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
        if len(content := self._handle.read(count)) != count:
            raise OSError("it has changed since it was listed")
        return content
