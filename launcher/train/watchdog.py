"""Ending a job that has stopped moving, with word of which rank holds it up."""

import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Self

from launcher.errors import EXIT_FAILED
from launcher.parallel.world import World

_ANSWER_TIME = 3.0  # seconds for the other ranks to say where they are
_SILENT = "gave no answer (frozen, dead or cut off)"


class Watchdog:
    def __init__(self, world: World, timeout: float, report: Callable[[str], None]) -> None:
        """`report` gets the cause, on one rank, just before the job ends."""
        self.world, self.timeout, self.report = world, timeout, report
        # Tokenising may take hours, so the watch begins at the first tick.
        self.last_tick: float | None = None
        self.watched = threading.get_ident()
        self.done = threading.Event()
        self.store = world.store
        if world.size > 1:  # a connection of its own: the main thread may be stuck in the middle of a request
            self.store = world.store.clone()  # type: ignore[attr-defined]
        # A worker must not outlive its launcher. A lone process may outlive its shell.
        self.parent = os.getppid() if "LOCAL_RANK" in os.environ else None

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()

    def tick(self) -> None:
        self.last_tick = time.monotonic()

    def _watch(self) -> None:
        awake = time.monotonic()
        while not self.done.wait(0.25):
            if time.monotonic() - awake > self.timeout / 2 and self.last_tick is not None:
                self.tick()  # this process was suspended, as by Ctrl-Z: that time does not count
            awake = time.monotonic()
            if self.parent is not None and os.getppid() != self.parent:
                self.parent = None
                os.kill(os.getpid(), signal.SIGTERM)
            if self.last_tick is not None and awake - self.last_tick > self.timeout:
                # On a thread of its own, since the store may be on a node that is gone.
                reporter = threading.Thread(target=self._report_stall, daemon=True)
                reporter.start()
                reporter.join(5 * _ANSWER_TIME)
                os._exit(EXIT_FAILED)

    def _report_stall(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self.watched])
        place = f"{stack[-1].name} ({stack[-1].filename}:{stack[-1].lineno})"
        places: dict[str, list[int]] = defaultdict(list)
        try:
            self.store.set(f"stalled/{self.world.rank}", place)
            if self.store.add("reporters", 1) > 1:
                time.sleep(2 * _ANSWER_TIME)  # leaving now would have the launcher end the one that reports
                return
            time.sleep(_ANSWER_TIME)
            for rank in range(self.world.size):
                key = f"stalled/{rank}"
                where = f"in {self.store.get(key).decode()}" if self.store.check([key]) else _SILENT
                places[where].append(rank)
        except RuntimeError:
            places[f"in {place}, and cannot reach the node that began the job"] = [self.world.rank]
        odd_ones_first = sorted(places.items(), key=lambda item: (item[0] != _SILENT, len(item[1])))
        found = "; ".join(f"{_name(ranks)} {where}" for where, ranks in odd_ones_first)
        self.report(
            f"The run is stuck, with no progress for run.timeout={self.timeout:g} seconds: {found}. "
            "Start it again to resume, or raise run.timeout if a step or a save takes that long."
        )


def _name(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) <= 8:
        return f"ranks {', '.join(map(str, ranks))}"
    return f"{len(ranks)} ranks"
