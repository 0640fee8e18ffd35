"""Data sets as `datasets` loads them. It takes seconds to import, so it is left alone until one is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest
from launcher.data.read.records import Origin, Record
from launcher.data.read.sources import hash_files, visible_files
from launcher.errors import UsageError


class Hub:
    """One split of a hub name, of a folder laid out like a hub repository, or of one from `save_to_disk`."""

    def __init__(self, path: str, config: DataConfig, cache: Cache) -> None:
        self.name = f"{path} ({config.split})"
        self._path, self._config, self._cache = path, config, cache
        self._folder = folder if (folder := Path(path).expanduser()).is_dir() else None

    @cached_property
    def identity(self) -> str:
        config = self._config
        content = hash_files(visible_files(self._folder), config, self._cache) if self._folder else self._path
        return digest(content, config.subset, config.split, config.revision)

    @property
    def size(self) -> int | None:
        if self._folder:
            return sum(file.stat().st_size for file in visible_files(self._folder))
        split = (self._dataset.info.splits or {}).get(self._config.split)
        return (split and split.num_bytes) or None

    @property
    def shards(self) -> int:
        return self._dataset.num_shards if self._config.streaming else 1

    def read(self, shard: int) -> Iterator[Record]:
        dataset, origin = self._dataset, Origin(self.name, "row")
        if self.shards > 1:
            dataset, origin = dataset.shard(self.shards, shard), Origin(self.name, f"shard {shard}, row")
        with self._explained():
            for number, fields in enumerate(dataset, 1):
                yield Record(fields, origin, number)

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        config, folder = self._config, self._folder
        with self._explained():
            if not (folder and any((folder / name).exists() for name in ("state.json", "dataset_dict.json"))):
                return datasets.load_dataset(
                    str(folder or self._path),
                    config.subset,
                    split=config.split,
                    revision=config.revision,
                    streaming=config.streaming,
                )
            saved = datasets.load_from_disk(str(folder))
            splits = saved if isinstance(saved, dict) else {"train": saved}
            if config.split not in splits:
                raise ValueError(f"its splits are {', '.join(splits)}")
            dataset = splits[config.split].with_format(None)
            return dataset.to_iterable_dataset(len(dataset.cache_files)) if config.streaming else dataset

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
