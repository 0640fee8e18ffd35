"""A `datasets.Dataset` that the caller hands over, in place of the data that the config names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import xxhash

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.read.records import Record, RecordOrigin

if TYPE_CHECKING:  # it takes seconds to import
    from datasets import Dataset

# These stand for data.path and data.eval_path, in messages and in a checkpoint's data position.
TRAIN_NAME, EVAL_NAME = "<dataset>", "<eval_dataset>"

_HASH_BATCH = 1000  # rows


class GivenDataset:
    """The rows in the order that iterating gives them, as plain Python whatever the data set's format."""

    shards = 1
    size = None

    def __init__(self, name: str, dataset: "Dataset") -> None:
        _check(name.strip("<>"), dataset)
        if not dataset.format["output_all_columns"]:
            dataset = dataset.select_columns(dataset.format["columns"])
        self.name, self._dataset = name, dataset

    @cached_property
    def identity(self) -> str:
        """A hash of the rows. The data set's fingerprint can be random, and a caller can set it."""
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
    """The config with the names above as its paths."""
    if dataset is not None:
        if data.path or data.mix:
            raise UsageError(
                "Both `dataset` and the config name the training data; leave out data.path and data.mix."
            )
        if data.streaming:
            raise UsageError("A `dataset` is tokenised once into the cache; set data.streaming=false.")
        if data.eval_split and not data.eval_path:
            raise UsageError("A `dataset` has no splits; pass the held-out split as `eval_dataset`.")
        source = "files" if data.source == "stdlib" else data.source  # stdlib takes no path
        data = replace(data, source=source, path=TRAIN_NAME)
    if eval_dataset is not None:
        if data.eval_path or data.eval_split:
            raise UsageError(
                "Both `eval_dataset` and the config name the held-out data; "
                "leave out data.eval_path and data.eval_split."
            )
        data = replace(data, eval_path=EVAL_NAME)
    return data


def check_resume(position: dict[str, Any], data: DataConfig) -> None:
    """Refuse to go on without a Dataset that the run was given, unless other data are named for it."""
    stored = position["sources"][0]["keys"]
    if stored["path"] == TRAIN_NAME and data.source == "stdlib":
        raise UsageError(
            "This run trains on a Dataset, which a run directory does not store. Go on from Python, with "
            "`Trainer(config, dataset=...)`, or name a file of the same rows: "
            f"data=files data.path=FILE data.eval_fraction={stored['eval_fraction']}."
        )
    if stored["eval_path"] == EVAL_NAME and not (data.eval_path or data.eval_split):
        raise UsageError(
            "This run is scored on a Dataset, which a run directory does not store. Go on from Python, with "
            "`Trainer(config, eval_dataset=...)`, or name a file with data.eval_path=FILE."
        )


def check_evaluation(position: dict[str, Any], data: DataConfig) -> None:
    """Refuse to score a run on the config's data, when its held-out rows came from a Dataset."""
    stored = position["sources"][0]["keys"]
    lacks_train = stored["path"] == TRAIN_NAME and data.source == "stdlib"
    if (lacks_train or stored["eval_path"] == EVAL_NAME) and not (data.eval_path or data.eval_split):
        raise UsageError(
            "This run's held-out rows came from a Dataset, which a run directory does not store. "
            "Save rows to score, as with `dataset.to_json(FILE)`, and add data.eval_path=FILE."
        )


def _check(argument: str, dataset: Any) -> None:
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
            f"`{argument}` has a transform, which could give other rows on each rank and start. "
            "Apply it once, with `.with_format(None).map(transform, batched=True)`."
        )
