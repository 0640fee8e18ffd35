"""Opening the data of a run on all of its ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.opener import Corpus, Opener
from launcher.data.order.readers import GroupLink, ReaderGroup
from launcher.data.order.validation import HeldOut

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
    """`vocab_size` is the model's, if it has one. `position` is the checkpoint's, on a resume. Collective."""
    readers = _readers(config.data, world)
    opener = world.together(lambda: Opener(config, vocab_size, readers, dataset, eval_dataset))
    return _on_every_rank(world, opener, lambda: opener.corpus(position))


def open_held_out(
    config: Config,
    world: "World",
    vocab_size: int | None,
    dataset: "Dataset | None" = None,
    eval_dataset: "Dataset | None" = None,
    position: dict[str, Any] | None = None,
    max_length: int | None = None,
) -> HeldOut:
    """Open the validation data alone, which need no training data when they are named. Collective.

    With a `max_length`, the sequences are as long as the longest example needs, up to that.
    """
    opener = world.together(lambda: Opener(config, vocab_size, ReaderGroup(), dataset, eval_dataset))
    return _on_every_rank(world, opener, lambda: opener.held_out(position, max_length))


def _on_every_rank(world: "World", opener: Opener, work: Callable[[], T]) -> T:
    """The first rank of each node fills the cache and asks the servers, and the others find it done."""
    done: list[T] = []

    def take_turn(is_mine: bool) -> None:
        if is_mine:
            done.append(work())

    leads = world.rank % world.per_node == 0
    world.together(lambda: take_turn(leads))
    world.together(lambda: take_turn(not leads))
    # Each node may have its own copy of the files, and each rank has its own Dataset.
    first = world.on_main(lambda: opener.contents)

    def compare() -> None:
        for part, mine in opener.contents.items():
            if mine != first[part]:
                raise UsageError(
                    f"Rank {world.rank} reads other {part} data than rank 0. Give every node the same files "
                    "and the same tokenizer, and shuffle or split a Dataset with a fixed seed."
                )

    world.together(compare)
    return done[0]


def _readers(data: DataConfig, world: "World") -> ReaderGroup:
    if not data.streaming or world.size == 1:
        return ReaderGroup()
    link = GroupLink(world.new_host_group())  # the loader's thread does the exchange
    return ReaderGroup(world.rank, world.size, world.per_node, link)
