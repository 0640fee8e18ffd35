"""Tokenising batches of records on all cores, with the results in the order of the batches."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import TypeVar

import psutil

from launcher.common import progress
from launcher.common.errors import LauncherError, RunError
from launcher.data.encode.documents import Documents
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.tally import Tally
from launcher.data.order.places import Mark, encode_marked
from launcher.data.read.records import Record

T = TypeVar("T")
Encoded = tuple[Documents, list[Mark], Tally]

_ALONE_FOR = 2.0  # seconds of tokenising, about what it costs to start a worker
_WORKER_BYTES = 1 << 30  # of memory, with transformers imported

_encoder: Encoder  # a worker's


def encode_all(encoder: Encoder, batches: Iterator[tuple[T, list[Record]]]) -> Iterator[tuple[T, Encoded]]:
    """Each batch comes with a tag, which is handed back. Small data are done before any worker starts."""
    spent = 0.0
    for tag, records in batches:
        began = time.monotonic()
        encoded = _encode(encoder, records)
        spent += time.monotonic() - began
        yield tag, encoded
        if spent > _ALONE_FOR and (count := worker_count()) > 1:
            yield from _on_workers(encoder, batches, count)


def worker_count() -> int:
    """loky counts the cores that the scheduler or the container allows."""
    import loky

    return min(loky.cpu_count(), psutil.virtual_memory().available // _WORKER_BYTES)


def _on_workers(
    encoder: Encoder, batches: Iterator[tuple[T, list[Record]]], count: int
) -> Iterator[tuple[T, Encoded]]:
    # Not multiprocessing: a fork is unsafe beside torch's threads, and a spawn runs the user's script again.
    import loky

    alone = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_start, initargs=(encoder, os.getpid()), env=alone)
    pending: deque[tuple[T, Future[Encoded]]] = deque()

    def finish(left: int) -> Iterator[tuple[T, Encoded]]:
        while len(pending) > left:
            tag, future = pending.popleft()
            with progress.working():
                encoded = future.result()
            yield tag, encoded

    try:
        while True:
            try:
                tag, records = next(batches)
            except StopIteration:
                break
            except LauncherError:
                yield from finish(0)  # they are kept, and a fault in one of them comes first
                raise
            pending.append((tag, pool.submit(_work, records)))
            yield from finish(2 * count)
        yield from finish(0)
    except BrokenExecutor:
        raise RunError(
            "A tokenising process was killed, perhaps for want of memory. The same command goes on from "
            "here; LOKY_MAX_CPU_COUNT=N starts fewer processes."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _encode(encoder: Encoder, records: list[Record]) -> Encoded:
    tally = Tally()
    return *encode_marked(encoder, records, tally), tally


def _start(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(stop, signal.SIG_IGN)  # a scheduler signals every process, and the parent decides
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _work(records: list[Record]) -> Encoded:
    return _encode(_encoder, records)
