"""One training run, from its config to its result."""

import os
from dataclasses import replace

from launcher.config.schema import Config
from launcher.errors import RunError
from launcher.launch.ranks import on_ranks
from launcher.storage.failure import record_failure
from launcher.storage.rundir import Result, choose_directory

RUN = "launcher.planner.auto:run"


def train(config: Config) -> Result:
    if "WORLD_SIZE" in os.environ or (config.run.nproc or 1) == 1:
        return on_ranks(RUN, config)

    # This process outlives the ranks, so it can record the death of one, if it knows the directory.
    config.mesh.fit(config.run.nproc or 1)
    directory = choose_directory(config.run.dir, config.resume)
    earlier = directory.read_result()
    try:
        return on_ranks(RUN, replace(config, run=replace(config.run, dir=str(directory.path))))
    except RunError as error:
        record_failure(directory, error, earlier)
        raise
