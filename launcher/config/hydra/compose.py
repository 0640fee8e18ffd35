"""Loading a checked `Config` from command-line arguments, a mapping or a stored run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.config import stored
from launcher.config.hydra.inherit import Command
from launcher.config.hydra.interpolation import (
    check_secrets_restored,
    env_variables_by_key,
    plain,
    referrer_of,
    with_env_keys,
)
from launcher.config.hydra.layers import Arguments, Composer, composer_for
from launcher.config.hydra.overrides import from_mapping, split_file
from launcher.config.parse import expanded, parse_config, with_absolute_paths
from launcher.config.schema import Config, default_learning_rate, with_learning_rate
from launcher.storage.files import location
from launcher.storage.secrets import remember_secrets


def load_config(
    overrides: Sequence[str] | Mapping[Any, Any] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
) -> Config:
    """Return the config that `python -m launcher OVERRIDES` would train with. Mistakes raise UsageError.

    A mapping has nested or dotted keys, and its values are taken as they are.
    """
    if isinstance(overrides, Mapping):
        return compose_config(composer_for(config_dir, config_name), from_mapping(overrides))
    file, arguments = split_file(overrides)
    return compose_config(composer_for(config_dir, config_name, file), arguments)


def load_stored_config(
    run_dir: str | Path, overrides: Sequence[str] = (), *, config_dir: str | Path | None = None
) -> Config:
    """Return the config of a run or checkpoint, for use in one process unless `run.nproc` is overridden."""
    file, arguments = split_file(overrides)
    ours = from_mapping({"resume": _absolute(str(run_dir)), "run.nproc": None})
    return compose_config(composer_for(config_dir, None, file), [*ours, *arguments], training=False)


def compose_config(
    composer: Composer,
    arguments: Arguments,
    job_number: int | None = None,
    *,
    training: bool = True,
    sweep_settings: dict[str, Any] | None = None,
) -> Config:
    """Compose and check a config. A sweep's stored `sweep_settings` take the place of the defaults."""
    command = Command(composer, arguments)
    tree, origin = command.compose(training=training, sweep_settings=sweep_settings)
    if job_number is not None:
        tree.hydra.job.num = tree.hydra.job.id = job_number
    config = _parse(tree)
    remember_secrets(config)
    check_secrets_restored(config, training=training)
    _check_references_to_steps(tree, config)
    if origin is None:
        return config
    config = stored.with_consent(config, command.stated, origin.run, training=training)
    if origin.earlier_stage:
        config = stored.as_stage_of(config, origin.earlier_stage)
    if config.resume not in stored.RESUME_MODES:
        config = replace(config, resume=_absolute(config.resume))
    return stored.with_fitting_mesh(config, command.stated)


def draft_config(composer: Composer, arguments: Arguments, missing_key: str) -> dict[str, Any]:
    """Return every key, unresolved, of a config that cannot be loaded because `missing_key` has no value."""
    tree, _ = Command(composer, arguments).compose()
    OmegaConf.update(tree, missing_key, MISSING, merge=False)
    return plain(tree, resolve=False)


def _parse(tree: DictConfig) -> Config:
    """Resolve and check the tree. The default learning rate is filled in if the model's size is known."""
    env_variables = env_variables_by_key(tree)
    referrer = None
    if OmegaConf.select(tree, "optim.lr", throw_on_resolution_failure=False) is None:
        referrer = referrer_of(tree, "optim.lr")
    if referrer:
        tree.optim.lr = 1.0  # a placeholder, so that the rest resolves
    config = parse_config(with_absolute_paths(plain(tree)))
    width = config.model.dim
    if referrer:
        if not width:
            raise UsageError(
                f"{referrer} refers to optim.lr, whose default depends on the loaded model; set it."
            )
        tree.optim.lr = default_learning_rate(config, width)
        config = parse_config(with_absolute_paths(plain(tree)))
    if width:
        config = with_learning_rate(config, width)
    return with_env_keys(config, env_variables)


def _check_references_to_steps(tree: DictConfig, config: Config) -> None:
    key = config.train.length_key
    if key == "steps":
        return
    name = referrer_of(tree, "train.steps")
    if name:
        raise UsageError(
            f"{name} refers to train.steps, which train.{key} decides only once the run starts. "
            f"Give {name} a number, or the length as train.steps."
        )


def _absolute(path: str) -> str:
    return str(location(expanded(path)).absolute())
