"""The `preview` verb: whose rows are shown, a new run's or a stored one's, and in what form."""

import argparse
from bisect import bisect_left

from launcher.cli.words import names_a_run
from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.schema import Config
from launcher.config.types import MAX_ROWS
from launcher.data.corpus import size_batch_like_a_run
from launcher.data.preview import SavedPosition, as_json, as_text, inspect_sequences
from launcher.data.remote.repository import with_pins
from launcher.storage.results import phase_starts
from launcher.storage.rundir import locate

_FIRST_ROWS = 3
_LONG_REPLAY = 100  # steps


def preview(args: argparse.Namespace) -> str:
    if args.step == 0:
        raise UsageError("--step 0 is not valid; the first step is 1.")
    if args.count and args.count > MAX_ROWS:
        raise UsageError(f"--count {args.count} is over the limit of {MAX_ROWS:,} rows.")
    config, step = _load(args.overrides, args.config_dir), args.step or 1
    if config.resume in ("auto", "never"):
        config = with_pins(config)
        saved, vocab_size = None, model_vocab(config)
        config = size_batch_like_a_run(config, vocab_size)
    else:
        config, saved, vocab_size = _stored_run(config, step, args)
    count = args.count
    if count is None:
        count = config.train.batch_at(step) if args.step else _FIRST_ROWS
    elif args.step:
        count = min(count, config.train.batch_at(step))

    start = 0
    if saved:
        start = saved.step if saved.step < step else saved.phase_step
    if config.data.streaming and step - start > _LONG_REPLAY:
        say(f"A stream has no index, so it is read from step {start + 1:,} up to step {step:,}.")
    rows, tokenizer = inspect_sequences(
        config, step, count, vocab_size, saved, locate=bool(args.step or args.json)
    )
    form = as_json if args.json else as_text
    return form(rows, tokenizer, args.tokens)


def _load(words: list[str], config_dir: str | None) -> Config:
    if not words or not names_a_run(words[0]):
        return load_config(words, config_dir=config_dir)
    # A preview imports none of the code that a stored config names, so it asks for no consent.
    return load_stored_config(words[0], ["run.trust_code=true", *words[1:]], config_dir=config_dir)


def model_vocab(config: Config) -> int | None:
    if not config.model.path or config.model.trust_remote_code:
        return config.model.vocab_size
    from launcher.train.vocabulary import fixed_vocab_size

    try:
        return fixed_vocab_size(config)
    except UsageError as error:  # the data can be looked at before the model is at hand
        say(f"The ids are not checked against the model's vocabulary. {error}")
        return None


def _stored_run(
    config: Config, step: int, args: argparse.Namespace
) -> tuple[Config, SavedPosition | None, int | None]:
    """The config of the phase that `step` is in, a position in that phase, and the run's vocabulary."""
    from launcher.checkpoint.changes import describe_changes
    from launcher.checkpoint.state import Checkpoint

    run, named = locate(config.resume)
    starts = phase_starts(run)
    phase = bisect_left(starts, step)
    saves = {at: folder for at, folder in run.checkpoints().items() if bisect_left(starts, at) == phase}
    folders = [folder for at, folder in reversed(saves.items()) if at < step]
    folders += [folder for at, folder in saves.items() if at >= step]
    if config.train.new_phase:  # one that is yet to begin
        folders = list(run.checkpoints().values())[-1:]
    for folder in [named] if named else folders:
        try:  # not verified, which would read all its weights
            checkpoint = Checkpoint.read(folder)
        except Exception:  # JSON, YAML and the disk each have their own; another checkpoint will do
            continue
        progress = checkpoint.progress
        first = progress.step if config.train.new_phase else progress.phase.step
        if step <= first:
            raise UsageError(
                f"That phase begins at step {first + 1}. Add --step {first + 1}, or for step {step} "
                f"name only {run.path}."
            )
        if phase < len(starts) and not named:
            config = _load([str(folder), *args.overrides[1:]], args.config_dir)
        describe_changes(checkpoint, config)
        saved = SavedPosition(progress.step, checkpoint.data, progress.rows, progress.phase.step)
        return config, saved, checkpoint.vocab_size
    if starts:
        raise UsageError(
            f"Step {step} is in phase {phase + 1}, of which {run.path} has no checkpoint. "
            "Name the run that it branched from, or wait for the phase's first save."
        )
    return config, None, config.model.vocab_size
