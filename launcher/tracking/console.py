"""Logging to the terminal and to train.log, and the progress bar."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from launcher.common.errors import LauncherError
from launcher.common.messages import LabelledFormatter, duration
from launcher.parallel.world import World
from launcher.storage.files import Location, writing
from launcher.storage.journal import Journal, open_journal
from launcher.tracking.sinks import FIELDS, Record

log = logging.getLogger(__name__)


class _Terminal(logging.Handler):
    """Prints progress on stdout and problems on stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "in_bar", False):
            stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
            with suppress(OSError, ValueError):  # a closed pipe must not end a run
                tqdm.write(LabelledFormatter().format(record), stream)
                stream.flush()


class LogFile(logging.Handler):
    """Writes train.log. It holds lines back until `open`, so that a refused command leaves no trace there."""

    def __init__(self, path: Location | None) -> None:
        super().__init__()
        self.path, self.waiting = path, list[str]()
        self.journal: Journal | None = None
        self.setFormatter(LabelledFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def open(self) -> None:
        if self.path and not self.journal:
            with writing(self.path):
                self.journal = open_journal(self.path)
                self.journal.write("".join(self.waiting))

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        if self.journal:
            with suppress(OSError, ValueError, LauncherError):  # the next record of metrics reports it
                self.journal.write(line)
        elif self.path:
            self.waiting.append(line)


@contextmanager
def logging_to(world: World, path: Location | None = None) -> Iterator[LogFile]:
    """Send rank 0's log to the terminal and to `path`. Other ranks log only the errors that end the job."""
    logger = logging.getLogger("launcher")
    file = LogFile(path if world.is_main else None)
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_Terminal(), file], False
    logger.setLevel(logging.INFO if world.is_main else logging.CRITICAL)
    try:
        yield file
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
        if file.journal:
            with suppress(OSError):
                file.journal.close()


class Console:
    """Shows metrics: as a progress bar on a terminal, and elsewhere as a line for each record."""

    def __init__(self, first_step: int, steps: int, stop_at: int | None = None) -> None:
        self.steps, self.brief, self.last_step = steps, "", min(steps, stop_at or steps)
        self.first: tuple[int, float] | None = None  # the launch's first record, and its time
        self.bar = tqdm(
            total=steps, initial=first_step, unit="step", file=sys.stdout, disable=None, dynamic_ncols=True
        )

    def advance(self) -> None:
        self.bar.update()

    def write(self, record: Record) -> None:
        position = f"step {record['step']:>{len(str(self.steps))}}/{self.steps}"
        others = "".join(
            f"  {name} {_number(value, '.4g')}" for name, value in record.items() if name not in FIELDS
        )
        if "eval_reward" in record:
            log.info("%s%s", position, others)
            return
        if "eval_loss" in record:
            tokens = f"{record['eval_tokens']:,}"
            log.info(
                "%s  validation loss %s over %s tokens%s",
                position,
                _number(record["eval_loss"]),
                tokens,
                others,
            )
            return
        in_bar = {"in_bar": not self.bar.disable}
        if "loss" not in record:
            self.bar.set_postfix_str(self.brief + others, refresh=False)
            log.info("%s%s", position, others, extra=in_bar)
            return
        self.brief = f"loss {_number(record['loss'])}  {record['tokens_per_s']:,.0f} tokens/s"
        detail = (
            f"grad norm {_number(record['grad_norm'])}  lr {record['lr']:.2e}  "
            f"mfu {record['mfu']:.0%}  memory {record['peak_memory_bytes'] / 2**30:.2f} GiB"
        )
        if "epoch" in record:
            detail += f"  epoch {record['epoch']:.2f}"
        self.bar.set_postfix_str(self.brief + others, refresh=False)
        log.info(
            "%s  %s  %s%s%s",
            position,
            self.brief,
            detail,
            others,
            self._time_left(record["step"]),
            extra=in_bar,
        )

    def _time_left(self, step: int) -> str:
        """Estimate it by the pace since the first record, which includes evaluations and saves."""
        first, began = self.first = self.first or (step, time.monotonic())
        if not first < step < self.last_step:
            return ""
        return f"  {duration((time.monotonic() - began) / (step - first) * (self.last_step - step))} left"

    def close(self) -> None:
        self.bar.close()


def _number(value: float | None, form: str = ".4f") -> str:
    return "not finite" if value is None else format(value, form)
