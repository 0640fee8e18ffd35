"""What `resume=DIR` and `train.init_from` take from a stored config, and what needs the user's consent."""

import copy
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.hydra.limits import check_yaml
from launcher.config.keys import Trait, traits
from launcher.config.mesh import DIMENSIONS, MeshConfig
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.storage.files import location
from launcher.storage.results import phase_starts
from launcher.storage.rundir import RunDirectory, locate, read_stored_config, use_kept_inputs


def is_of_a_run(file: Path) -> bool:
    """Whether a run wrote this file, and it still lies in that run's directory or checkpoint."""
    run = RunDirectory(file.parent)
    return file == run.config_file and (run.starts_file.exists() or (run.path / "manifest.json").exists())


def inherited(path: str) -> dict[str, Any]:
    """Return the stored config of a run or checkpoint, less the keys that belong to one launch."""
    run, checkpoint = locate(path)
    file = RunDirectory(checkpoint or run.path).config_file
    with suppress(OSError, yaml.YAMLError):  # then another copy is read
        check_yaml(str(file), file.read_bytes())
    config = without(read_stored_config(path), Trait.PER_START)
    if "WORLD_SIZE" in os.environ:  # torchrun has started the ranks
        config.get("run", {}).pop("nproc", None)
    with suppress(OSError):  # then the missing path is reported where it is opened
        use_kept_inputs(config, run)
    return config


def without(stored: dict[str, Any], trait: Trait) -> dict[str, Any]:
    """Return a copy of a stored config without the keys that have this trait."""
    config = copy.deepcopy(stored)
    for key in schema_keys():
        section, _, name = key.rpartition(".")
        holder = config.get(section) if section else config
        if trait & traits(key) and isinstance(holder, dict):
            holder.pop(name, None)
    return config


def to_resume(path: str) -> dict[str, Any]:
    """Return the config with which a run continues from `path`: the run, or one of its checkpoints."""
    config, (run, checkpoint) = inherited(path), locate(path)
    if checkpoint and run.config_file.exists():  # an old checkpoint must not undo what the run now keeps
        config["checkpointing"] = read_stored_config(run.path).get("checkpointing", {})
    elif not checkpoint and max(run.checkpoints(), default=None) in phase_starts(run)[-1:]:
        config["train"]["new_phase"] = True  # the last phase has yet to save, so it begins again
    return config


def of_weights(path: str) -> dict[str, Any]:
    """Return the config that the weights at `path` were trained with. A run's own may be of a later phase."""
    run, named = locate(path)
    newest = None if named else run.newest_checkpoint()
    return inherited(str(newest or path))


def of_earlier_stage(init_from: str) -> dict[str, Any] | None:
    """Return the config under `train.init_from`, or None if that is no folder, which the start refuses."""
    with suppress(OSError):  # the start names the cause
        if location(init_from).is_dir():
            return of_weights(init_from)
    return None


def has_begun(run_dir: str) -> bool:
    """Return True if the directory holds a run, which a command with this `run.dir` resumes."""
    with suppress(OSError):  # the start names the cause
        run = RunDirectory(run_dir)
        return any((folder / "manifest.json").exists() for folder in run.checkpoints().values())
    return False


def drop_replaced(config: dict[str, Any], restated: Collection[str], keeps_batch: bool) -> None:
    """Drop the stored keys that would clash with a restated one, or leave it no effect."""
    for key, other in (("path", "mix"), ("mix", "path")):
        if f"data.{key}" in restated:
            config.get("data", {}).pop(other, None)
    if "train.global_batch" in restated and not keeps_batch:
        config.get("train", {}).pop("batch_ramp", None)


def drop_decay(config: dict[str, Any], restated: Collection[str], schedule: object) -> None:
    """Drop the length of wsd's decay, if the command names another `schedule`."""
    if "schedule.name" in restated and schedule != "wsd":
        config.get("schedule", {}).pop("decay_steps", None)


def with_fitting_mesh(config: Config, restated: Collection[str]) -> Config:
    """Let stored degrees that do not fit this world become `auto`. Restated ones stay strict."""
    world = int(os.environ.get("WORLD_SIZE") or config.run.nproc or 1)
    if _fits(config.mesh, world):
        return config
    free = [name for name in DIMENSIONS if f"mesh.{name}" not in restated]
    loose: dict[str, Any] = {name: "auto" for name in free if getattr(config.mesh, name) not in (1, "auto")}
    if "shard" in free and not loose:
        loose["shard"] = "auto"
    if "mesh.ep" not in restated and config.mesh.ep not in (1, "auto"):
        if config.mesh.shard == "auto":
            loose.pop("shard", None)
        loose["ep"] = "auto"
    if not _fits(mesh := replace(config.mesh, **loose), world):
        return config
    was = ", ".join(f"mesh.{name}={getattr(config.mesh, name)}" for name in loose)
    say(f"The stored {was} does not fit a world of {world}, and becomes auto.")
    return replace(config, mesh=mesh)


def _fits(mesh: MeshConfig, world: int) -> bool:
    try:
        mesh.fit(world)
    except UsageError:
        return False
    return True
