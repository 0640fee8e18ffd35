"""Starting the ranks for training, `eval`, `generate`, `chat` and `verify`.

What runs on a rank imports the trainer only when it is called, so that a mistake need not wait for torch.
"""

import math
import os
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.common.errors import EXIT_FAILED, RunError
from launcher.common.messages import counted, is_first_rank, say
from launcher.config.mesh import DIMENSIONS, MeshConfig
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.launch.ranks import Placement, on_ranks, placement_of, supervise
from launcher.storage.results import record_failure
from launcher.storage.rundir import Result, choose_directory, removed_if_refused

if TYPE_CHECKING:
    from launcher.verify.record import Recording

_MAX_VERIFY_RANKS = 8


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


def generate_as_rank(config: Config, prompt: str, **sampling: Any) -> list[str]:
    from launcher.train.commands import generate

    return generate(config, prompt, **sampling)


def generate_file_as_rank(config: Config, prompts: str, out: str | None, **sampling: Any) -> None:
    from launcher.train.commands import generate_file

    generate_file(config, prompts, out, **sampling)


def chat_as_rank(config: Config, system: str | None, **sampling: Any) -> None:
    from launcher.train.commands import chat

    chat(config, system, **sampling)


def verify(config: Config) -> int:
    """Record a few steps on the mesh, resume on another, and compare both with one plain process.

    Return the exit status.
    """
    if os.environ.get("WORLD_SIZE") == "1":  # one rank verifies no mesh, so start as many as it takes
        _leave_torchrun()
    if "WORLD_SIZE" not in os.environ and config.run.nproc is None:
        config = with_default_world(config)
    threads, folder = processes.threads_for_each(1), _make_folder(config)
    try:
        recording = _record(config, folder)
        if folder is None:
            return 0
        _leave_torchrun()
        other_world = replace(config.run, nproc=1)
        if recording.shape.size == 1:  # a run on one GPU may have no second one to resume on
            other_world = replace(config.run, nproc=2, device="cpu")
        resumed = on_ranks(
            partial(_resume_as_rank, recording), replace(config, mesh=MeshConfig(), run=other_world)
        )
        import torch

        from launcher.verify.compare import compare

        torch.set_num_threads(threads)  # it was imported with one rank's share
        report = compare(config, recording, resumed)
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
    print(report)
    return 0 if report.passed else EXIT_FAILED


def with_default_world(config: Config) -> Config:
    """Return the config with the fewest ranks on which every technique that the mesh names is in use."""
    asked = {name: getattr(config.mesh, name) for name in DIMENSIONS}
    degrees = {name: degree for name, degree in asked.items() if degree != "auto"}
    if not config.mesh.planned:
        degrees = {name: degrees.get(name, 2) for name in asked}
    ep = config.mesh.ep
    if isinstance(ep, int) and ep > 1 and asked["shard"] == "auto":
        degrees["shard"] = max(degrees.get("shard", 1), ep // math.gcd(ep, degrees.get("cp", 1)))
    for name in sorted(degrees, key=degrees.__getitem__, reverse=True):
        if (
            math.prod(degrees.values()) > _MAX_VERIFY_RANKS and degrees[name] > 2
        ):  # a divisor suits the model too
            degrees[name] = next(n for n in range(2, degrees[name] + 1) if degrees[name] % n == 0)
    reduced: dict[str, Any] = {name: n for name, n in degrees.items() if asked[name] not in ("auto", n)}
    shards = degrees.get("shard", 1) * degrees.get("cp", 1)
    if isinstance(ep, int) and shards % ep:
        asked["ep"], reduced["ep"] = ep, math.gcd(ep, shards)
    world = math.prod(degrees.values())
    if config.mesh.planned and "auto" in asked.values():  # two ranks for the planner to place
        world *= 2
    changes = "".join(f", with mesh.{name}={degree} for {asked[name]}" for name, degree in reduced.items())
    say(f"Verifying on {counted(world, 'rank')}{changes}; run.nproc sets another number.")
    return replace(config, mesh=replace(config.mesh, **reduced), run=replace(config.run, nproc=world))


def _make_folder(config: Config) -> Path | None:
    """Make the temporary folder that the parts of `verify` share. Ranks other than 0 get None."""
    several_nodes = placement_of(config).agents > 1
    if not is_first_rank():
        return None
    if several_nodes:  # they share the working directory more often than they share /tmp
        return Path(tempfile.mkdtemp(prefix="meshlaunch-verify-", dir=Path.cwd()))
    return Path(tempfile.mkdtemp(prefix="meshlaunch-verify-"))


def _record(config: Config, folder: Path | None) -> "Recording":
    function = partial(_record_as_rank, folder)
    if "WORLD_SIZE" in os.environ or config.run.nproc != 1:
        return on_ranks(function, config)
    with processes.catching() as caught:  # not in this process, which could not fork safely afterwards
        return supervise(function, config, Placement(1), caught)


def _record_as_rank(folder: Path | None, config: Config) -> "Recording":
    from launcher.verify.record import record

    return record(config, folder)


def _resume_as_rank(first: "Recording", config: Config) -> "Recording":
    from launcher.verify.record import record_resume

    return record_resume(config, first)


def _leave_torchrun() -> None:
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
