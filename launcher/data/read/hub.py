"""Datasets that the `datasets` library loads. It takes seconds to import, so that waits until one is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.common.errors import LauncherError, UsageError
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest
from launcher.data.cache.integrity import make_private
from launcher.data.read.decoding import record_limit, too_large, unreadable
from launcher.data.read.formats import open_parquet, parse_json_line, probe_expansion
from launcher.data.read.listing import visible_files
from launcher.data.read.records import Record, RecordOrigin
from launcher.data.read.sources import hash_files, ticking
from launcher.data.remote.repository import commit_of, dataset_name
from launcher.storage.remote import as_path
from launcher.storage.retries import retrying

_RECORDS_AT_ONCE = 64


class Hub:
    """One split of a hub dataset, of a folder laid out like one, or of a folder from `save_to_disk`."""

    def __init__(self, path: str, config: DataConfig, cache: Cache) -> None:
        self.name = f"{path} ({config.split})"
        self._path, self._config, self._cache = path, config, cache
        self._folder = Path(path).expanduser()
        self.is_local = self._folder.is_dir()
        self.commit = None if self.is_local else commit_of(config.pins, dataset_name(path), config.revision)

    @cached_property
    def identity(self) -> str:
        config, content = self._config, self._path
        if self.is_local:
            content = hash_files(visible_files(self._folder), config, self._cache)
        return digest(content, config.subset, config.split, self.commit or config.revision)

    @property
    def size(self) -> int | None:
        if self.is_local:
            return sum(file.stat().st_size for file in visible_files(self._folder))
        split = (self._dataset.info.splits or {}).get(self._config.split)
        return (split and split.num_bytes) or None

    @cached_property
    def shards(self) -> int:
        if not self._config.streaming:
            return 1
        if self.commit:  # so that the node's other ranks need not ask
            return self._cache.value("shards", self.identity, lambda: self._dataset.num_shards)
        return self._dataset.num_shards

    def read(self, shard: int, done: int = 0, offset: int | None = None) -> Iterator[Record]:
        """Yield a shard's records after the first `done`. `offset` is the next one's byte, if it is known."""
        origin = RecordOrigin(self.name, f"shard {shard}, row" if self.shards > 1 else "row")
        with self._explained():
            yield from self._from_file(shard, origin, done, offset) or self._from_top(shard, origin, done)

    def _from_file(
        self, shard: int, origin: RecordOrigin, done: int, offset: int | None
    ) -> Iterator[Record] | None:
        """Read a shard's file directly, which can skip ahead. Return None if only `datasets` can read it."""
        if self.is_local or not self._config.streaming:
            return None
        builder = self._builder
        urls = (builder.config.data_files or {}).get(self._config.split, [])
        options = [getattr(builder.config, key, None) for key in ("columns", "filters", "field")]
        if len(urls) != self.shards or any(option is not None for option in options):
            return None
        file = as_path(urls[shard])
        if builder.name == "parquet" and file.suffix == ".parquet":
            return _parquet_records(file, builder.info.features, self._config, origin, done)
        # `datasets` fills in a row's missing fields, which moves the blocks of a run that began with no pin.
        if builder.name == "json" and self.commit and (offset or _holds_json_lines(file, self._config)):
            return _json_records(file, self._config, origin, done, offset)
        return None

    def _from_top(self, shard: int, origin: RecordOrigin, done: int) -> Iterator[Record]:
        """Read a shard through `datasets`, which always begins at the first record."""
        dataset = self._dataset
        if self.shards > 1:
            dataset = dataset.shard(self.shards, shard)
        rows: Iterator[Record] | None = None

        def take() -> list[Record]:
            nonlocal rows
            going, rows = rows, None  # a failure ends an iterator, so the next attempt makes another
            if going is None:
                records = (Record(fields, origin, number) for number, fields in enumerate(dataset, 1))
                going = islice(ticking(records), done, None)
            batch = list(islice(going, _RECORDS_AT_ONCE))
            rows = going
            return batch

        while batch := retrying(f"the data set {self.name}", take):
            done += len(batch)
            yield from batch

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        def load() -> Any:
            if self._config.streaming:
                return self._builder.as_streaming_dataset(self._config.split)
            if self.is_local:  # `datasets` copies the files into its own cache
                make_private(Path(self._builder.cache_dir).parent)
            self._builder.download_and_prepare()
            return self._builder.as_dataset(self._config.split)

        with self._explained():
            if any((self._folder / name).exists() for name in ("state.json", "dataset_dict.json")):
                return self._split_of(datasets.load_from_disk(str(self._folder)))
            for file in visible_files(self._folder) if self.is_local else ():
                probe_expansion(file, self._config)
            return retrying(f"the data set {self.name}", load)

    @cached_property
    def _builder(self) -> Any:
        import datasets

        # Its own retries are silent for up to 20 minutes, in which the watchdog would end the run.
        for name in vars(datasets.config):
            if name.startswith("STREAMING_") and name.endswith(("_MAX_RETRIES", "_RETRY_INTERVAL")):
                setattr(datasets.config, name, 1)
        config, path = self._config, str(self._folder) if self.is_local else self._path

        def load() -> Any:
            builder = datasets.load_dataset_builder(
                path, config.subset, revision=self.commit or config.revision
            )
            # With the hub out of reach it takes the copy that it prepared last, of whatever commit.
            if self.commit and builder.name == "cache" and (config.streaming or builder.hash != self.commit):
                if datasets.config.HF_HUB_OFFLINE:
                    raise ValueError(f"its commit {self.commit} is not cached, and HF_HUB_OFFLINE is set")
                raise ConnectionError(f"the hub does not give the commit {self.commit}")
            return builder

        return retrying(f"the data set {self.name}", load)

    def _split_of(self, saved: Any) -> Any:
        if not isinstance(saved, dict):
            saved = {"train": saved}
        if self._config.split not in saved:
            raise ValueError(f"its splits are {', '.join(saved)}")
        dataset = saved[self._config.split].with_format(None)
        if self._config.streaming:
            return dataset.to_iterable_dataset(len(dataset.cache_files))
        return dataset

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LauncherError:
            raise
        except Exception as error:  # the hub, HTTP, Arrow and pandas each have their own
            reason = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
            raise UsageError(
                f"Cannot read the data set {self.name}: {reason}. Check data.path, data.subset and "
                "data.split; plain local files need data=files."
            ) from None


def _parquet_records(
    file: Path, features: Any, config: DataConfig, origin: RecordOrigin, done: int
) -> Iterator[Record] | None:
    """Read the rows after `done`, from their row group on. Return None if `datasets` would convert them."""
    import pyarrow

    table = open_parquet(file, file.open("rb"), config)
    if features and ("Json(" in repr(features) or not features.arrow_schema.equals(table.schema_arrow)):
        table.close(force=True)
        return None

    def read() -> Iterator[Record]:
        number = 0
        try:
            for group in range(table.num_row_groups):
                count = table.metadata.row_group(group).num_rows
                if number + count <= done:
                    number += count
                    continue
                for batch in table.iter_batches(_RECORDS_AT_ONCE, [group], use_threads=False):
                    for fields in batch.to_pylist():
                        number += 1
                        if number > done:
                            yield Record(fields, origin, number)
        except (OSError, pyarrow.ArrowException) as error:
            raise unreadable(file, error) from None
        finally:
            table.close(force=True)

    return read()


def _holds_json_lines(file: Path, config: DataConfig) -> bool:
    if file.suffix not in (".jsonl", ".ndjson", ".json"):
        return False
    with file.open("rb") as handle:
        if handle.peek().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return False
        return isinstance(parse_json_line(handle.readline(record_limit(config))), dict)


def _json_records(
    file: Path, config: DataConfig, origin: RecordOrigin, done: int, offset: int | None
) -> Iterator[Record]:
    """Yield the records after `done`, of which the first lies at the byte `offset` if that is known."""
    number = done if offset else 0
    with file.open("rb") as handle:
        at = handle.seek(offset or 0)
        while line := handle.readline(record_limit(config) + 1):
            if len(line) > record_limit(config):
                raise too_large(origin.at(number + 1), config)
            if line.strip():
                number += 1
                if number > done:
                    yield Record(parse_json_line(line), origin, number, offset=at)
            at += len(line)
