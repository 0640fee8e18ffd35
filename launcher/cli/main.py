"""The command line: a verb, one of Hydra's flags, a sweep or one run."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser

from launcher.cli.verbs import VERBS
from launcher.config.hydra.compose import Composer, explained
from launcher.config.hydra.overrides import parse_override
from launcher.config.hydra.sources import NEW_RUN
from launcher.config.parse import closest
from launcher.errors import LauncherError, UsageError
from launcher.launch.training import train
from launcher.messages import report_error, speaks
from launcher.sweep.proposals import Proposals, asks_for_sweep

_HELP = """\
Train a language model on any device mesh, with the same result on each.

  python -m launcher [overrides]                        train; run.nproc=N starts N ranks
  torchrun --nproc-per-node 8 -m launcher [overrides]   the same, on torchrun's ranks
  python -m launcher resume=DIR [overrides]             go on from a run, or one checkpoint in it
  python -m launcher -m optim.lr=1e-3,3e-4 [overrides]  sweep

Verbs (python -m launcher VERB --help):
{verbs}

An override is GROUP=OPTION or KEY=VALUE, such as mesh=hsdp_cp or optim.lr=3e-4. The groups:
{groups}

Flags:
  --cfg job          show every key with its value, and run nothing
  --config-dir DIR   add options and recipes of your own, from DIR/GROUP/OPTION.yaml
  -m                 sweep over the values that commas separate
  --hydra-help       Hydra's other flags

Exit status: 0 done, 1 failed, 2 bad config or input, 75 saved and stopped by a signal or the time limit."""

_GROUPS = {
    "recipe": "a whole run; the command line wins over it",
    "model": "what is trained",
    "data": "what it is trained on",
    "optim": "the optimizer",
    "schedule": "the learning rate over time",
    "mesh": "how the work is split among the ranks",
    "precision": "the dtype of compute",
    "offload": "what waits in host memory",
    "recompute": "activation checkpointing",
    "checkpointing": "how the run is saved",
    "logger": "where metrics go besides metrics.jsonl",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a letter that the locale lacks must not end a run
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # the console script must find a user's modules, as `python -m` does
    try:
        status = _dispatch(sys.argv[1:])
    except LauncherError as error:
        status = report_error(error)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in VERBS:
        return VERBS[arguments[0]](arguments[0], arguments[1:])
    with _unchecked_help():
        parser = get_args_parser()
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    _check_words(unknown, flags)
    composer = Composer(flags.config_dir, flags.config_name)
    if flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion:
        if speaks():
            _show(composer, parser, flags)
        return 0
    if flags.multirun or asks_for_sweep(composer, flags.overrides):
        from launcher.sweep.run import sweep

        return sweep(Proposals(composer, flags.overrides))
    return train(composer.load(flags.overrides)).exit_status


@contextmanager
def _unchecked_help() -> Iterator[None]:
    """From Python 3.14 on, `add_argument` refuses a help text that is no string, and Hydra has a lazy one."""
    add = argparse.ArgumentParser.add_argument

    def add_then_describe(*args: Any, help: Any = None, **options: Any) -> argparse.Action:
        action = add(*args, **options)
        action.help = help
        return action

    argparse.ArgumentParser.add_argument = add_then_describe  # type: ignore[method-assign]
    try:
        yield
    finally:
        argparse.ArgumentParser.add_argument = add  # type: ignore[method-assign]


def _check_words(unknown: list[str], flags: argparse.Namespace) -> None:
    if unknown:
        raise UsageError(f"{unknown[0]} is not a flag; settings are written key=value, as in optim.lr=3e-4.")
    if flags.config_path or flags.experimental_rerun:
        raise UsageError("Use --config-dir for a folder of your own YAML, and resume=DIR to rerun.")
    if flags.multirun and (flags.cfg or flags.info):
        raise UsageError("--cfg and --info show one job; leave out -m, and give each key one value.")
    for word in flags.overrides:
        if "=" not in word and (guess := closest(word, VERBS)):
            raise UsageError(
                f"{word!r} is not a verb here; did you mean `python -m launcher {guess[0]} ...`?"
            )


def _show(composer: Composer, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    if flags.help:
        verbs = [f"  {verb.usage(name):<38}{verb.summary}" for name, verb in VERBS.items()]
        known = [group for group in {**_GROUPS, **composer.options} if group in composer.options]
        groups = [
            f"  {group:<15}{_GROUPS.get(group, 'your own')}\n{'':<19}{' '.join(composer.options[group])}"
            for group in known
        ]
        print(_HELP.format(verbs="\n".join(verbs), groups="\n".join(groups)))
    elif flags.cfg in ("job", "all"):
        shown = asdict(composer.load(flags.overrides))
        for name in flags.package.split(".") if flags.package not in (None, "_global_") else ():
            if not isinstance(shown, dict) or name not in shown:
                raise UsageError(f"--package {flags.package} is not a part of the config.")
            shown = shown[name]
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
    if flags.help or flags.cfg == "job":
        return

    hydra, primary = Hydra("meshlaunch", composer.loader), flags.config_name or NEW_RUN
    with explained():
        if flags.shell_completion:
            with _unchecked_help():  # a query builds the parser again
                hydra.shell_completion(primary, flags.overrides)
            return
        choices = composer.choices([parse_override(text) for text in flags.overrides])
        if flags.hydra_help:
            hydra.hydra_help(primary, parser, argparse.Namespace(overrides=[]))
        elif flags.info:
            hydra.show_info(flags.info, primary, choices)
        else:
            hydra.show_cfg(
                primary, choices, "hydra", None if flags.cfg == "all" else flags.package, flags.resolve
            )
