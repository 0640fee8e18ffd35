"""Recording a failure in result.json.

Any rank may do it, and so may the processes that outlive the ranks. Of their accounts, the one with the
highest `Precedence` stays, and of equal ones the first.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.common.errors import LauncherError, Unavailable
from launcher.storage import journal
from launcher.storage.fence import LeaseLost
from launcher.storage.files import Location
from launcher.storage.lease import Lease
from launcher.storage.rundir import Result, RunDirectory, read_rows


def record_failure(
    run: RunDirectory, error: LauncherError, earlier: Result | None = None, reached: Result | None = None
) -> None:
    """`earlier` is the result that was there before this start, and `reached` says how far the run got.

    A run removes its old result when it starts to train. So if `earlier` is still there, it is still true.
    """
    if isinstance(error, LeaseLost):
        return
    with suppress(OSError, Unavailable, LeaseLost):  # a full disk or an outage must not hide the cause
        if Lease(run.path).is_anothers():  # a successor has begun by the time that a launcher tells
            return
        run.path.mkdir(parents=True, exist_ok=True)
        with _one_at_a_time(run.path):
            stored = run.read_result()
            if stored and (stored == earlier or stored.precedence >= error.precedence):
                return
            reached = reached or _last_logged(run)
            if isinstance(error, Unavailable):
                reached = replace(reached, status="stopped", preempted=True)
            run.write_result(
                replace(reached, reason=str(error), precedence=int(error.precedence), failed_at=time.time())
            )


@contextmanager
def _one_at_a_time(folder: Location) -> Iterator[None]:
    """Lock the folder, if its file system can. A rank's death makes several processes report at once."""
    with ExitStack() as stack:
        if isinstance(folder, Path):
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _last_logged(run: RunDirectory) -> Result:
    last: dict[str, Any] = {}
    for row in journal.rows(run.metrics_file):
        if "loss" in row:
            last = row
    start = [{}, *read_rows(run.starts_file)][-1]
    return Result("failed", last.get("step", 0), last.get("loss"), mesh=start.get("mesh", {}))
