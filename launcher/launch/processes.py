"""Starting, signalling and ending child processes, for the ranks of a run and the jobs of a sweep."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.process import BaseProcess
from typing import Any

from launcher.common.scheduler import STOP_SIGNALS, acknowledge
from launcher.parallel.host import has_gpu_driver

POLL_SECONDS = 0.05


def forks() -> bool:
    """Return True if children are forked, which saves each the seconds that torch takes to import.

    Not where there is a GPU: any library that asks about it during import leaves CUDA unusable after a fork.
    """
    return sys.platform == "linux" and not has_gpu_driver()


@cache
def import_trainer() -> None:
    """Import the trainer and what FSDP imports on first use, with the garbage collector off.

    The collector would spend a fifth of that time on objects that never die, and walk them ever after.
    """
    gc.disable()
    try:
        importlib.import_module("torch._dynamo")
        import launcher.api  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def preload() -> None:
    """Import the trainer in this process if children are forked, so that they need not each import it."""
    if forks():
        import_trainer()


def start(target: Callable[..., None], *args: Any) -> BaseProcess:
    """Run `target(*args)` in a child that a stop signal ends until it sets handlers of its own."""
    context: Any = multiprocessing.get_context("fork" if forks() else "spawn")
    process = context.Process(target=_child, args=(target, *args))
    # Held back across the fork, or the child could take a signal with its parent's handler and lose it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _child(target: Callable[..., None], *args: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning, which the top process passes on
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    target(*args)


def send(processes: Iterable[BaseProcess], number: int) -> None:
    for process in processes:
        if process.pid and process.is_alive():
            os.kill(process.pid, number)


def kill(processes: Iterable[BaseProcess]) -> None:
    processes = list(processes)
    send(processes, signal.SIGKILL)
    for process in processes:
        process.join()


@contextmanager
def catching(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[list[int]]:
    """Collect these signals in a list instead of acting on them."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        acknowledge(number)
        caught.append(number)

    before = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_now(status: int) -> None:
    """Flush the output and exit at once. It works in an exit handler, where `sys.exit` sets no status."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def orphaned() -> bool:
    """Return True if this is a child from `start` whose parent has died."""
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid != os.getppid()


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def stated_threads() -> int | None:
    """Return the thread count in OMP_NUM_THREADS, if any. It may list one for each level of nesting."""
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0) or None


def threads_for_each(ranks: int) -> int:
    return stated_threads() or max(1, cores() // ranks)


def was_stopped(process: BaseProcess) -> bool:
    """Return True if a stop signal ended the process, which happens before it has anything to save."""
    return -(process.exitcode or 0) in STOP_SIGNALS
