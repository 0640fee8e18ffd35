"""The `preview` verb: whose rows are shown, a new run's or a stored one's, and in what form."""

import argparse
from dataclasses import replace

from launcher.cli.words import names_a_run
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.schema import Config
from launcher.config.types import MAX_ROWS
from launcher.data.inspection import SavedPosition, inspect_rows
from launcher.data.preview import as_json, as_text
from launcher.data.remote.pins import with_pins
from launcher.errors import UsageError
from launcher.messages import say
from launcher.storage.rundir import locate, read_stored_config

_FIRST_ROWS = 3
_LONG_REPLAY = 100  # steps


def preview(args: argparse.Namespace) -> str:
    if args.step == 0:
        raise UsageError("--step 0 is not valid; the first step is 1.")
    if args.count and args.count > MAX_ROWS:
        raise UsageError(f"--count {args.count} is over the limit of {MAX_ROWS:,} rows.")
    config, step = _load(args.overrides, args.config_dir), args.step or 1
    count = args.count
    if count is None:
        count = config.train.global_batch if args.step else _FIRST_ROWS
    elif args.step:
        count = min(count, config.train.global_batch)

    if config.resume in ("auto", "never"):
        config = with_pins(config)
        saved, vocab_size = None, model_vocab(config)
    else:
        config, saved, vocab_size = _stored_run(config, step)
    start = saved.step if saved and saved.step < step else 0
    if config.data.streaming and step - start > _LONG_REPLAY:
        say(f"A stream has no index, so it is read from step {start + 1:,} up to step {step:,}.")
    rows, tokenizer = inspect_rows(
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


def _stored_run(config: Config, step: int) -> tuple[Config, SavedPosition | None, int | None]:
    """With the position of the last checkpoint before `step`, or of any other, and the run's vocabulary."""
    from launcher.checkpoint.changes import describe_changes
    from launcher.checkpoint.state import Checkpoint

    run, named = locate(config.resume)
    saves = run.checkpoints()
    folders = [folder for at, folder in reversed(saves.items()) if at < step]
    folders += [folder for at, folder in saves.items() if at >= step]
    for folder in [named] if named else folders:
        try:  # not verified, which would read all its weights
            checkpoint = Checkpoint.read(folder)
        except Exception:  # JSON, YAML and the disk each have their own; another checkpoint will do
            continue
        describe_changes(checkpoint, config)
        saved = SavedPosition(checkpoint.progress.step, checkpoint.data, checkpoint.progress.rows)
        return config, saved, checkpoint.vocab_size
    if config.data.rules is None and "rules" not in read_stored_config(config.resume).get("data", {}):
        config = replace(config, data=replace(config.data, rules=1))  # the key came with the second rules
    return config, None, config.model.vocab_size
