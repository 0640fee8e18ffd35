"""One training run, from its config to its result."""

import os
import time
from contextlib import suppress
from dataclasses import replace

from launcher.config.schema import Config
from launcher.errors import LauncherError, RunError
from launcher.launch.processes import preload
from launcher.launch.ranks import KILLED, RankDied, on_ranks
from launcher.storage.rundir import Result, RunDirectory, read_rows

RUN = "launcher.planner.auto:run"


def train(config: Config) -> Result:
    if "WORLD_SIZE" in os.environ or (config.run.nproc or 1) == 1:
        return on_ranks(RUN, config)

    # This process outlives the ranks, so it can record the death of one, if it knows the directory.
    config.mesh.fit(config.run.nproc or 1)
    preload(RUN)
    from torch.distributed import HashStore

    from launcher.storage.lock import choose_directory

    directory, began = choose_directory(config, HashStore()), time.time()
    try:
        return on_ranks(RUN, replace(config, run=replace(config.run, dir=str(directory.path))))
    except RunError as error:
        if not _earlier_result_holds(directory, began):
            record_failure(directory, error, since=began)
        raise


def record_failure(run: RunDirectory, error: LauncherError, *, since: float | None = None) -> None:
    """Write the result that the ranks could not. A cause that they wrote `since` stays, if it says more."""
    own = run.read_result()
    fresh = own and own.status == "failed" and since and run.result_file.stat().st_mtime >= since
    if own and fresh and (not isinstance(error, RankDied) or KILLED in str(own.reason)):
        return
    last = [{}, *(row for row in read_rows(run.metrics_file) if "loss" in row)][-1]
    start = [{}, *read_rows(run.starts_file)][-1]
    result = Result("failed", last.get("step", 0), last.get("loss"), None, start.get("mesh", {}), str(error))
    with suppress(OSError):  # a full disk must not hide the cause
        run.path.mkdir(parents=True, exist_ok=True)
        run.write_result(result)


def _earlier_result_holds(run: RunDirectory, began: float) -> bool:
    """A run removes its old result when it starts to train. Until then it has changed nothing."""
    return run.result_file.exists() and run.result_file.stat().st_mtime < began
