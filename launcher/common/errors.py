"""Failures that are shown as one message, with no traceback, and the exit status of each."""

import traceback
from enum import IntEnum

from launcher.common.redaction import redact

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: the same command will go on from the checkpoint


class Precedence(IntEnum):
    """One failure sets off others. Of several accounts of it, the highest is the one that is told."""

    SYMPTOM = 1  # it follows from a failure elsewhere
    ERROR = 2
    KILL = 3  # whatever the other ranks met, they met because one was killed


class LauncherError(Exception):
    """A failure whose message names the cause and the cure."""

    exit_status = EXIT_FAILED
    precedence = Precedence.ERROR


class UsageError(LauncherError):
    """Bad config or input."""

    exit_status = EXIT_USAGE


class Unfinished(UsageError):
    """A config lacks the value of `key`, and may be right in all else. `--cfg job` still shows it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class RunError(LauncherError):
    """A run that was set up correctly could not go on."""


class RankError(RunError):
    """Raised on one rank only, so that rank must show it."""


class RankLost(RankError):
    """A rank is gone, and this process cannot tell why."""

    precedence = Precedence.SYMPTOM


class Killed(RunError):
    """A signal ended a process that had no chance to say so."""

    precedence = Precedence.KILL


class Crashed(RankError):
    """Stands for an exception that is none of ours, in result.json and between processes."""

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
    """Whether every rank raises this error at the same point."""
    return isinstance(error, LauncherError) and not isinstance(error, RankError)


def first_line(error: BaseException) -> str:
    """Of a library's failure, for a message of ours."""
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line says nothing
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"
