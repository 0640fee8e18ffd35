"""Printing messages once however many ranks there are, wording them, and hiding a library's log noise."""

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

_PATIENCE = 30  # seconds that a rank waits for the first rank of its node to print a shared error

# What importing torchao logs, by logger.
# fp8 training uses neither torchao's compiled extensions nor these enums.
_HARMLESS_LOGS = {
    "torchao": re.compile(r"Failed to load .*\.so: |Skipping import of cpp extensions"),
    "torch.utils._pytree": re.compile(
        r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass"
    ),
}


def is_first_local_rank() -> bool:
    """Return True on the first rank of each node, which prints that node's messages."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def is_first_rank() -> bool:
    """Return True on the first rank of the whole job, which prints results that must appear once."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def reader_may_quit() -> Iterator[None]:
    """Ignore a broken pipe, for output that people pipe into `head` or a pager."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: object) -> None:
    """Print a message on stderr, once for each node and with secrets hidden."""
    if is_first_local_rank():
        print(redact(str(message)), file=sys.stderr, flush=True)


def warn(message: object) -> None:
    """Print a warning before any log exists. A warning is for something that the user should act on."""
    say(f"warning: {message}")


class LabelledFormatter(logging.Formatter):
    """Begins a warning with `warning:`, and hides secrets."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno == logging.WARNING:
            record.message = f"warning: {record.message}"
        return super().formatMessage(record)

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))  # with any traceback, which is added after the message


@contextmanager
def logging_to_stderr(level: int = logging.WARNING) -> Iterator[None]:
    """Show our log on stderr, for commands that keep none of their own."""
    logger, handler = logging.getLogger("launcher"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(LabelledFormatter())
    before, earlier_level = logger.handlers, logger.level
    logger.handlers = [handler]
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers = before
        logger.setLevel(earlier_level)


def report_error(error: LauncherError) -> int:
    """Print the message once, and return the exit status."""
    if not is_first_local_rank() and is_shared(error):
        # torchrun ends every rank as soon as one exits, perhaps before the first has printed. So wait
        # to be ended, and print only if the error turns out to be this rank's alone.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(error.exit_status))
        time.sleep(_PATIENCE)
    print(redact(f"error: {error}"), file=sys.stderr, flush=True)
    if "WORLD_SIZE" in os.environ and not is_shared(error):
        sys.stdout.flush()
        os._exit(error.exit_status)  # an orderly exit could wait in a collective that the others never reach
    return error.exit_status


def either(items: Iterable[object]) -> str:
    """Join items as in "a, b or c"."""
    *most, last = map(str, items)
    if not most:
        return last
    return f"{', '.join(most)} or {last}"


def counted(number: int, thing: str, plural: str | None = None) -> str:
    """Return a number with its noun, as in "1 step" and "1,200 steps". `plural` is for irregular nouns."""
    if number == 1:
        return f"1 {thing}"
    return f"{number:,} {plural or thing + 's'}"


def duration(seconds: float) -> str:
    """Return a length of time in its two largest units, as in "3 h 5 min"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    for large, small, size, part in (("d", "h", 86400, 3600), ("h", "min", 3600, 60), ("min", "s", 60, 1)):
        if seconds >= size:
            return f"{int(seconds // size)} {large} {int(seconds % size // part)} {small}"
    return f"{int(seconds)} s"


def silence_torchao() -> None:
    """Hide the harmless warnings of importing torchao, which transformers and peft do if it is installed."""
    for name in _HARMLESS_LOGS:
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not _HARMLESS_LOGS[record.name].match(record.getMessage())
