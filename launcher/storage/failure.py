"""Recording a failure in result.json.

Any rank may do it, and so may the processes that outlive the ranks. Of their accounts, the one with the
highest `Precedence` stays, and of equal ones the first.
"""

import time
from contextlib import suppress
from dataclasses import replace

from launcher.errors import LauncherError
from launcher.storage.rundir import Result, RunDirectory, read_rows


def record_failure(
    run: RunDirectory, error: LauncherError, earlier: Result | None = None, reached: Result | None = None
) -> None:
    """`earlier` is the result that was there before this start, and `reached` says how far the run got.

    A run removes its old result when it starts to train. So if `earlier` is still there, it is still true.
    """
    stored = run.read_result()
    if stored and (stored == earlier or stored.precedence >= error.precedence):
        return
    with suppress(OSError):  # a full disk must not hide the cause
        reached = reached or _last_logged(run)
        run.path.mkdir(parents=True, exist_ok=True)
        run.write_result(
            replace(reached, reason=str(error), precedence=int(error.precedence), failed_at=time.time())
        )


def _last_logged(run: RunDirectory) -> Result:
    last = [{}, *(row for row in read_rows(run.metrics_file) if "loss" in row)][-1]
    start = [{}, *read_rows(run.starts_file)][-1]
    return Result("failed", last.get("step", 0), last.get("loss"), mesh=start.get("mesh", {}))
