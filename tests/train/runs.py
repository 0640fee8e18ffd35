"""Whole runs, several to a launch."""

import contextlib
import io
from dataclasses import dataclass
from functools import partial

from launcher.common.errors import LauncherError
from launcher.config.hydra.compose import load_config
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import QUICK


@dataclass
class Outcome:
    value: object  # a Result, or the LauncherError
    output: str


def config_of(corpus, overrides):
    """Without the corpus and the quick settings when resuming, since the stored config has them."""
    words = overrides.split()
    return load_config(
        words if words[0].startswith("resume=") else [*QUICK, *corpus, "precision=fp32", *words]
    )


def attempt(function, *args):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            value = function(*args)
        except LauncherError as error:
            value = error
    return Outcome(value, output.getvalue())


def _run_each(world, corpus, commands):
    return [attempt(run, world.run_on_rank0(partial(config_of, corpus, overrides))) for overrides in commands]


def train(corpus, *commands, ranks=1, device="cpu"):
    """The outcome on rank 0 of each command line in turn."""
    return on_ranks(
        ranks, _run_each, corpus, [f"{line} run.device={device}" for line in commands], device=device
    )[0]
