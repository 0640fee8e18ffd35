"""Where records come from. A source is a numbered set of shards, each of which is read on its own."""

import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import xxhash

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest, stamp
from launcher.data.read import formats
from launcher.data.read.decoding import can_split, open_text, record_limit, too_large, unreadable
from launcher.data.read.delimited import read_csv
from launcher.data.read.detection import check_named_columns, detect_format, detect_pairs
from launcher.data.read.expansion import check_expansion, check_parquet
from launcher.data.read.records import (
    BadRecord,
    Record,
    RecordFormat,
    RecordOrigin,
    size_of,
)
from launcher.data.read.suffixes import format_of, unpacked
from launcher.data.remote.files import RemoteFile

_MIB = 1 << 20
_TABLE_BATCH = 64  # rows
_STREAM_SEARCH = 10_000  # records of a stream, among which a named column must occur


class Source(Protocol):
    name: str

    @property
    def identity(self) -> str:
        """Changes when the content does, and not when it moves."""

    @property
    def size(self) -> int | None:
        """In bytes as stored, if that is known."""

    @property
    def shards(self) -> int: ...

    def read(self, shard: int) -> Iterator[Record]: ...


def read_all(source: Source) -> Iterator[Record]:
    for shard in range(source.shards):
        yield from ticking(source.read(shard))


def ticking(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        progress.tick()
        yield record


def read_origin(source: Source, number: int) -> Iterator[Record]:
    """The records that have one of `origin_names`."""
    if isinstance(source, Files):
        return ticking(source.read_file(source.files[number], None))
    return read_all(source)


def origin_names(source: Source) -> list[str]:
    """The names that its records' origins have."""
    if isinstance(source, Files):
        return list(map(str, source.files))
    return [source.name]


def format_of_rows(source: Source, config: DataConfig, pairs: bool = False) -> RecordFormat:
    """The first sound record decides. `pairs`: whether the objective takes preferences."""
    detect = detect_pairs if pairs else detect_format
    for record in read_all(source):
        if isinstance(record.value, dict | str):
            record_format = detect(record, config)
            searched = islice(read_all(source), _STREAM_SEARCH if config.streaming else None)
            check_named_columns(searched, config, source.name)
            return record_format
        if config.skip_bad_rows:
            continue
        if isinstance(record.value, BadRecord):
            raise record.refusal(record.value)
        raise record.refusal("this is not a row of named fields")
    raise UsageError(f"{source.name} is empty; name data that has at least one row.")


class Stdlib:
    """The language reference behind Python's `help()`, a topic to a document."""

    name = "Python's language reference"
    shards = 1

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        # Topics quote one another at length, which would leak the held-out part into training.
        seen: set[str] = set()
        self._texts = []
        for _, topic in sorted(topics.items()):
            paragraphs = [text for text in topic.split("\n\n") if text.strip() not in seen]
            seen.update(map(str.strip, paragraphs))
            if paragraphs:
                self._texts.append("\n\n".join(paragraphs))
        self.identity = digest(self._texts)
        self.size = sum(map(len, self._texts))

    def read(self, shard: int) -> Iterator[Record]:
        origin = RecordOrigin(self.name, "topic")
        return (Record(text, origin, number) for number, text in enumerate(self._texts, 1))


class Files:
    """Files here or at a URL. For a stream, those that can be read from the middle make many shards."""

    def __init__(self, name: str, files: Sequence[Path], config: DataConfig, cache: Cache) -> None:
        self.name = name
        self.files, self._config, self._cache = files, config, cache
        self._span = 4 * config.stream_block  # bytes
        self._part = max(config.stream_block // 64, 1) if config.streaming else 1 << 18  # characters

    @cached_property
    def identity(self) -> str:
        config, forms = self._config, list(map(format_of, self.files))
        quoting = config.quoting if "csv" in forms else None
        return digest(forms, hash_files(self.files, config, self._cache), quoting)

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def shards(self) -> int:
        return self._plan[-1][0]

    def read(self, shard: int) -> Iterator[Record]:
        at = bisect_right(self._plan, shard, key=lambda group: group[0])
        (first_shard, first_file), (end_shard, end_file) = self._plan[at - 1 : at + 1]
        if end_shard - first_shard > 1:
            yield from self.read_file(self.files[first_file], shard - first_shard)
            return
        for file in self.files[first_file:end_file]:
            yield from self.read_file(file, None)

    def read_file(self, file: Path, piece: int | None) -> Iterator[Record]:
        form = format_of(file)
        if form in ("parquet", "arrow"):
            yield from _read_table(file, piece, self._config)
            return
        span = None if piece is None else (piece * self._span, (piece + 1) * self._span)
        with open_text(file, self._config, span) as text:
            if form == "text":
                yield from formats.read_text(text, self._part)
            elif form == "csv":
                yield from read_csv(text)
            elif span or self._is_json_lines(file):
                yield from formats.read_json_lines(text)
            else:
                yield from formats.read_json_values(text)

    @cached_property
    def _plan(self) -> list[list[int]]:
        """The first shard and the first file of each group of files, and then the totals."""
        if not self._config.streaming:
            return [[0, 0], [1, len(self.files)]]
        key = [self.identity, self._span, self._config.text_unit, self._config.encoding]
        return self._cache.value("plans", key, self._group_files)

    def _group_files(self) -> list[list[int]]:
        """A group is one file of many shards, or small files that share one so as to fill a window."""
        plan, shards, room = [], 0, 0
        for index, file in enumerate(self.files):
            progress.tick()
            count, size = self._count_shards(file), file.stat().st_size
            if count > 1 or size >= room:
                plan.append([shards, index])
                shards += count
                room = self._span if count == 1 else 0
            room -= size
        return [*plan, [shards, len(self.files)]]

    def _count_shards(self, file: Path) -> int:
        form, size = format_of(file), file.stat().st_size
        if form == "parquet":
            import pyarrow.parquet

            try:
                with file.open("rb") as handle:
                    return max(pyarrow.parquet.read_metadata(handle).num_row_groups, 1)
            except (OSError, pyarrow.ArrowException) as error:
                raise unreadable(file, error) from None
        if size > self._span and self._is_in_lines(file) and can_split(file, self._config):
            return -(-size // self._span)
        return 1

    def _is_in_lines(self, file: Path) -> bool:
        """A quoted cell or a paragraph can hold a line end, so those files are read from the top."""
        if format_of(file) == "json":
            return self._is_json_lines(file)
        return format_of(file) == "text" and self._config.text_unit != "paragraph"

    def _is_json_lines(self, file: Path) -> bool:
        with open_text(file, self._config) as text:
            return formats.is_json_lines(text.read(4096))


def _read_table(file: Path, row_group: int | None, config: DataConfig) -> Iterator[Record]:
    import pyarrow

    origin = RecordOrigin(str(file), "row" if row_group is None else f"row group {row_group}, row")
    number = expanded = 0
    try:
        with file.open("rb") as handle:
            stored = file.stat().st_size
            for batch in _table_batches(file, handle, row_group, config):
                expanded += max(batch.nbytes, batch.num_rows)
                check_expansion(file, expanded, stored, config)
                suspect = batch.nbytes > record_limit(config)
                for fields in batch.to_pylist():
                    number += 1
                    if suspect and size_of(fields) > record_limit(config):
                        raise too_large(origin.at(number), config)
                    yield Record(fields, origin, number)
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(file, error) from None


def _table_batches(
    file: Path, handle: BufferedReader, row_group: int | None, config: DataConfig
) -> Iterator[Any]:
    import pyarrow.parquet

    if format_of(file) == "parquet":
        table = pyarrow.parquet.ParquetFile(handle, buffer_size=_MIB, pre_buffer=False)
        check_parquet(file, table.metadata, file.stat().st_size, config)
        groups = None if row_group is None else [row_group]
        return table.iter_batches(_TABLE_BATCH, groups, use_threads=False)
    if handle.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(handle)
        return map(table.get_batch, range(table.num_record_batches))
    return pyarrow.ipc.open_stream(handle)


def probe_expansion(file: Path, config: DataConfig) -> None:
    """Refuse a file that another library is about to unpack, if its sizes or its start are over the limit."""
    if format_of(file) in ("parquet", "arrow"):
        next(_read_table(file, None, config), None)
    elif unpacked(file) != file:
        with open_text(file, config) as text:
            text.skip(1 << 20)
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            stated = sum(member.file_size for member in archive.infolist())
        check_expansion(file, stated, file.stat().st_size, config)


def hash_files(files: Sequence[Path], config: DataConfig, cache: Cache) -> Any:
    """A hash of the content, which is read again only when a file's size or times change."""

    def hash_file(file: Path) -> tuple[int, str]:
        size = file.stat().st_size
        if isinstance(file, RemoteFile) and file.tag:
            return size, file.tag
        content = xxhash.xxh3_128()
        try:
            with file.open("rb") as handle:
                if not config.streaming or size <= 16 * _MIB:
                    while block := handle.read(_MIB):
                        content.update(block)
                        progress.tick()
                else:  # too large to read first: 65 samples stand for it
                    for sample in range(65):
                        handle.seek((size - 4096) * sample // 64)
                        content.update(handle.read(4096))
                        progress.tick()
            return size, content.hexdigest()
        except OSError as error:
            raise unreadable(file, error) from None

    return cache.value(
        "hashes", [stamp(files), config.streaming], lambda: digest(list(map(hash_file, files)))
    )
