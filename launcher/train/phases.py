"""Beginning a phase: other data, another batch, row length or RoPE scaling, with the same optimizer."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.checkpoint.changes import needs_a_phase
from launcher.checkpoint.state import Checkpoint, Phase, Progress
from launcher.config.schema import Config
from launcher.data.opener import Corpus, SourceSize
from launcher.train.length import epoch_rows


def resume_progress(config: Config, checkpoint: Checkpoint, corpus: Corpus) -> Progress:
    """Takes the `corpus` to the checkpoint's place. A command that changes nothing begins no phase."""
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
