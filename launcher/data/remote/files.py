"""Files at an fsspec URL, with as much of `Path` as the readers of data use."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar, cast

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.data.remote.retry import retrying
from launcher.storage.remote import filesystem, is_url

T = TypeVar("T")
Info = dict[str, Any]

# What the stores call a hash of the content, and the time of the last change.
_TAGS = ("ETag", "md5Hash", "etag", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
_READ_AHEAD = 1 << 14, 1 << 23  # bytes after a seek, and at most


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
