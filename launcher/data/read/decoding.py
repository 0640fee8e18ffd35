"""From a file's bytes to its text: compression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from launcher.config.data import DataConfig
from launcher.data.read.records import Origin
from launcher.errors import UsageError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# By content and not by name: a download is often unpacked, or packed, under the name it had.
_DECOMPRESSORS: dict[tuple[bytes, ...], Any] = {
    (b"\x1f\x8b",): gzip.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): lambda file: io.BufferedReader(_Zstd(file)),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class Text:
    """Decoded text with \\n for every line end, which knows the line it has reached."""

    def __init__(self, stream: IO[str], origin: Origin, config: DataConfig, ends_file: bool) -> None:
        self._stream = stream
        self.origin = origin
        self.config = config
        self.ends_file = ends_file
        self.line = 1

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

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
    """The whole file or, of one that `can_split`, the lines that begin in a span of its bytes."""
    try:
        with path.open("rb") as file:
            if span is None:
                origin, binary = Origin(str(path)), _decompressed(file)
            else:
                start, stop = (_next_line(file, offset, config) for offset in span)
                file.seek(start)
                origin = Origin(str(path), offset=start)
                binary = io.BufferedReader(io.BytesIO(file.read(stop - start)))
            encoding = "utf-8" if origin.offset else _encoding(binary.peek(4096)[:4096], config)
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as stream:
                yield Text(stream, origin, config, ends_file=span is None or stop >= path.stat().st_size)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise unreadable(path, error) from None


def unreadable(path: object, error: Exception) -> UsageError:
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    return UsageError(f"Cannot read {path}: {reason}. Check that the file is whole and readable.")


def can_split(head: bytes, config: DataConfig) -> bool:
    """Whether a file that begins so is plain UTF-8 in lines, which can be read from the middle."""
    plain = not any(head.startswith(magic) for magic in _DECOMPRESSORS)
    return plain and b"\n" in head and _encoding(head[:4096], config) in ("utf-8", "utf-8-sig")


def _next_line(file: IO[bytes], offset: int, config: DataConfig) -> int:
    if offset == 0:
        return 0
    file.seek(offset - 1)
    if len(file.readline(record_limit(config) + 1)) > record_limit(config):
        raise too_large(Origin(file.name, offset=offset).at(1), config)
    return file.tell()


def _decompressed(file: io.BufferedReader) -> Any:
    head = file.peek(16)
    if head.startswith(b"PK\x03\x04"):
        raise UsageError(f"{file.name} is a zip archive or a workbook. Unpack it, or save it as CSV.")
    return next((unpack(file) for magic, unpack in _DECOMPRESSORS.items() if head.startswith(magic)), file)


def _encoding(head: bytes, config: DataConfig) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if config.encoding == "utf-8":
        # UTF-16 with no mark: the high byte of every ASCII character is zero.
        for encoding, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
            if high.count(0) > len(high) / 2:
                return encoding
    return codecs.lookup(config.encoding).name


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a whole one, and says nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._chunks = self._decompress(file)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size

    @staticmethod
    def _decompress(file: IO[bytes]) -> Iterator[bytes]:
        data = b""
        while data := data or file.read(4096):
            frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            yield frame.decompress(data)
            while not frame.eof:
                if not (data := file.read(4096)):
                    raise EOFError("the compressed data end too early")
                yield frame.decompress(data)
            data = frame.unused_data
