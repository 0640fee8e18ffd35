"""What `resume=DIR` and `train.init_from` take from a stored config, and what needs the user's consent."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.config.hydra.limits import check_yaml
from launcher.config.keys import Trait, imports_code, traits
from launcher.config.mesh import DIMENSIONS, MeshConfig
from launcher.config.parse import flatten, schema_keys
from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.messages import say
from launcher.storage.files import location
from launcher.storage.rundir import RunDirectory, locate, read_stored_config


def is_of_a_run(file: Path) -> bool:
    """Whether a run wrote this file, and it still lies in that run's directory or checkpoint."""
    run = RunDirectory(file.parent)
    return file == run.config_file and (run.starts_file.exists() or (run.path / "manifest.json").exists())


def inherited(path: str, afresh: Trait = Trait.PER_START) -> dict[str, Any]:
    """The stored config of a run or checkpoint, less the keys that start `afresh`."""
    run, checkpoint = locate(path)
    file = RunDirectory(checkpoint or run.path).config_file
    with suppress(OSError, yaml.YAMLError):  # then another copy is read
        check_yaml(str(file), file.read_bytes())
    config = read_stored_config(path)
    dropped = [key for key in schema_keys() if afresh & traits(key)]
    if "WORLD_SIZE" in os.environ:  # torchrun has started the ranks
        dropped.append("run.nproc")
    for key in dropped:
        section, _, name = key.rpartition(".")
        if not section:
            config.pop(name, None)
        elif isinstance(config.get(section), dict):
            config[section].pop(name, None)
    return config


def inherited_with_weights(init_from: str, run_dir: str | None) -> dict[str, Any] | None:
    """The config under `train.init_from`. None if that is no folder, which the run's start refuses."""
    with suppress(OSError):  # the start names the cause
        # The same command again goes on, also once the other run has changed or is gone.
        if run_dir and RunDirectory(run_dir).checkpoints():
            return inherited(run_dir)
        if location(init_from).is_dir():
            return inherited(init_from, Trait.PER_START | Trait.PER_RUN)
    return None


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


def check_consent(config: Config, restated: Collection[str]) -> None:
    for key, value in flatten(asdict(config)).items():
        if imports_code(key, value) and key not in restated and not config.run.trust_code:
            raise UsageError(
                f"The stored config has {key}={value}, which imports code from outside meshlaunch. "
                f"If you trust it, add run.trust_code=true; or set {key} yourself."
            )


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
