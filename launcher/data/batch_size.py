"""Sizing the global batch to the data, for `train.min_epoch_steps`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from launcher.config.schema import Config
from launcher.data.opener import Opener, SourceSize
from launcher.data.order.readers import ReaderGroup


def with_batch(config: Config, measure: Callable[[Config], Sequence[SourceSize]]) -> Config:
    """Return the config with a global batch that gives an epoch `train.min_epoch_steps`, now cleared.

    `measure` opens the data of a config. It is called again if packing leaves too few sequences even for a
    batch of one, since the examples are then left unpacked.
    """
    wanted = config.train.min_epoch_steps
    if not wanted:
        return config
    config = replace(config, train=replace(config.train, min_epoch_steps=None))
    if config.data.streaming or config.train.batch_ramp:
        return config
    sizes = measure(config)
    is_packed_whole = config.data.packing == "auto" and all(size.packing == "fit" for size in sizes)
    if is_packed_whole and sum(size.rows for size in sizes) < wanted:
        config = replace(config, data=replace(config.data, packing="none"))
        sizes = measure(config)
    sequences = sum(size.rows for size in sizes)
    batch = min(config.train.global_batch, max(1, sequences // wanted))
    return replace(config, train=replace(config.train, global_batch=batch))


def as_a_run_would_size(config: Config, vocab_size: int | None) -> Config:
    """Return the config with the global batch that a new run would choose. Call it in a single process."""

    def measure(config: Config) -> Sequence[SourceSize]:
        opener = Opener(config, vocab_size, ReaderGroup())
        with closing(opener.corpus()):
            return opener.sizes

    return with_batch(config, measure)
