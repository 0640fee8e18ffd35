"""Opening a file as text: decompression with a limit on expansion, encodings and line ends."""

import codecs
import io
import json
import os
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from launcher.common import progress
from launcher.common.errors import LauncherError, UsageError
from launcher.config.data import DataConfig
from launcher.data.read.records import RecordOrigin
from launcher.storage.remote import RemoteFile

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the encodings that a byte-order mark names
_PZSTD = b"\x50\x2a\x4d\x18"  # a zstd frame to skip, which xopen does not know as the start of a file

ALLOWANCE = 64 << 20  # bytes that any file may expand to, whatever its ratio

_CHUNK = 1 << 16
_LARGEST_READ = 1 << 18  # bytes that a decompressor takes from its file at once


class Text:
    """A stream of decoded text with Unix line ends, which counts lines and reports bad bytes."""

    def __init__(self, stream: IO[str], origin: RecordOrigin, config: DataConfig, ends_file: bool) -> None:
        self._stream = stream
        self.origin = origin
        self.config = config
        self.ends_file = ends_file
        self.line = 1

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def skip(self, size: int) -> None:
        """Pass over characters without checking their encoding."""
        self._stream.read(size)

    def lines(self) -> Iterator[tuple[int, str]]:
        while line := self._stream.readline(record_limit(self.config) + 1):
            number = self.line
            self.check_size(len(line), number)
            yield number, self._checked(line)

    def check_size(self, size: int, line: int) -> None:
        if size > record_limit(self.config):
            raise too_large(self.origin.at(line), self.config)

    def _checked(self, text: str) -> str:
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:  # surrogateescape kept the byte, so its line is known
                if zipfile.is_zipfile(self.origin.name):
                    raise UsageError(
                        f"{self.origin.name} is a zip archive or a workbook. Unpack it, or save it as CSV."
                    ) from None
                place = self.origin.at(self.line + text.count("\n", 0, error.start))
                raise UsageError(
                    f"{place}: byte {ord(text[error.start]) & 0xFF:#x} is not {self.config.encoding}. Save "
                    "the file as UTF-8, or name its encoding, such as data.encoding=cp1252 for Windows."
                ) from None
        self.line += text.count("\n")
        return text


def record_limit(config: DataConfig) -> int:
    return int(config.max_record_mb * 2**20)


def too_large(place: str, config: DataConfig) -> UsageError:
    return UsageError(
        f"{place}: the record is over the limit of {config.max_record_mb:g} MB. Split it, look for "
        "an unclosed quote, or raise data.max_record_mb."
    )


@contextmanager
def open_text(path: Path, config: DataConfig, span: tuple[int, int] | None = None) -> Iterator[Text]:
    """Open a file as text.

    With `span`, a file that `can_split` gives only the lines that begin in those bytes.
    """
    with _unpacked(path) as (binary, stored):
        start, ends_file = 0, True
        if span:
            start, stop = (_next_line(binary, path, offset, config) for offset in span)
            binary.seek(start)
            binary = io.BufferedReader(io.BytesIO(binary.read(stop - start)))
            ends_file = stop >= path.stat().st_size
        else:
            binary = io.BufferedReader(LimitedExpansion(path, binary, stored, config), 1 << 16)
        encoding = "utf-8" if start else _encoding(binary.peek(4), config)
        with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as stream:
            yield Text(stream, RecordOrigin(str(path), offset=start), config, ends_file)


def unreadable(path: object, error: Exception) -> UsageError:
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    return UsageError(
        f"Cannot read {path}: {reason}. Check that the file is whole, readable and rightly named."
    )


def can_split(path: Path, config: DataConfig) -> bool:
    """Return True if a file is uncompressed UTF-8 in lines, and so can be read from the middle."""
    with _unpacked(path) as (binary, _), path.open("rb") as stored:
        head = binary.read(1 << 20)
        is_plain = head == stored.read(len(head))
    return is_plain and b"\n" in head and _encoding(head, config) in ("utf-8", "utf-8-sig")


@contextmanager
def _unpacked(path: Path) -> Iterator[tuple[Any, IO[bytes]]]:
    """Open a file's decompressed content, and the stored bytes that it is read from."""
    # A download is often unpacked, or packed, under the name it had, so xopen gets a file with no name and
    # goes by the content.
    try:
        with _open_nameless(path) as nameless:
            form: Any = "zst" if nameless.peek().startswith(_PZSTD) else None
            with xopen(nameless, "rb", threads=0, format=form) as binary:
                yield binary, nameless
    except LauncherError:
        raise
    except Exception as error:  # each of xopen's decompressors has its own
        raise unreadable(path, error) from None


def _open_nameless(path: Path) -> io.BufferedReader:
    if isinstance(path, RemoteFile):
        return path.open()
    return os.fdopen(os.open(path, os.O_RDONLY), "rb")


def _next_line(file: IO[bytes], path: Path, offset: int, config: DataConfig) -> int:
    """Return the offset of the first line that begins at or after `offset`."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    if len(file.readline(record_limit(config) + 1)) > record_limit(config):
        raise too_large(RecordOrigin(str(path), offset=offset).at(1), config)
    return file.tell()


def _encoding(head: bytes, config: DataConfig) -> str:
    """Return the encoding of a file that begins with `head`. A byte-order mark wins over data.encoding."""
    detected = json.detect_encoding(head)
    if config.encoding == "utf-8" or detected in _MARKED:
        return detected
    return codecs.lookup(config.encoding).name


class LimitedExpansion(io.RawIOBase):
    """The output of a decompressor, with a limit on its ratio to the input over any stretch of the file.

    Where the output runs ahead of that ratio, more is read at once and held, until the ratio recovers or the
    file is refused. So the refusal does not wait for the tokenizer.
    """

    def __init__(self, name: object, expanded: IO[bytes], stored: IO[bytes], config: DataConfig) -> None:
        self._name, self._expanded, self._stored, self._config = name, expanded, stored, config
        self._chunks: deque[bytes] = deque()
        self._consumed, self._excess = 0, 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._chunks:
            while self._read_chunk() and self._excess > 0 and len(self._chunks) * _CHUNK <= 2 * ALLOWANCE:
                progress.tick()
        chunk = self._chunks.popleft() if self._chunks else b""
        size = min(len(buffer), len(chunk))
        buffer[:size] = chunk[:size]
        if size < len(chunk):
            self._chunks.appendleft(chunk[size:])
        return size

    def _read_chunk(self) -> bool:
        chunk = self._expanded.read(_CHUNK)
        if not chunk:
            return False
        self._chunks.append(chunk)
        ratio, consumed = self._config.max_expansion, self._stored.tell()
        self._excess = max(self._excess + len(chunk) - ratio * (consumed - self._consumed), 0)
        self._consumed = consumed
        if self._excess > max(ALLOWANCE, ratio * _LARGEST_READ):
            raise _too_compressed(self._name, self._config)
        return True


def check_expansion(name: object, expanded: int, stored: int, config: DataConfig) -> None:
    if expanded > ALLOWANCE + config.max_expansion * stored:
        raise _too_compressed(name, config)


def _too_compressed(name: object, config: DataConfig) -> UsageError:
    return UsageError(
        f"{name} expands to more than {config.max_expansion:g} times its size, which is the limit. "
        "If it really holds such repetitive data, raise data.max_expansion."
    )
