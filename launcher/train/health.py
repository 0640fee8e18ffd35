"""Ending a run that cannot go on: on a signal, at its time limit, or when no rank makes progress."""

import math
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Self

import psutil

from launcher.common import compat, progress
from launcher.common.errors import EXIT_FAILED, EXIT_PREEMPTED
from launcher.common.scheduler import STOP_SIGNALS, acknowledge
from launcher.parallel.world import World

_TIME_LIMIT, _SAVE_FAILED = 1000, 1001  # codes of stop reasons, beside the numbers of the signals
_REASONS = {_TIME_LIMIT: "run.time_limit", _SAVE_FAILED: "a failed save"}
_ANSWER_TIME = 3.0  # seconds for the other ranks to say where they are
_SILENT = "gave no answer (frozen, dead or cut off)"
_LONGEST_PAUSE = 5.0  # seconds between two looks for progress
# What tells work from the background of heartbeats and loggers: a share of a core, or bytes written a second.
_BUSY_CPU, _BUSY_WRITING = 0.05, 2**14


class Stop:
    """Collects requests to save and stop, from signals and the clock, so that all ranks act at one step."""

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
        number, is_due = divmod(self.world.all_reduce_max(2 * self._own_reason(save_failed) + is_late), 2)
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


class Watchdog:
    """Ends the job when no rank has made progress for `timeout` seconds, and says where each one is.

    A rank may wait for as long as any other works. Leaving the `with` block is collective.
    """

    def __init__(self, world: World, timeout: float) -> None:
        self.world, self.timeout = world, timeout
        self.report: Callable[[str], None] = _print  # gets the cause, on one rank, just before the job ends
        self.pause = min(timeout / 8, _LONGEST_PAUSE)
        self.last_progress, self.grace = time.monotonic(), 0.0
        self.answer_time = _ANSWER_TIME + 2 * self.pause  # ranks hear of the last progress that far apart
        self.watched = threading.get_ident()
        self.done, self.stack = threading.Event(), ExitStack()
        self.store = world.store
        if world.size > 1:  # a connection of its own: the main thread may be stuck in the middle of a request
            self.store = world.store.clone()  # type: ignore[attr-defined]
        # A worker must not outlive its launcher. A lone process may outlive its shell.
        self.parent = os.getppid() if "LOCAL_RANK" in os.environ else None

    def __enter__(self) -> Self:
        self.stack.callback(self.done.set)
        self.stack.enter_context(compat.around_compilation(progress.working))
        # Two threads, since the store may be on a node that is gone.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self.listener = threading.Thread(target=self._look_for_progress, name="progress", daemon=True)
        self.listener.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self.stack:
            if kind is None:
                self.world.barrier()  # nothing would end a wait for a frozen rank after this
        self.listener.join(_ANSWER_TIME)

    def tick(self) -> None:
        """Report progress. A callback that takes longer than `run.timeout` calls this as its work goes on."""
        progress.tick()

    @contextmanager
    def reporting_to(self, report: Callable[[str], None]) -> Iterator[None]:
        self.report = report
        try:
            yield
        finally:
            self.report = _print

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """Extend the timeout by `seconds` inside this block, for a wait that ends by itself."""
        self.grace = seconds
        try:
            yield
        finally:
            self.last_progress, self.grace = time.monotonic(), 0

    def _look_for_progress(self) -> None:
        """Share signs of progress between the ranks, through a counter in the store."""
        ticks, count, activity = progress.ticks(), 0, _Activity()
        while not self.done.wait(self.pause):
            before, ticks = ticks, progress.ticks()
            has_moved = ticks != before or (progress.is_working() and activity.is_busy())
            if has_moved:
                self.last_progress = time.monotonic()
            with suppress(RuntimeError):  # without the store, a rank goes by its own progress
                before, count = count, self.store.add("progress", int(has_moved))
                if count != before:
                    self.last_progress = time.monotonic()

    def _watch(self) -> None:
        awake = time.monotonic()
        while not self.done.wait(0.25):
            if time.monotonic() - awake > self.timeout / 2:
                self.last_progress = time.monotonic()  # it was suspended, as by Ctrl-Z, which does not count
            awake = time.monotonic()
            if self.parent is not None and os.getppid() != self.parent:
                self.parent = None
                os.kill(os.getpid(), signal.SIGTERM)
            if awake - self.last_progress > self.timeout + self.grace:
                reporter = threading.Thread(target=self._report_stall, daemon=True)
                reporter.start()
                reporter.join(5 * self.answer_time)
                if reporter.is_alive():  # in a request to the store, or to the run's file system
                    _print(
                        f"The run is stuck, with no progress for run.timeout={self.timeout:g} seconds, and "
                        f"rank {self.world.rank} is cut off from the first node or from the run directory."
                    )
                os._exit(EXIT_FAILED)

    def _report_stall(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self.watched])
        place = f"{stack[-1].name} ({stack[-1].filename}:{stack[-1].lineno})"
        places: dict[str, list[int]] = defaultdict(list)
        try:
            self.store.set(f"stalled/{self.world.rank}", place)
            if self.store.add("reporters", 1) > 1:
                time.sleep(2 * self.answer_time)  # or the launcher would end the one that reports
                return
            time.sleep(self.answer_time)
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
            "Start it again to resume, or raise run.timeout if a micro-batch or a callback takes that long."
        )


class _Activity:
    """Measures the CPU time and the writes of this process and its children, except the asking thread's."""

    def __init__(self) -> None:
        self.time, self.used = time.monotonic(), {os.getpid(): _usage(psutil.Process())}

    def is_busy(self) -> bool:
        """Return True if they did real work since the last call."""
        process, used = psutil.Process(), {}
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                used[member.pid] = _usage(member)
        seconds = written = 0.0
        for pid, (cpu, characters) in used.items():
            cpu_before, characters_before = self.used.get(pid, (0, 0))
            seconds += cpu - cpu_before
            written += characters - characters_before
        elapsed = time.monotonic() - self.time
        self.time, self.used = time.monotonic(), used
        return seconds > _BUSY_CPU * elapsed or written > _BUSY_WRITING * elapsed


def _usage(process: psutil.Process) -> tuple[float, float]:
    times = process.cpu_times()
    seconds = times.user + times.system + times.children_user + times.children_system
    if process.pid == os.getpid():
        seconds -= time.thread_time()
    return seconds, process.io_counters().write_chars if psutil.LINUX else 0


def _print(cause: str) -> None:
    print(f"error: {cause}", file=sys.stderr, flush=True)


def _name(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) <= 8:
        return f"ranks {', '.join(map(str, ranks))}"
    return f"{len(ranks)} ranks"
