"""The `prepare` and `cache` verbs: filling the data cache ahead of a run, listing it and pruning it."""

import argparse
import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction

from tabulate import tabulate
from tqdm import tqdm

from launcher.cli.preview import model_vocab
from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.hydra.compose import load_config
from launcher.data.builder import DatasetBuilder, SourceSize
from launcher.data.cache import Cache
from launcher.data.cache.store import Stored, list_entries, prune
from launcher.data.corpus import size_batch_like_a_run
from launcher.data.order.stream import ReaderGroup
from launcher.data.remote.repository import with_pins


def prepare(args: argparse.Namespace) -> str:
    config = load_config(args.overrides, config_dir=args.config_dir)
    if config.data.streaming:
        raise UsageError(
            "A stream is tokenised as it is read, so there is nothing to prepare; set data.streaming=false."
        )
    with _logging():
        config = with_pins(config)
        vocab_size = model_vocab(config)
        config = size_batch_like_a_run(config, vocab_size)
        opener = DatasetBuilder(config, vocab_size, ReaderGroup())
        corpus = opener.corpus()
    with closing(corpus):
        held_out = len(corpus.validation or ())
    weights = [Fraction(str(weight)) for _, weight in config.data.parts()]
    lines = [
        _describe(size, config.train.step_reaching(math.ceil(size.sequences * sum(weights) / weight)))
        for size, weight in zip(opener.sizes, weights, strict=True)
    ]
    return "\n".join(
        [*lines, f"{counted(held_out, 'row')} held out; cached in {Cache(config.data.cache_dir).root}"]
    )


@contextmanager
def _logging() -> Iterator[None]:
    logger, handler = logging.getLogger("launcher"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _describe(size: SourceSize, steps: int) -> str:
    counts = counted(size.sequences, "row"), counted(size.tokens, "token"), counted(steps, "step")
    return f"{size.title}: {', '.join(counts)} an epoch"


def cache(args: argparse.Namespace) -> str:
    store = Cache(load_config(args.overrides, config_dir=args.config_dir).data.cache_dir)
    lines = []
    if args.prune is not None:
        lines.append(f"Removed {_total(list(prune(store, args.prune)))}")
    if entries := list_entries(store):
        lines.append(_table(entries))
    return "\n".join([*lines, f"{store.root} holds {_total(entries)}"])


def _table(entries: Sequence[Stored]) -> str:
    """A line for each source, and one for each kind of the small entries that go with them."""
    rows, rest = [], defaultdict(list)
    for entry in entries:
        if entry.title or entry.kind == "tokens":
            title = "".join(filter(str.isprintable, entry.title)) or entry.folder.name
            rows.append(
                (entry.kind, entry.size, entry.idle_days, title + " (unfinished)" * (not entry.is_finished))
            )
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
