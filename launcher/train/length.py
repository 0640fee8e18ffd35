"""A run's length in steps, tokens and epochs. An epoch is as many rows as all its sources hold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from launcher.checkpoint.state import Checkpoint
from launcher.config.schema import Config
from launcher.data.corpus import SourceSize
from launcher.errors import UsageError
from launcher.messages import counted


def epoch_rows(config: Config, sizes: Sequence[SourceSize]) -> int | None:
    """None if a source is a stream, which has no size."""
    if len(sizes) < len(config.data.parts()):
        return None
    return sum(size.rows for size in sizes)


def with_steps(config: Config, sizes: Sequence[SourceSize], checkpoint: Checkpoint | None) -> Config:
    """With the `train.steps` that `train.epochs` or `train.tokens` come to."""
    train = config.train
    if train.tokens:
        rows = Fraction(train.tokens, train.seq_len)
    elif train.epochs:
        rows = Fraction(str(train.epochs)) * sum(size.rows for size in sizes)
    else:
        return config
    steps = math.ceil(rows / train.global_batch)
    if checkpoint and checkpoint.progress.step > steps:
        raise UsageError(
            f"{_stated(config)} makes {counted(steps, 'step')}, "
            f"and {checkpoint.path} is at step {checkpoint.progress.step}; raise it."
        )
    return replace(config, train=replace(train, steps=steps))


def describe_length(config: Config, sizes: Sequence[SourceSize]) -> list[str]:
    train = config.train
    rows = train.steps * train.global_batch
    line = f"Length: {counted(train.steps, 'step')}, {counted(rows * train.seq_len, 'token')}"
    if config.data.packing != "concat":
        line += " with the padding"
    if train.length_key != "steps":
        line += f", by {_stated(config)}"
    if epoch_rows(config, sizes) is None:
        return [f"{line}; a stream's epochs are not known ahead"]
    lines, weights = [line], [weight for _, weight in config.data.parts()]
    for size, weight in zip(sizes, weights, strict=True):
        epochs = rows * weight / sum(weights) / size.rows
        shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
        lines.append(f"        {shown} epochs of {size.title}, about {round(epochs * size.tokens):,} tokens")
    return lines


def _stated(config: Config) -> str:
    key = config.train.length_key
    return f"train.{key}={getattr(config.train, key)}".removesuffix(".0")
