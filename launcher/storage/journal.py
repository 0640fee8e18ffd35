"""Files that grow by lines: metrics.jsonl and train.log.

An object store cannot append. There the new lines go to NAME.parts/OFFSET, named for their place in the
whole, and are joined to NAME when the writer closes. Pieces may overlap, and then agree, so a kill at any
moment leaves a journal that reads right.
"""

import json
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.common import progress
from launcher.common.errors import LauncherError
from launcher.storage import remote
from launcher.storage.files import Location, sync
from launcher.storage.remote import RemotePath

UPLOAD_SECONDS = 15.0
_MERGED_PARTS = 64  # this many uploads become one, so that a long run is not read back in tiny pieces
_BLOCK, _TAIL = 2**23, 2**19

_uploading: dict[RemotePath, "_RemoteJournal"] = {}
os.register_at_fork(after_in_child=_uploading.clear)


class _LocalJournal:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("ab", buffering=0)

    def write(self, text: str) -> None:
        remote.check_lease(self.path)
        self.file.write(_encoded(text))

    def close(self) -> None:
        self.file.close()


class _RemoteJournal:
    """A journal at a URL. A thread uploads it, and `write` raises that thread's last failure."""

    def __init__(self, path: RemotePath) -> None:
        self.path, self.parts = path, _parts_of(path)
        self.parts.mkdir()
        self.end = max(start + size for start, size, _ in _pieces(path))
        self.waiting: list[bytes] = []
        self.unmerged: list[tuple[int, bytes]] = []
        self.failure: Exception | None = None
        self.lock, self.closed = threading.Lock(), threading.Event()
        _uploading[path] = self
        threading.Thread(target=self._keep_uploading, name="journal", daemon=True).start()

    def write(self, text: str) -> None:
        self.waiting.append(_encoded(text))
        if self.failure:
            raise self.failure

    def flush(self) -> None:
        with self.lock:
            count = len(self.waiting)
            if not count:
                return
            content = b"".join(self.waiting[:count])
            self._part(self.end).write_bytes(content)
            del self.waiting[:count]
            self.unmerged.append((self.end, content))
            self.end += len(content)
            if len(self.unmerged) >= _MERGED_PARTS:
                starts, contents = zip(*self.unmerged, strict=True)
                self.unmerged = []
                self._part(starts[0]).write_bytes(b"".join(contents))
                for start in starts[1:]:
                    self._part(start).unlink()

    def close(self) -> None:
        """Upload what is left and join the parts. If that fails, a later `flush` tries again."""
        self.closed.set()
        with suppress(OSError, LauncherError):
            self.flush()
            _uploading.pop(self.path, None)
            _join(self.path)

    def _part(self, start: int) -> RemotePath:
        return self.parts / f"{start:015d}"

    def _keep_uploading(self) -> None:
        progress.ignore_this_thread()
        while not self.closed.wait(UPLOAD_SECONDS):
            try:
                self.flush()
                self.failure = None
            except (OSError, LauncherError) as error:
                self.failure = error


Journal = _LocalJournal | _RemoteJournal


def open_journal(path: Location) -> Journal:
    """Open a journal for appending. Only the process that holds the folder may do so."""
    if isinstance(path, RemotePath):
        return _RemoteJournal(path)
    return _LocalJournal(path)


def flush(path: Location) -> None:
    """Make what this process has written to a journal durable, by fsync or by upload."""
    if isinstance(path, Path):
        if path.exists():
            sync(path)
    elif journal := _uploading.get(path):  # another thread may remove it
        journal.flush()


def add_last_words(path: Location, text: str, rank: int) -> None:
    """Append a failure's text from any rank, and ignore errors.

    At a URL a journal has one writer, so another rank gets a file of its own.
    """
    with suppress(OSError, LauncherError):
        if isinstance(path, Path):
            journal = _LocalJournal(path)
            journal.write(text)
            journal.close()
        elif path in _uploading:
            _uploading[path].waiting.append(_encoded(text))
            flush(path)
        else:
            path.with_name(f"{path.name}.rank{rank}").write_bytes(_encoded(text))


def lines(path: Location) -> Iterator[bytes]:
    """Yield the lines of a journal with their line ends, or nothing if it does not exist."""
    if isinstance(path, Path):
        with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
            yield from file
        return
    rest = b""
    for block in _blocks(path):
        *whole, rest = (rest + block).split(b"\n")
        yield from (line + b"\n" for line in whole)
    if rest:
        yield rest


def records(path: Location, having: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON-lines file, and pass over damaged lines, such as one that a kill cut short.

    `having` keeps only those with this key, and spares parsing the others.
    """
    wanted = json.dumps(having).encode() if having else b""
    for line in lines(path):
        progress.tick()
        if wanted not in line:
            continue
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and (having is None or having in record):
            yield record


def blocks_of_lines(path: Location) -> Iterator[bytes]:
    """Yield a journal in blocks of a few MiB that end with a line, without any unfinished last line."""
    rest = b""
    for block in _any_blocks(path):
        whole, newline, rest = (rest + block).rpartition(b"\n")
        if newline:
            yield whole + newline


def last_record(path: Location, having: str) -> dict[str, Any]:
    """Return the last record that has this key, or {} if none is near the end. It reads only that end."""
    for line in reversed(b"".join(_any_blocks(path, last=_TAIL)).splitlines()):
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and having in record:
                return record
    return {}


def _any_blocks(path: Location, last: int | None = None) -> Iterator[bytes]:
    """Yield the blocks of a journal on a disk or at a URL, or only its `last` bytes."""
    if isinstance(path, RemotePath):
        yield from _blocks(
            path, max(0, max(start + size for start, size, _ in _pieces(path)) - last) if last else 0
        )
        return
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - last) if last else 0)
        yield from iter(lambda: file.read(_BLOCK), b"")


def copy(source: Location, target: Location) -> None:
    if isinstance(target, RemotePath):
        _parts_of(target).rmtree()
        target.write_bytes(b"".join(lines(source)))
        return
    with target.open("wb") as file, progress.working():
        file.writelines(lines(source))


def cut_after(metrics: Location, step: int) -> None:
    """Drop the records after `step`, and a last line that a kill cut short."""
    if isinstance(metrics, RemotePath):
        _uploading.pop(metrics, None)
        text = _join(metrics)
        end = _end_of(text, step)
        if end < len(text):
            metrics.write_bytes(text[:end])
        return
    with metrics.open("a+b") as file:
        if not file.tell():
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            end = _end_of(mapped, step)
        file.truncate(end)


def _end_of(text: bytes | mmap.mmap, step: int) -> int:
    """Return the offset after the last record up to `step`, searching backwards from the end."""
    end = text.rfind(b"\n") + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(text[start:end])["step"] <= step:
                break
        end = start
    return end


def _parts_of(path: RemotePath) -> RemotePath:
    return path.with_name(f"{path.name}.parts")


def _pieces(path: RemotePath) -> list[tuple[int, int, RemotePath]]:
    """Return the start, size and path of the file and of each of its parts.

    The parts are listed first, since they move into the file.
    """
    folder, size = _parts_of(path), 0
    parts = sorted(item for item in folder.sizes().items() if item[0].isdecimal())
    with suppress(FileNotFoundError):
        size = path.size()
    return [(0, size, path), *((int(name), length, folder / name) for name, length in parts)]


def _blocks(path: RemotePath, position: int = 0) -> Iterator[bytes]:
    seen = None
    while (pieces := _pieces(path)) != seen:
        seen = pieces
        with suppress(FileNotFoundError):  # a live run has merged its parts meanwhile
            for start, size, piece in pieces:
                while start <= position < start + size:
                    block = piece.read_bytes(position - start, min(size, position - start + _BLOCK))
                    if not block:
                        return
                    position += len(block)
                    yield block
            return


def _join(path: RemotePath) -> bytes:
    """Merge the parts into the file, and return its content."""
    text = b"".join(_blocks(path))
    if _parts_of(path).sizes():
        path.write_bytes(text)
        _parts_of(path).rmtree()
    return text


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
