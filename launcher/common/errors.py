"""Failures that are shown as one message, with no traceback, and the exit status of each."""

import traceback
from enum import IntEnum

from launcher.common.redaction import redact

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: the same command will resume from the checkpoint


class Precedence(IntEnum):
    """How well an error explains a failure. Of the errors of several ranks, the highest is reported."""

    SYMPTOM = 1  # it follows from a failure elsewhere
    ERROR = 2
    KILL = 3  # whatever the other ranks met, they met because one was killed


class LauncherError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = EXIT_FAILED
    precedence = Precedence.ERROR


class UsageError(LauncherError):
    """Bad config or input."""

    exit_status = EXIT_USAGE


class Unfinished(UsageError):
    """A config lacks the value of `key`, and may be right otherwise. `--cfg job` still shows it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class RunError(LauncherError):
    """A run that was set up correctly could not continue."""


class BatchError(RunError):
    """No batch could be made for a step, as when a reward function fails. The state so far can be saved."""


class RankError(RunError):
    """An error that is raised on one rank only, so that this rank must print it."""


class RankLost(RankError):
    """A rank is gone, and this process cannot tell why."""

    precedence = Precedence.SYMPTOM


class Killed(RunError):
    """A signal ended a process before it could report anything."""

    precedence = Precedence.KILL


class Crashed(RankError):
    """An unexpected exception, in a form that can be stored and sent between processes."""

    trace = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Crashed":
        crash = cls(f"Rank {rank} crashed: {first_line(error)}")
        crash.trace = redact("".join(traceback.format_exception(error)))
        return crash


class Interrupted(LauncherError):
    """A stop signal came before there was anything to save."""

    exit_status = EXIT_PREEMPTED

    def __str__(self) -> str:
        return "Stopped by a signal, with nothing new to save."


class Unavailable(LauncherError):
    """A server still fails after minutes of retries. A run saves if it can, and stops as if pre-empted."""

    exit_status = EXIT_PREEMPTED


def is_shared(error: BaseException | None) -> bool:
    """Return True if every rank raises this error at the same point."""
    return isinstance(error, LauncherError) and not isinstance(error, RankError)


def describe_exception(error: BaseException) -> str:
    """Return the type and the first line of an exception from a user's code, and where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{first_line(error)} (at {frame.filename}, line {frame.lineno})"


def first_line(error: BaseException) -> str:
    """Return the type and the first line of a library's exception, for use in a message of ours."""
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line says nothing
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"
