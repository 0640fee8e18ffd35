"""Wording a thing, and saying it once, however many copies of the command torchrun started."""

import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from launcher.common.errors import LauncherError, is_shared
from launcher.common.redaction import redact

# MERGED: Hiding what torchao logs as it is imported. transformers and peft import it wherever it is
# installed.


# By logger. fp8 training uses neither torchao's compiled extensions nor these enums.
_HARMLESS = {
    "torchao": re.compile(r"Failed to load .*\.so: |Skipping import of cpp extensions"),
    "torch.utils._pytree": re.compile(
        r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass"
    ),
}


def silence_torchao() -> None:
    for name in _HARMLESS:
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not _HARMLESS[record.name].match(record.getMessage())


_PATIENCE = 30  # seconds


def speaks() -> bool:
    """One process on each node, since each node has its own output."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def is_first_rank() -> bool:
    """One process of all the nodes, for a result that must appear once."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def reader_may_quit() -> Iterator[None]:
    """For output that people pipe into `head` or a pager."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: object) -> None:
    if speaks():
        print(redact(str(message)), file=sys.stderr, flush=True)


def report_error(error: LauncherError) -> int:
    """Print the message once, and return the exit status."""
    if not speaks() and is_shared(error):
        # torchrun ends every rank as soon as one exits, perhaps before the speaker has spoken. So wait
        # to be ended, and speak only if the error turns out to be this rank's alone.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(error.exit_status))
        time.sleep(_PATIENCE)
    print(redact(f"error: {error}"), file=sys.stderr, flush=True)
    if "WORLD_SIZE" in os.environ and not is_shared(error):
        sys.stdout.flush()
        os._exit(error.exit_status)  # an orderly exit could wait in a collective that the others never reach
    return error.exit_status


def either(words: Iterable[object]) -> str:
    """For example "a, b or c"."""
    *most, last = map(str, words)
    if not most:
        return last
    return f"{', '.join(most)} or {last}"


def counted(number: int, thing: str, plural: str | None = None) -> str:
    """For example "1 row" and "1,200 rows". `plural` is for a thing that takes more than an s."""
    if number == 1:
        return f"1 {thing}"
    return f"{number:,} {plural or thing + 's'}"
