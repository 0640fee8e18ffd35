"""The subcommands for data: `preview` shows sequences, `prepare` fills the cache, and `cache` manages it."""

import argparse
import logging
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from fractions import Fraction

from tabulate import tabulate
from tqdm import tqdm

from launcher.common.errors import UsageError
from launcher.common.messages import counted, logging_to_stderr, say
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.hydra.overrides import names_a_run
from launcher.config.schema import Config
from launcher.config.types import MAX_ROWS
from launcher.data.builder import DatasetBuilder, SourceSize
from launcher.data.cache import Cache
from launcher.data.cache.store import Stored, list_entries, prune
from launcher.data.corpus import size_batch_like_a_run
from launcher.data.order.stream import ReaderGroup
from launcher.data.preview import SavedPosition, as_json, as_text, inspect_sequences
from launcher.data.remote.repository import with_pins
from launcher.storage.results import phase_starts
from launcher.storage.rundir import locate

_DEFAULT_COUNT = 3
_LONG_REPLAY = 100  # steps


def preview(args: argparse.Namespace) -> str:
    """Return, as text or JSON, the sequences that a new or a stored run would train on."""
    if args.step == 0:
        raise UsageError("--step 0 is not valid; the first step is 1.")
    if args.count and args.count > MAX_ROWS:
        raise UsageError(f"--count {args.count} is over the limit of {MAX_ROWS:,} sequences.")
    config, step = _load(args.overrides, args.config_dir), args.step or 1
    if config.resume in ("auto", "never"):
        config = with_pins(config)
        saved, vocab_size = None, _model_vocab_size(config)
        config = size_batch_like_a_run(config, vocab_size)
    else:
        config, saved, vocab_size = _stored_run(config, step, args)
    count = args.count
    if count is None:
        count = config.train.batch_at(step) if args.step else _DEFAULT_COUNT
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
    render = as_json if args.json else as_text
    return render(rows, tokenizer, args.tokens)


def _load(arguments: list[str], config_dir: str | None) -> Config:
    if not arguments or not names_a_run(arguments[0]):
        return load_config(arguments, config_dir=config_dir)
    # A preview imports none of the code that a stored config names, so it asks for no consent.
    return load_stored_config(arguments[0], ["run.trust_code=true", *arguments[1:]], config_dir=config_dir)


def _model_vocab_size(config: Config) -> int | None:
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
    """Return the config of the phase that holds `step`, a saved position in it, and the vocabulary size."""
    from launcher.checkpoint.changes import describe_changes
    from launcher.checkpoint.state import Checkpoint

    run, named = locate(config.resume)
    starts = phase_starts(run)
    phase = bisect_left(starts, step)
    saves = {at: folder for at, folder in run.checkpoints().items() if bisect_left(starts, at) == phase}
    folders = [folder for at, folder in reversed(saves.items()) if at < step]
    folders += [folder for at, folder in saves.items() if at >= step]
    if config.train.new_phase:  # a phase that has yet to begin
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


def prepare(args: argparse.Namespace) -> str:
    """Tokenise the data into the cache, and return a summary of each source's size."""
    config = load_config(args.overrides, config_dir=args.config_dir)
    if config.data.streaming:
        raise UsageError(
            "A stream is tokenised as it is read, so there is nothing to prepare; set data.streaming=false."
        )
    with logging_to_stderr(logging.INFO):
        config = with_pins(config)
        vocab_size = _model_vocab_size(config)
        config = size_batch_like_a_run(config, vocab_size)
        builder = DatasetBuilder(config, vocab_size, ReaderGroup())
        corpus = builder.corpus()
    with closing(corpus):
        validation_size = len(corpus.validation or ())
    weights = [Fraction(str(weight)) for _, weight in config.data.parts()]
    lines = [
        _describe(size, config.train.step_reaching(math.ceil(size.sequences * sum(weights) / weight)))
        for size, weight in zip(builder.sizes, weights, strict=True)
    ]
    validation = counted(validation_size, "validation sequence")
    return "\n".join([*lines, f"{validation}; cached in {Cache(config.data.cache_dir).root}"])


def _describe(size: SourceSize, steps: int) -> str:
    counts = counted(size.sequences, "sequence"), counted(size.tokens, "token"), counted(steps, "step")
    return f"{size.title}: {', '.join(counts)} an epoch"


def cache(args: argparse.Namespace) -> str:
    """Prune the cache if asked, and return a table of what it holds."""
    store = Cache(load_config(args.overrides, config_dir=args.config_dir).data.cache_dir)
    lines = []
    if args.prune is not None:
        lines.append(f"Removed {_total(list(prune(store, args.prune)))}")
    entries = list_entries(store)
    if entries:
        lines.append(_table(entries))
    return "\n".join([*lines, f"{store.root} holds {_total(entries)}"])


def _table(entries: Sequence[Stored]) -> str:
    """Return a table with a line for each source, and one for each kind of the small entries."""
    rows, rest = [], defaultdict(list)
    for entry in entries:
        if entry.title or entry.kind == "tokens":
            title = "".join(filter(str.isprintable, entry.title)) or entry.folder.name
            if not entry.is_finished:
                title += " (unfinished)"
            rows.append((entry.kind, entry.size, entry.idle_days, title))
        else:
            rest[entry.kind].append(entry)
    for kind, group in rest.items():
        size, idle = sum(entry.size for entry in group), min(entry.idle_days for entry in group)
        rows.append((kind, size, idle, counted(len(group), "entry", "entries")))
    cells = [(kind, _bytes(size), f"{idle:.1f}", title) for kind, size, idle, title in rows]
    return tabulate(cells, ("kind", "size", "days unused", "source"), disable_numparse=True)


def _total(entries: Sequence[Stored]) -> str:
    return f"{counted(len(entries), 'entry', 'entries')}, {_bytes(sum(entry.size for entry in entries))}"


def _bytes(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
