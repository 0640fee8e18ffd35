"""The entry point of the command line, which runs a subcommand, one of Hydra's flags, a sweep or one run."""

import argparse
import io
import os
import signal
import sys

from launcher.cli import completion
from launcher.cli.show import show
from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import LauncherError, UsageError
from launcher.common.messages import is_first_local_rank, logging_to_stderr, report_error
from launcher.common.redaction import redact_tracebacks
from launcher.common.scheduler import adopt_tasks
from launcher.config.hydra.compat import flags_parser
from launcher.config.hydra.compose import compose_config
from launcher.config.hydra.layers import composer_for
from launcher.config.hydra.overrides import split_file
from launcher.config.parse import closest
from launcher.launch.commands import train
from launcher.sweep.proposals import Proposals, asks_for_sweep
from launcher.version import __version__


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a letter that the locale lacks must not end a run
    redact_tracebacks()
    try:
        adopt_tasks()
        with logging_to_stderr():
            status = _dispatch(sys.argv[1:])
    except LauncherError as error:
        status = report_error(error)
        _tell_other_nodes(error)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (Exception, SystemExit) as error:
        if getattr(error, "code", None) != 0:  # argparse exits after --help, and after a wrong flag
            _tell_other_nodes(error)
        raise
    sys.exit(status)


def _tell_other_nodes(error: BaseException) -> None:
    """Let the other nodes stop too, if this one has failed before it met them."""
    if is_first_local_rank() and os.environ.get("WORLD_SIZE", "1") != os.environ.get("LOCAL_WORLD_SIZE", "1"):
        from launcher.parallel import rendezvous

        if not rendezvous.has_attended():
            rendezvous.decline(0, error)


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in SUBCOMMANDS:
        return SUBCOMMANDS[arguments[0]](arguments[0], arguments[1:])
    if "--version" in arguments:  # Hydra's parser would print Hydra's
        if is_first_local_rank():
            print(f"meshlaunch {__version__}")
        return 0
    flags, unknown = flags_parser().parse_known_intermixed_args(arguments)
    if flags.shell_completion:
        print(completion.answer(" ".join(flags.overrides)))
        return 0
    file, flags.overrides = split_file(flags.overrides)
    _check_arguments(unknown, flags)
    composer = composer_for(flags.config_dir, flags.config_name, file)
    if flags.help or flags.hydra_help or flags.cfg or flags.info:
        if is_first_local_rank():
            show(composer, flags)
        return 0
    if flags.multirun or asks_for_sweep(composer, flags.overrides):
        from launcher.sweep.run import sweep

        return sweep(Proposals(composer, flags.overrides))
    return train(compose_config(composer, flags.overrides)).exit_status


def _check_arguments(unknown: list[str], flags: argparse.Namespace) -> None:
    if unknown:
        raise UsageError(f"{unknown[0]} is not a flag; settings are written key=value, as in optim.lr=3e-4.")
    if flags.config_path or flags.experimental_rerun:
        raise UsageError("Use --config-dir for a folder of your own YAML, and resume=DIR to rerun.")
    if flags.multirun and (flags.cfg or flags.info):
        raise UsageError("--cfg and --info show one job; leave out -m, and give each key one value.")
    if flags.help:  # its arguments are names of keys, of which some are subcommands too
        return
    for argument in flags.overrides:
        guess = closest(argument, SUBCOMMANDS)
        if guess and "=" not in argument:
            raise UsageError(
                f"{argument!r} is not a subcommand here; did you mean `python -m launcher {guess[0]} ...`?"
            )
