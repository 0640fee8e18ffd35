"""Files of token ids: .npy, a bare .bin, llm.c's .bin with its header, and Megatron's with its .idx."""

import logging
import math
import shutil
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from launcher.common.errors import UsageError
from launcher.data.cache import Cache, stamp
from launcher.data.cache.store import Entry, Recipe
from launcher.data.read.decoding import unreadable
from launcher.data.read.formats import unpacked

log = logging.getLogger(__name__)

_COPY_BYTES = 1 << 23  # bytes

_NPY_MAGIC = b"\x93NUMPY"

# 256 int32: the magic number, a version, the count of tokens, and zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}

# The magic, the version, the dtype's code, the count of sequences, and that of the documents' bounds.
# Then each sequence's length (int32), each one's byte offset (int64), and the bounds (int64).
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats

_SAMPLE_BYTES, _LEAST_SAMPLE_BYTES = 1 << 16, 128
_STEP = 1 << 20  # entries of an index at a time


@dataclass(frozen=True)
class Download:
    """A cached copy of a token file at a URL. Token files are read at random, so each node keeps one."""

    path: Path
    entry: Entry

    def check(self, start: int, stop: int) -> None:
        """Download the file again if these bytes of the copy are damaged."""
        if stop > start:
            self.entry.check(self.path.name, np.memmap(self.path, np.uint8, "r").data, start, stop)


def download(file: Path, cache: Cache) -> Download:
    """Copy a token file into the cache, with its Megatron index if it has one."""
    files = [file]
    if file.suffix == ".bin" and file.with_suffix(".idx").is_file():
        files.append(file.with_suffix(".idx"))

    def build(folder: Path) -> None:
        for remote in files:
            log.info("Downloading %s", remote)
            with remote.open("rb") as source, (folder / remote.name).open("wb") as target:
                shutil.copyfileobj(source, target, _COPY_BYTES)

    entry = cache.entry("downloads", stamp(files), Recipe(build, str(file), large=[file.name]))
    copy = Download(entry.folder / file.name, entry)
    copy.check(0, min(file.stat().st_size, 1))  # its header is read before any token
    return copy


@dataclass(frozen=True)
class TokenFiles:
    """A source of token files. It has no records, since its ids are trained on as they are."""

    name: str
    paths: list[Path]
    downloads: dict[Path, Download] = field(default_factory=dict)  # the paths that are copies in the cache


@dataclass(frozen=True)
class TokenFile:
    """The layout of one token file."""

    path: Path
    dtype: np.dtype[Any]
    length: int  # in tokens
    offset: int = 0  # of the first, in bytes
    row_length: int | None = None  # of a 2-D array
    index: Path | None = None
    is_guess: bool = False  # the dtype, which neither the file nor the config states

    def byte_of(self, token: int) -> int:
        return self.offset + min(max(token, 0), self.length) * self.dtype.itemsize

    def map(self) -> NDArray[Any]:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.length,)))
        except (OSError, ValueError) as error:
            raise unreadable(self.path, error) from None


def open_token_file(path: Path, dtype: str | None) -> TokenFile:
    """Find a token file's layout from its header and a sample. `dtype` is for a file that states none."""
    if unpacked(path) != path:
        raise UsageError(f"{path} is compressed, and token files are mapped as they lie. Unpack it.")
    try:
        size = path.stat().st_size
        if path.suffix == ".bin" and path.with_suffix(".idx").exists():
            return _open_indexed(path, size)
        with path.open("rb") as file:
            head = file.read(_SAMPLE_BYTES)
            if head.startswith(_NPY_MAGIC):
                return _open_npy(path, file, size)
            _check_is_ids(path, file, head)
    except OSError as error:
        raise unreadable(path, error) from None
    magic = int.from_bytes(head[:4], "little")
    if magic in _LLMC_DTYPES:
        length = int.from_bytes(head[8:12], "little")
        return _whole(TokenFile(path, np.dtype(_LLMC_DTYPES[magic]), length, _LLMC_HEADER_BYTES), size)
    return _open_bare(path, head, size, dtype)


def indexed_starts(file: TokenFile) -> Iterator[NDArray[np.int64]]:
    """Yield the token offsets at which the documents of a Megatron index begin, in chunks."""
    assert file.index
    _, lengths, offsets, bounds = _read_index(file.index)
    end = 0
    for at in range(0, len(lengths), _STEP):
        sizes = lengths[at : at + _STEP].astype(np.int64) * file.dtype.itemsize
        ends = end + np.cumsum(sizes)
        if (sizes < 0).any() or not np.array_equal(ends - sizes, offsets[at : at + _STEP]):
            raise _damaged(file.index, "its sequences do not follow one another")
        end = int(ends[-1])
    for at in range(0, len(bounds), _STEP):
        firsts = bounds[max(at - 1, 0) : at + _STEP]
        if firsts[0] < 0 or firsts[-1] > len(lengths) or (np.diff(firsts) < 0).any():
            raise _damaged(file.index, "its documents are out of order")
        yield offsets[firsts[firsts < len(lengths)]] // file.dtype.itemsize


def _open_npy(path: Path, file: BinaryIO, size: int) -> TokenFile:
    file.seek(0)
    read_header = np.lib.format.read_array_header_2_0
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        shape, is_fortran, dtype = read_header(file)
    except Exception as error:  # the header is Python source, so the tokenizer and the parser have their own
        raise unreadable(path, error) from None
    if dtype.hasobject:
        raise _pickled(path)
    if dtype.kind not in "iu":
        raise UsageError(
            f"{path} holds {dtype} values, and token ids are whole numbers. If these are ids, save them "
            'again with `numpy.save(FILE, ids.astype("int32"))`.'
        )
    sides = [side for side in shape if side != 1]
    if len(sides) > 2 or (len(sides) == 2 and is_fortran):
        raise UsageError(
            f"{path} has the shape {shape}{' in Fortran order' * is_fortran}, and ids are read as one run or "
            "row by row. Save them with `numpy.save(FILE, ids.reshape(-1, ids.shape[-1]).copy())`."
        )
    row_length = sides[1] if len(sides) == 2 else None
    return _whole(TokenFile(path, dtype, math.prod(shape), file.tell(), row_length), size)


def _open_indexed(path: Path, size: int) -> TokenFile:
    index = path.with_suffix(".idx")
    dtype, lengths, offsets, _ = _read_index(index)
    length = 0
    if len(lengths):
        length = int(offsets[-1]) // dtype.itemsize + int(lengths[-1])
    return _whole(TokenFile(path, dtype, length, index=index), size)


def _read_index(path: Path) -> tuple[np.dtype[Any], NDArray[Any], NDArray[Any], NDArray[Any]]:
    with path.open("rb") as file:
        header = file.read(_INDEX_HEADER.size)
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack(header.ljust(_INDEX_HEADER.size, b"\xff"))
    if (magic, version) != (_INDEX_MAGIC, 1) or code not in _INDEX_DTYPES:
        raise _damaged(path, "it is not Megatron's index of whole numbers (MMIDIDX, version 1)")
    cuts = [
        _INDEX_HEADER.size + cut for cut in (0, 4 * sequences, 12 * sequences, 12 * sequences + 8 * bounds)
    ]
    if path.stat().st_size < cuts[-1]:
        raise _damaged(path, "it is cut short")
    _, lengths, offsets, firsts, _ = np.split(np.asarray(np.memmap(path, np.uint8, "r")), cuts)
    return np.dtype(_INDEX_DTYPES[code]), lengths.view("<i4"), offsets.view("<i8"), firsts.view("<i8")


def _open_bare(path: Path, head: bytes, size: int, stated: str | None) -> TokenFile:
    likely = _likely_dtype(head, stated)
    if stated is None and head and path.suffix.lower() == ".npy":
        raise UsageError(
            f"{path} lacks the header of a .npy file. If it holds bare ids, as `tofile` and `numpy.memmap` "
            f"write them, name their type: data.token_dtype={likely}."
        )
    dtype = np.dtype(stated or likely).newbyteorder("<")
    if dtype.itemsize != np.dtype(likely).itemsize:
        first = ", ".join(map(str, np.frombuffer(head, dtype, 6).tolist()))
        raise UsageError(
            f"{path} does not look like {stated} ids: read so, it begins {first}. Set "
            f"data.token_dtype={likely}; or, if those are its ids, save them with `numpy.save`."
        )
    if size % dtype.itemsize:
        raise UsageError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} ids. "
            "Copy it again if it is cut short, or correct data.token_dtype."
        )
    return TokenFile(path, dtype, size // dtype.itemsize, is_guess=stated is None and size > 0)


def _likely_dtype(head: bytes, stated: str | None) -> str:
    """Guess the dtype of bare ids from a sample.

    Ids that are read at half their width alternate with their upper halves, which are nearly all zero.
    """

    def alternates(dtype: str, most: int) -> bool:
        pairs = np.frombuffer(head[: len(head) // 8 * 8], dtype).reshape(-1, 2)
        lower, upper = np.quantile(pairs, 0.9, axis=0)
        return bool(upper <= most and lower > 16 * upper)

    if len(head) - head.count(0) < _LEAST_SAMPLE_BYTES / 8 or len(head) < _LEAST_SAMPLE_BYTES:
        return stated or "uint16"
    if alternates("<u4", 0):
        return "int64"
    if alternates("<u2", 63):  # ids up to four million
        return "uint32"
    if stated == "uint8" and not alternates("u1", 1):
        return "uint8"
    # Mostly padding says nothing of the width.
    if stated and not np.quantile(np.frombuffer(head[: len(head) // 2 * 2], "<u2"), 0.9):
        return stated
    return "uint16"


def _check_is_ids(path: Path, file: BinaryIO, head: bytes) -> None:
    """Refuse an archive, a pickle or a Git LFS pointer that is named .bin or .npy."""
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the data. Fetch them with `git lfs pull`.")
    if head.startswith(b"PK\x03\x04") and zipfile.is_zipfile(file):
        raise UsageError(
            f"{path} is an archive, as `torch.save` and `numpy.savez` write. "
            "Load it, and save the ids alone with `numpy.save`."
        )
    if head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0")):
        raise UsageError(f"{path} is compressed, and token files are mapped as they lie. Unpack it.")
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        file.seek(-1, 2)
        if file.read() == b".":
            raise _pickled(path)


def _whole(file: TokenFile, size: int) -> TokenFile:
    """Return the file, after checking that it has the size that its header or index states."""
    expected = file.offset + file.length * file.dtype.itemsize
    if size != expected:
        raise UsageError(
            f"{file.path} has {size:,} bytes, and {file.index or 'its header'} says {expected:,}. "
            "It is cut short or was added to; copy or write it again."
        )
    return file


def _pickled(path: Path) -> UsageError:
    return UsageError(
        f"{path} holds pickled Python objects, which are never loaded since they can run code. "
        "Save the documents end to end, with `numpy.save(FILE, numpy.concatenate(documents))`."
    )


def _damaged(index: Path, fault: str) -> UsageError:
    return UsageError(
        f"Cannot use {index}: {fault}. Copy it again; or move it away and set data.token_dtype, "
        "so that the end token tells the documents."
    )
