"""One training run, from its config to its result."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.checkpoint.rundir import Result, RunDirectory, locate, read_rows
from launcher.cli.ranks import RankDied, on_ranks
from launcher.config.schema import Config

RUN = "launcher.train.run:run"


def train(config: Config) -> Result:
    try:
        return on_ranks(RUN, config)
    except RankDied as error:
        if config.run.dir:
            record_failure(RunDirectory(config.run.dir), error)
        elif Path(config.resume).is_absolute():
            record_failure(locate(config.resume)[0], error)
        raise


def record_failure(run: RunDirectory, error: Exception) -> None:
    """Write the result that the ranks could not, with as much as they had logged."""
    last = next((row for row in reversed(read_rows(run.metrics_file)) if "loss" in row), {})
    start = next(reversed(read_rows(run.starts_file)), {})
    result = Result("failed", last.get("step", 0), last.get("loss"), mesh=start.get("mesh", {}))
    with suppress(OSError):  # a full disk must not hide the cause
        run.path.mkdir(parents=True, exist_ok=True)
        run.write_result(replace(result, reason=str(error)))
