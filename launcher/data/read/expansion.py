"""Refusing compressed data that expand enormously, before time is spent on what they hold."""

import io
from collections import deque
from typing import IO, Any

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig

ALLOWANCE = 64 << 20  # bytes that any file may expand to, whatever its ratio

_CHUNK = 1 << 16
_LARGEST_READ = 1 << 18  # bytes that a decompressor takes from its file at once
_SMALLEST_RECORD = 8  # bytes that a table's row counts for, even if it is empty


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
        if not (chunk := self._expanded.read(_CHUNK)):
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


def check_parquet(name: object, metadata: Any, stored: int, config: DataConfig) -> None:
    """Check the sizes that a Parquet file states, before any of it is decompressed."""
    stated = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    check_expansion(name, max(stated, metadata.num_rows * _SMALLEST_RECORD), stored, config)


def _too_compressed(name: object, config: DataConfig) -> UsageError:
    return UsageError(
        f"{name} expands to more than {config.max_expansion:g} times its size, which is the limit. "
        "If it really holds such repetitive data, raise data.max_expansion."
    )
