"""The command line: a verb, a sweep or one run."""

import sys

from hydra._internal.utils import get_args_parser

from launcher.cli.compose import Composer
from launcher.cli.console import report_error
from launcher.cli.training import train
from launcher.errors import LauncherError


def main() -> None:
    flags = get_args_parser().parse_intermixed_args()
    try:
        status = train(Composer(flags.config_dir, flags.config_name).load(flags.overrides)).exit_status
    except LauncherError as error:
        status = report_error(error)
    sys.exit(status)
