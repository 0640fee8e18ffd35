"""Sources of records: files, the demo's text, and a Dataset that the caller passes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import xxhash

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest, stamp
from launcher.data.read import formats
from launcher.data.read.decoding import can_split, open_text, unreadable
from launcher.data.read.delimited import read_csv
from launcher.data.read.fields import check_named_columns, detect_format, detect_pairs
from launcher.data.read.formats import format_of, read_table
from launcher.data.read.records import (
    BadRecord,
    Record,
    RecordFormat,
    RecordOrigin,
)
from launcher.storage.remote import RemoteFile

_MIB = 1 << 20
_STREAM_SEARCH = 10_000  # records of a stream, among which a named column must occur

# These stand for data.path and data.eval_path, in messages and in a checkpoint's data position.
TRAIN_NAME, EVAL_NAME = "<dataset>", "<eval_dataset>"

_HASH_BATCH = 1000  # rows


class Source(Protocol):
    """A numbered set of shards of records, each of which can be read on its own."""

    name: str

    @property
    def identity(self) -> str:
        """A hash that changes when the content does, and not when it moves."""

    @property
    def size(self) -> int | None:
        """The stored size in bytes, if it is known."""

    @property
    def shards(self) -> int: ...

    def read(self, shard: int) -> Iterator[Record]: ...


def read_all(source: Source) -> Iterator[Record]:
    for shard in range(source.shards):
        yield from ticking(source.read(shard))


def ticking(records: Iterator[Record]) -> Iterator[Record]:
    """Yield the records, and show the watchdog progress for each."""
    for record in records:
        progress.tick()
        yield record


def read_origin(source: Source, number: int) -> Iterator[Record]:
    """Yield the records of the origin that has this index in `origin_names`."""
    if isinstance(source, Files):
        return ticking(source.read_file(source.files[number], None))
    return read_all(source)


def origin_names(source: Source) -> list[str]:
    """Return the names of a source's files, or its own name if it has none."""
    if isinstance(source, Files):
        return list(map(str, source.files))
    return [source.name]


def detect_source_format(source: Source, config: DataConfig, pairs: bool = False) -> RecordFormat:
    """Detect a source's format from its first valid record. With `pairs`, look for preference pairs."""
    return (detect_pairs if pairs else detect_format)(first_record(source, config), config)


def first_record(source: Source, config: DataConfig) -> Record:
    """Return a source's first valid record, and refuse a name in data.columns that no record has."""
    for record in read_all(source):
        if isinstance(record.value, dict | str):
            searched = islice(read_all(source), _STREAM_SEARCH if config.streaming else None)
            check_named_columns(searched, config, source.name)
            return record
        if config.skip_bad_rows:
            continue
        if isinstance(record.value, BadRecord):
            raise record.refusal(record.value)
        raise record.refusal("this is not a record of named fields")
    raise UsageError(f"{source.name} is empty; name data that has at least one example.")


class Stdlib:
    """The demo's data: the language reference behind Python's `help()`, with one document for each topic."""

    name = "Python's language reference"
    shards = 1

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        # Topics quote one another at length, which would leak the validation part into training.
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
    """Local or remote files. In a stream, a file that can be read from the middle makes many shards."""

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
        """Yield the records of a file, or only of its shard number `piece`."""
        form = format_of(file)
        if form in ("parquet", "arrow"):
            yield from read_table(file, piece, self._config)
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
        """The first shard and the first file of each group of files, followed by the totals."""
        if not self._config.streaming:
            return [[0, 0], [1, len(self.files)]]
        key = [self.identity, self._span, self._config.text_unit, self._config.encoding]
        return self._cache.value("plans", key, self._group_files)

    def _group_files(self) -> list[list[int]]:
        """Group the files into shards: a large file makes many, and small files share one."""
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
            return math.ceil(size / self._span)
        return 1

    def _is_in_lines(self, file: Path) -> bool:
        """Return True if a file can be cut at any line end. A CSV cell or a paragraph can span lines."""
        if format_of(file) == "json":
            return self._is_json_lines(file)
        return format_of(file) == "text" and self._config.text_unit != "paragraph"

    def _is_json_lines(self, file: Path) -> bool:
        with open_text(file, self._config) as text:
            return formats.is_json_lines(text.read(4096))


def hash_files(files: Sequence[Path], config: DataConfig, cache: Cache) -> Any:
    """Return a hash of the files' content, which is cached until a file's size or times change."""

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


if TYPE_CHECKING:  # it takes seconds to import
    from datasets import Dataset


class GivenDataset:
    """A `datasets.Dataset` that the caller passes. Its rows are read as plain Python, whatever its format."""

    shards = 1
    size = None

    def __init__(self, name: str, dataset: "Dataset") -> None:
        _check_dataset(name.strip("<>"), dataset)
        if not dataset.format["output_all_columns"]:
            dataset = dataset.select_columns(dataset.format["columns"])
        self.name, self._dataset = name, dataset

    @cached_property
    def identity(self) -> str:
        """A hash of the rows. The dataset's own fingerprint can be random, and a caller can set it."""
        import pyarrow

        content = xxhash.xxh3_128(repr(self._dataset.features).encode())
        for table in self._dataset.with_format("arrow").iter(_HASH_BATCH):
            rows, sink = table.replace_schema_metadata().combine_chunks(), pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_table(rows)
            content.update(sink.getvalue())
            progress.tick()
        return content.hexdigest()

    def read(self, shard: int) -> Iterator[Record]:
        origin = RecordOrigin(self.name, "row")
        for index, fields in enumerate(self._dataset.with_format(None)):
            yield Record(fields, origin, index)  # from 0, so that a message's row is dataset[row]


def naming_given(data: DataConfig, dataset: "Dataset | None", eval_dataset: "Dataset | None") -> DataConfig:
    """Return the config with stand-in paths for the given Datasets, and refuse conflicting keys."""
    if dataset is not None:
        if data.path or data.mix:
            raise UsageError(
                "Both `dataset` and the config name the training data; leave out data.path and data.mix."
            )
        if data.streaming:
            raise UsageError("A `dataset` is tokenised once into the cache; set data.streaming=false.")
        if data.eval_split and not data.eval_path:
            raise UsageError("A `dataset` has no splits; pass the validation split as `eval_dataset`.")
        source = "files" if data.source == "stdlib" else data.source  # stdlib takes no path
        data = replace(data, source=source, path=TRAIN_NAME)
    if eval_dataset is not None:
        if data.eval_path or data.eval_split:
            raise UsageError(
                "Both `eval_dataset` and the config name the validation data; "
                "leave out data.eval_path and data.eval_split."
            )
        data = replace(data, eval_path=EVAL_NAME)
    return data


def check_resume(position: dict[str, Any], data: DataConfig) -> None:
    """Refuse to resume a run that was given a Dataset, unless it is given again or other data are named."""
    stored = position["sources"][0]["keys"]
    if stored["path"] == TRAIN_NAME and data.source == "stdlib":
        raise UsageError(
            "This run trains on a Dataset, which a run directory does not store. Resume from Python, with "
            "`Trainer(config, dataset=...)`, or name a file of the same examples: "
            f"data=files data.path=FILE data.eval_fraction={stored['eval_fraction']}."
        )
    if stored["eval_path"] == EVAL_NAME and not (data.eval_path or data.eval_split):
        raise UsageError(
            "This run is scored on a Dataset, which a run directory does not store. Resume from Python, with "
            "`Trainer(config, eval_dataset=...)`, or name a file with data.eval_path=FILE."
        )


def check_evaluation(position: dict[str, Any], data: DataConfig) -> None:
    """Refuse to score a run whose validation data came from a Dataset, unless others are named."""
    stored = position["sources"][0]["keys"]
    lacks_train = stored["path"] == TRAIN_NAME and data.source == "stdlib"
    if (lacks_train or stored["eval_path"] == EVAL_NAME) and not (data.eval_path or data.eval_split):
        raise UsageError(
            "This run's validation data came from a Dataset, which a run directory does not store. "
            "Save the examples to score, as with `dataset.to_json(FILE)`, and add data.eval_path=FILE."
        )


def _check_dataset(argument: str, dataset: Any) -> None:
    import datasets

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UsageError(
            f"`{argument}` has the splits {', '.join(map(str, dataset))}; "
            f"pass one of them, as in {argument}=splits[NAME]."
        )
    if isinstance(dataset, datasets.IterableDataset):
        raise UsageError(
            f"`{argument}` is an IterableDataset, whose place cannot be resumed on other ranks. Load it "
            "without streaming=True, or stream it by name: data=hub data.path=NAME data.streaming=true."
        )
    if not isinstance(dataset, datasets.Dataset):
        raise UsageError(
            f"`{argument}` is a {type(dataset).__name__}; pass a datasets.Dataset, "
            "such as `Dataset.from_list(rows)`."
        )
    if dataset.format["type"] == "custom":
        raise UsageError(
            f"`{argument}` has a transform, which could give other examples on each rank and launch. "
            "Apply it once, with `.with_format(None).map(transform, batched=True)`."
        )
