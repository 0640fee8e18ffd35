"""Failures that are shown as one message, with no traceback, and the exit status of each."""

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: the same command will go on from the checkpoint


class LauncherError(Exception):
    """A failure whose message names the cause and the cure."""

    exit_status = EXIT_FAILED


class UsageError(LauncherError):
    """Bad config or input."""

    exit_status = EXIT_USAGE


class RunError(LauncherError):
    """A run that was set up correctly could not go on."""


class RankError(RunError):
    """Raised on one rank only, so that rank must show it. An `echo` follows from another rank's failure."""

    def __init__(self, message: str, echo: bool = False) -> None:
        super().__init__(message)
        self.echo = echo


def is_shared(error: BaseException | None) -> bool:
    """Whether every rank raises this error at the same point."""
    return isinstance(error, LauncherError) and not isinstance(error, RankError)


def first_line(error: BaseException) -> str:
    """Of a library's failure, for a message of ours."""
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line says nothing
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"
