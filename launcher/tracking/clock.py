"""Where a launch's wall-clock time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.common import compat

COMPILING, TRAINING, WAITING = "compiling", "training", "waiting for data"
STARTING, EVALUATING, SAVING = "starting", "evaluating", "saving"


class Clock:
    """Charges every second to one activity. What the compiler takes is charged to it, whenever it runs."""

    def __init__(self) -> None:
        self.began, self.activity = time.time(), STARTING
        self._seconds = dict.fromkeys((STARTING, COMPILING, TRAINING, WAITING, EVALUATING, SAVING), 0.0)
        self._since, self._compiled = time.perf_counter(), compat.seconds_compiling()

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        outer = self.activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    def switch(self, activity: str) -> None:
        now, compiled = time.perf_counter(), compat.seconds_compiling()
        compiling = min(max(0, compiled - self._compiled), now - self._since)
        self._seconds[COMPILING] += compiling
        self._seconds[self.activity] += now - self._since - compiling
        self.activity, self._since, self._compiled = activity, now, compiled

    def seconds(self) -> dict[str, float]:
        """Return the seconds of each activity so far."""
        self.switch(self.activity)
        return dict(self._seconds)

    def training_seconds(self) -> float:
        """Return the seconds of the steps so far, with any wait for their data."""
        seconds = self.seconds()
        return seconds[TRAINING] + seconds[WAITING]
