"""Keys that say one thing in different units, such as a run's length. The last layer to set one decides."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.config.exclusive import EXCLUSIVE_KEYS
from launcher.config.hydra.interpolation import plain
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.storage.secrets import texts

_DEFAULTS = flatten(asdict(Config()))


def settle_file(content: DictConfig, package: str) -> None:
    """Make a YAML file that sets one of the keys reset the others, before Hydra lays it over other files."""
    stated = plain(content, resolve=False)
    for section, names in EXCLUSIVE_KEYS:
        prefix, keys = f"{section}.", stated.get(section)
        if package == section:
            prefix, keys = "", stated
        elif package not in ("", "_global_"):
            continue
        if isinstance(keys, dict) and any(keys.get(name) is not None for name in names):
            for name in names:
                if keys.get(name) is None:
                    OmegaConf.update(content, prefix + name, _DEFAULTS[f"{section}.{name}"])


def settle_command_line(values: Sequence[Override], tree: DictConfig) -> None:
    """`values` have been applied to `tree`."""
    given: dict[str, Any] = {}
    for override in values:
        if not override.is_delete():
            given |= flatten({override.key_or_group: override.value()})
    for section, names in EXCLUSIVE_KEYS:
        keys = [f"{section}.{name}" for name in names]
        chosen = [key for key in keys if given.get(key) is not None]
        if len(chosen) > 1:
            raise UsageError(f"{chosen[0]} and {chosen[1]} say the same thing in two ways; leave one out.")
        if chosen:
            for key in set(keys) - set(chosen):
                OmegaConf.update(tree, key, _DEFAULTS[key])


def check_references(tree: DictConfig, config: Config) -> None:
    if (key := config.train.length_key) != "steps" and (name := referrer_of(tree, "train.steps")):
        raise UsageError(
            f"{name} refers to train.steps, which train.{key} decides only once the run starts. "
            f"Give {name} a number, or the length as train.steps."
        )


def referrer_of(tree: DictConfig, key: str) -> str | None:
    """Return the first key whose value refers to `key`."""
    values = flatten(plain(tree, resolve=False))
    return next((name for name in values if any(f"${{{key}}}" in text for text in texts(values[name]))), None)
