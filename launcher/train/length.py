"""A run's length in steps, tokens and epochs, and its phases.

A length counts from the run's first step, through all of its phases. An epoch is as many sequences as all the
sources hold. A phase begins when a resume changes the data, the batch, the sequence length or the RoPE
scaling.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from launcher.checkpoint.changes import needs_a_phase
from launcher.checkpoint.state import Checkpoint, Phase, Progress
from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.schema import Config
from launcher.data.builder import Corpus, SourceSize

log = logging.getLogger(__name__)

_FEW_STEPS = 20


def epoch_rows(config: Config, sizes: Sequence[SourceSize]) -> int | None:
    """Return the number of sequences in an epoch, or None if a source is a stream, which has no size."""
    if len(sizes) < len(config.data.parts()):
        return None
    return sum(size.sequences for size in sizes)


def with_steps(config: Config, progress: Progress, checkpoint: Checkpoint | None) -> Config:
    """Return the config with the `train.steps` that `train.epochs` or `train.tokens` come to."""
    train, phase, steps = config.train, progress.phase, config.train.steps
    if train.tokens:
        steps = train.step_reaching(
            math.ceil(Fraction(train.tokens - phase.tokens, train.seq_len)), phase.step
        )
    elif train.epochs and (size := progress.epoch_rows):
        rows = math.ceil(Fraction(str(train.epochs)) * size) - round(phase.epochs * size)
        steps = train.step_reaching(rows, phase.step)
    if checkpoint and steps <= phase.step == checkpoint.config["train"]["steps"] and not train.new_phase:
        steps = phase.step  # the run has finished, and its data have been corrected since
    elif checkpoint and steps <= phase.step:
        raise UsageError(
            f"{_stated(config)} leaves the new phase no step. It counts from the run's beginning, and "
            f"{checkpoint.path} is at {_reached(config, phase)}; raise it."
        )
    if checkpoint and progress.step > steps:
        raise UsageError(
            f"{_stated(config)} makes {counted(steps, 'step')}, "
            f"and {checkpoint.path} is at step {progress.step}; raise it."
        )
    return replace(config, train=replace(train, steps=steps, _previous=None))


def describe_length(config: Config, sizes: Sequence[SourceSize], progress: Progress) -> list[str]:
    """Return the lines of the start-up summary about steps, tokens and epochs."""
    train, phase = config.train, progress.phase
    rows = train.rows_between(phase.step, train.steps)
    line = f"Length: {counted(train.steps, 'step')}, {counted(phase.tokens + rows * train.seq_len, 'token')}"
    are_prompts = config.objective.samples_rollouts
    if are_prompts:
        line = f"Length: {counted(train.steps, 'step')}, {counted(phase.rows + rows, 'prompt')}"
    elif config.data.packing in ("fit", "none") or any(size.packing != "concat" for size in sizes):
        line += " with the padding"
    if train.length_key != "steps":
        line += f", by {_stated(config)}"
    is_stream = epoch_rows(config, sizes) is None
    if is_stream:
        line += "; a stream's epochs are not known ahead"
    lines = [line]
    if progress.phases:
        lines.append(
            f"Phase {len(progress.phases) + 1}: steps {phase.step + 1:,} to {train.steps:,}, "
            + (counted(rows, "prompt") if are_prompts else counted(rows * train.seq_len, "token"))
        )
    if is_stream:
        return lines
    weights = [weight for _, weight in config.data.parts()]
    for size, weight in zip(sizes, weights, strict=True):
        epochs = rows * weight / sum(weights) / size.sequences
        shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
        tokens = "" if are_prompts else f", about {round(epochs * size.tokens):,} tokens"
        lines.append(f"        {shown} epochs of {size.title}{tokens}")
    return lines


def warn_of_few_steps(config: Config, progress: Progress) -> None:
    """Warn if packing has left so few sequences that the epochs pass in a few steps."""
    train, rows = config.train, progress.epoch_rows
    if not rows or (train.epochs or 0) < 1 or train.steps >= _FEW_STEPS:
        return
    fixes = ["a lower train.global_batch"] if train.global_batch > 1 else []
    if config.data.packing != "none":
        fixes.append("a lower train.seq_len if the documents are short")
    log.warning(
        "%s makes only %s, since the data fill %s of %s. A model learns little in so few. "
        "For more, start a new run with %s.",
        _stated(config),
        counted(train.steps, "step"),
        counted(rows, "sequence"),
        counted(train.seq_len, "token"),
        ", or ".join([*fixes, "more epochs"]),
    )


def _stated(config: Config) -> str:
    key = config.train.length_key
    return f"train.{key}={getattr(config.train, key)}".removesuffix(".0")


def _reached(config: Config, phase: Phase) -> str:
    if config.train.epochs:
        return f"epoch {phase.epochs:.2f}"
    if config.train.tokens:
        return counted(phase.tokens, "token")
    return f"step {phase.step}"


def resume_progress(config: Config, checkpoint: Checkpoint, corpus: Corpus) -> Progress:
    """Move the data to the checkpoint's position. Return its progress, in a new phase if one begins."""
    progress = checkpoint.progress
    has_other_rows = corpus.train.seek(progress.step, checkpoint.data, progress.rows)
    if has_other_rows or needs_a_phase(checkpoint, config):
        return replace(progress, phases=[*progress.phases, _next_phase(config, checkpoint, corpus.sizes)])
    return progress


def _next_phase(config: Config, checkpoint: Checkpoint, sizes: Sequence[SourceSize]) -> Phase:
    progress, last = checkpoint.progress, checkpoint.progress.phase
    rows, size = progress.rows - last.rows, epoch_rows(config, sizes)
    tokens = last.tokens + rows * checkpoint.config["train"]["seq_len"]
    epochs = last.epochs
    if old_size := progress.epoch_rows or size:
        epochs += rows / old_size
    return Phase(progress.step, progress.rows, tokens, epochs)
