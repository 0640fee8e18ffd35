"""The signals that ask a run to save and leave."""

import os
import signal
import stat
from pathlib import Path

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a run outlives its terminal
    STOP_SIGNALS += (signal.SIGHUP,)


def acknowledge(number: int) -> None:
    """For a handler. After a hang-up, a write to the terminal, or to a pipe on it, would fail."""
    if number != signal.SIGHUP:
        return
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)
