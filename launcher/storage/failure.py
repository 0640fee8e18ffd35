"""Recording a failure in result.json.

Any rank may do it, and so may the processes that outlive the ranks. Of their accounts, the one with the
highest `Precedence` stays, and of equal ones the first.
"""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.errors import LauncherError, Unavailable
from launcher.storage import journal
from launcher.storage.fence import LeaseLost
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
        stored = run.read_result()
        if stored and (stored == earlier or stored.precedence >= error.precedence):
            return
        reached = reached or _last_logged(run)
        if isinstance(error, Unavailable):
            reached = replace(reached, status="stopped", preempted=True)
        run.path.mkdir(parents=True, exist_ok=True)
        run.write_result(
            replace(reached, reason=str(error), precedence=int(error.precedence), failed_at=time.time())
        )


def _last_logged(run: RunDirectory) -> Result:
    last: dict[str, Any] = {}
    for row in journal.rows(run.metrics_file):
        if "loss" in row:
            last = row
    start = [{}, *read_rows(run.starts_file)][-1]
    return Result("failed", last.get("step", 0), last.get("loss"), mesh=start.get("mesh", {}))
