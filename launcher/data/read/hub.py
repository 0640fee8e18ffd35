"""Data sets as `datasets` loads them. It takes seconds to import, so it is left alone until one is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest
from launcher.data.read.listing import visible_files
from launcher.data.read.records import Record, RecordOrigin
from launcher.data.read.sources import hash_files
from launcher.errors import UsageError


class Hub:
    """One split of a hub name, of a folder laid out like a hub repository, or of one from `save_to_disk`."""

    def __init__(self, path: str, config: DataConfig, cache: Cache) -> None:
        self.name = f"{path} ({config.split})"
        self._path, self._config, self._cache = path, config, cache
        self._folder = Path(path).expanduser()
        self._is_local = self._folder.is_dir()

    @cached_property
    def identity(self) -> str:
        config, content = self._config, self._path
        if self._is_local:
            content = hash_files(visible_files(self._folder), config, self._cache)
        return digest(content, config.subset, config.split, config.revision)

    @property
    def size(self) -> int | None:
        if self._is_local:
            return sum(file.stat().st_size for file in visible_files(self._folder))
        split = (self._dataset.info.splits or {}).get(self._config.split)
        return (split and split.num_bytes) or None

    @property
    def shards(self) -> int:
        return self._dataset.num_shards if self._config.streaming else 1

    def read(self, shard: int) -> Iterator[Record]:
        dataset, origin = self._dataset, RecordOrigin(self.name, "row")
        if self.shards > 1:
            dataset = dataset.shard(self.shards, shard)
            origin = RecordOrigin(self.name, f"shard {shard}, row")
        with self._explained():
            for number, fields in enumerate(dataset, 1):
                yield Record(fields, origin, number)

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        config, folder = self._config, self._folder
        with self._explained():
            if any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
                return self._split_of(datasets.load_from_disk(str(folder)))
            return datasets.load_dataset(
                str(folder) if self._is_local else self._path,
                config.subset,
                split=config.split,
                revision=config.revision,
                streaming=config.streaming,
            )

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
        except Exception as error:  # the hub, HTTP, Arrow and pandas each have their own
            reason = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
            raise UsageError(
                f"Cannot read the data set {self.name}: {reason}. Check data.path, data.subset and "
                "data.split; plain local files need data=files."
            ) from None
