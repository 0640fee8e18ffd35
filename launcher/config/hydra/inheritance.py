"""Laying stored settings over a recipe's, which are defaults and so yield to what a run began with."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf

from launcher.config.hydra.interpolation import plain
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.config.stages import ADAPTER_KEYS, carried_keys

_DEFAULTS = asdict(Config())


def whole_keys(leaves: Iterable[str]) -> set[str]:
    """Return the keys of the schema that hold these, such as `model.overrides` for one of its entries."""
    return {key for leaf in leaves for key in schema_keys() if f"{leaf}.".startswith(f"{key}.")}


def restore(tree: DictConfig, stored: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Give those keys their stored values. A key that the stored release lacked takes its default."""
    for key in keys:
        OmegaConf.update(tree, key, _value(stored, key), merge=False)


def carry_over(tree: DictConfig, source: Mapping[str, Any], by_user: set[str], by_recipe: set[str]) -> None:
    """Give a new stage the model and the tokenizer of its `source`, as far as the user does not set them."""
    own = plain(tree, resolve=False)
    keys = set(carried_keys(with_adapters=_continues_adapters(own, source, by_user))) - by_user
    keys -= {key for key in by_recipe if key.startswith("model.rope_")}  # the purpose of such a recipe
    if "data.chat_template" in by_user:
        keys.discard("data.template_args")
    restore(tree, source, keys)
    if "model.overrides" in by_user:
        overrides = _value(source, "model.overrides") | _value(own, "model.overrides")
        OmegaConf.update(tree, "model.overrides", overrides, merge=False)


def _continues_adapters(own: Mapping[str, Any], source: Mapping[str, Any], by_user: Collection[str]) -> bool:
    stated = [key for name in ADAPTER_KEYS if (key := f"lora.{name}") in by_user]
    agrees = all(_value(own, key) == _value(source, key) for key in stated)
    return bool(_value(own, "lora.rank") and _value(source, "lora.rank") and agrees)


def _value(config: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    if not section:
        return config.get(name, _DEFAULTS[name])
    return (config.get(section) or {}).get(name, _DEFAULTS[section][name])
