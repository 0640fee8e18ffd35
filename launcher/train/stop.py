"""Signals and the time limit: reasons to save and leave, which all ranks must act on at the same step."""

import math
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

from launcher.errors import EXIT_PREEMPTED
from launcher.parallel.world import World
from launcher.signals import STOP_SIGNALS, acknowledge

_TIME_LIMIT, _SAVE_FAILED = 1000, 1001  # beside the numbers of the signals
_REASONS = {_TIME_LIMIT: "run.time_limit", _SAVE_FAILED: "a failed save"}


class Stop:
    def __init__(self, world: World, time_limit: float | None) -> None:
        self.world = world
        self.requested = 0
        self.on_request: Callable[[], None] | None = None  # set once there is something to save
        self.deadline = math.inf
        self.save_by = math.inf  # on the monotonic clock
        self.is_save_due = False  # as of the last call of `agreed`, on every rank alike
        if time_limit and world.is_main:
            # The clock goes on through torchrun's restarts, as a queue's does.
            began = world.lasting_store.compare_set("began", "", str(time.time()))
            self.deadline = float(began) + time_limit

    def __enter__(self) -> Self:
        self.previous = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self.previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def agreed(self, save_failed: bool) -> str | None:
        """Return why to stop now, if any rank has a reason. Collective.

        The same all-reduce settles `is_save_due`, since the ranks' clocks differ.
        """
        is_late = time.monotonic() >= self.save_by
        number, is_due = divmod(self.world.highest(2 * self._own_reason(save_failed) + is_late), 2)
        self.is_save_due = bool(is_due)
        if not number:
            return None
        return _REASONS.get(number) or signal.Signals(number).name

    def _own_reason(self, save_failed: bool) -> int:
        if self.requested:
            return self.requested
        if time.time() >= self.deadline:
            return _TIME_LIMIT
        if save_failed:
            return _SAVE_FAILED
        return 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        acknowledge(number)
        if self.on_request is None:
            raise SystemExit(EXIT_PREEMPTED)
        self.requested = number
        self.on_request()
