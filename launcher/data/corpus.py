"""Opening the data of a run on all of its ranks, and sizing the global batch to them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.builder import Corpus, DatasetBuilder, SourceSize
from launcher.data.order.stream import GroupLink, ReaderGroup
from launcher.data.order.validation import Validation

if TYPE_CHECKING:  # reading data needs no torch
    from datasets import Dataset

    from launcher.parallel.world import World

T = TypeVar("T")


def open_corpus(
    config: Config,
    world: "World",
    vocab_size: int | None,
    dataset: "Dataset | None" = None,
    eval_dataset: "Dataset | None" = None,
    position: dict[str, Any] | None = None,
) -> Corpus:
    """Open the training and validation data on every rank. Collective.

    `vocab_size` is the model's, if it has one. `position` is the checkpoint's, on a resume.
    """
    readers = _readers(config.data, world)
    opener = world.run_and_sync_errors(
        lambda: DatasetBuilder(config, vocab_size, readers, dataset, eval_dataset)
    )
    return _on_every_rank(world, opener, lambda: opener.corpus(position))


def open_validation(
    config: Config,
    world: "World",
    vocab_size: int | None,
    dataset: "Dataset | None" = None,
    eval_dataset: "Dataset | None" = None,
    position: dict[str, Any] | None = None,
    max_length: int | None = None,
) -> Validation:
    """Open the validation data alone, which need no training data when they are named. Collective.

    With a `max_length`, the sequences are as long as the longest example needs, up to that.
    """
    opener = world.run_and_sync_errors(
        lambda: DatasetBuilder(config, vocab_size, ReaderGroup(), dataset, eval_dataset)
    )
    return _on_every_rank(world, opener, lambda: opener.validation(position, max_length))


def _on_every_rank(world: "World", opener: DatasetBuilder, work: Callable[[], T]) -> T:
    """Do `work` on every rank, and check that all have opened the same data.

    The first rank of each node goes first, so that the others find the cache filled and the downloads done.
    """
    done: list[T] = []

    def take_turn(is_mine: bool) -> None:
        if is_mine:
            done.append(work())

    leads = world.rank % world.per_node == 0
    world.run_and_sync_errors(lambda: take_turn(leads))
    world.run_and_sync_errors(lambda: take_turn(not leads))
    # Each node may have its own copy of the files, and each rank has its own Dataset.
    first = world.run_on_rank0(lambda: opener.contents)

    def compare() -> None:
        for part, mine in opener.contents.items():
            if mine != first[part]:
                raise UsageError(
                    f"Rank {world.rank} reads other {part} data than rank 0. Give every node the same files "
                    "and the same tokenizer, and shuffle or split a Dataset with a fixed seed."
                )

    world.run_and_sync_errors(compare)
    return done[0]


def _readers(data: DataConfig, world: "World") -> ReaderGroup:
    if not data.streaming or world.size == 1:
        return ReaderGroup()
    link = GroupLink(world.new_host_group())  # the loader's thread does the exchange
    return ReaderGroup(world.rank, world.size, world.per_node, link)


def with_batch(config: Config, measure: Callable[[Config], Sequence[SourceSize]]) -> Config:
    """Return the config with a global batch small enough that an epoch has `train.min_epoch_steps` steps.

    That key is cleared. `measure` opens the data of a config. It is called again if packing leaves too few
    sequences even for a batch of one, since the examples are then left unpacked.
    """
    wanted = config.train.min_epoch_steps
    if not wanted:
        return config
    config = replace(config, train=replace(config.train, min_epoch_steps=None))
    if config.data.streaming or config.train.batch_ramp:
        return config
    sizes = measure(config)
    is_packed_whole = config.data.packing == "auto" and all(size.packing == "fit" for size in sizes)
    if is_packed_whole and sum(size.sequences for size in sizes) < wanted:
        config = replace(config, data=replace(config.data, packing="none"))
        sizes = measure(config)
    sequences = sum(size.sequences for size in sizes)
    batch = min(config.train.global_batch, max(1, sequences // wanted))
    return replace(config, train=replace(config.train, global_batch=batch))


def size_batch_like_a_run(config: Config, vocab_size: int | None) -> Config:
    """Return the config with the global batch that a new run would choose. Call it in a single process."""

    def measure(config: Config) -> Sequence[SourceSize]:
        opener = DatasetBuilder(config, vocab_size, ReaderGroup())
        with closing(opener.corpus()):
            return opener.sizes

    return with_batch(config, measure)
