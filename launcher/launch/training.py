"""Training and scoring on the ranks that the command describes.

What runs on a rank imports the trainer only when it is called, so that a mistake need not wait for torch.
"""

import os
from dataclasses import replace
from typing import Any

from launcher.common.errors import RunError
from launcher.config.schema import Config
from launcher.launch.ranks import on_ranks
from launcher.storage.results import record_failure
from launcher.storage.rundir import Result, choose_directory, removed_if_refused


def train(config: Config) -> Result:
    nproc = config.run.nproc or 1
    if "WORLD_SIZE" in os.environ or nproc == 1:
        return on_ranks(train_as_rank, config)

    # This process outlives the ranks, so it can record the death of one, if it knows the directory.
    config.mesh.fit(nproc)
    directory = choose_directory(config.run.dir, config.resume)
    earlier = directory.read_result()
    try:
        with removed_if_refused(directory):
            return on_ranks(train_as_rank, replace(config, run=replace(config.run, dir=str(directory.path))))
    except RunError as error:
        record_failure(directory, error, earlier)
        raise


def train_as_rank(config: Config) -> Result:
    from launcher.api import Trainer

    # On several nodes run.nproc counted one node's ranks, and to the trainer it means all of them.
    if config.run.nproc != int(os.environ.get("WORLD_SIZE", 1)):
        config = replace(config, run=replace(config.run, nproc=None))
    return Trainer(config).run()


def evaluate_as_rank(config: Config) -> dict[str, Any]:
    from launcher.train.commands import evaluate

    return evaluate(config)


def generate_as_rank(config: Config, prompt: str, **sampling: Any) -> str:
    from launcher.train.commands import generate

    return generate(config, prompt, **sampling)


def generate_file_as_rank(config: Config, prompts: str, out: str | None, **sampling: Any) -> None:
    from launcher.train.commands import generate_file

    generate_file(config, prompts, out, **sampling)
