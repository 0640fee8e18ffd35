"""Sizing the global batch to the data, for `train.min_epoch_steps`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.config.schema import Config
from launcher.data.opener import SourceSize
from launcher.train.length import epoch_rows


def with_batch(config: Config, measure: Callable[[Config], Sequence[SourceSize]]) -> Config:
    """Return the config with a global batch that gives an epoch enough steps, and without that request.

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
    if is_packed_whole and (epoch_rows(config, sizes) or 0) < wanted:
        config = replace(config, data=replace(config.data, packing="none"))
        sizes = measure(config)
    sequences = epoch_rows(config, sizes) or 0
    batch = min(config.train.global_batch, max(1, sequences // wanted))
    return replace(config, train=replace(config.train, global_batch=batch))
