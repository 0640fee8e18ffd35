"""Laying a command over the stored config of the run that it resumes, or of the stage that it starts from.

The user's own keys win over stored ones. A recipe's keys are defaults, so stored ones win over them.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from omegaconf import DictConfig, OmegaConf

from launcher.config import stored
from launcher.config.hydra.interpolation import escaped, plain, usage_errors, with_env_references
from launcher.config.hydra.layers import Arguments, Composer
from launcher.config.hydra.overrides import parse_override
from launcher.config.keys import Trait
from launcher.config.parse import enclosing_keys, expanded, flatten
from launcher.config.requeue import config_source
from launcher.config.schema import Config
from launcher.config.stored import ADAPTER_KEYS, RESUME_MODES, Stored, carried_keys
from launcher.storage.rundir import locate

_DEFAULTS = asdict(Config())
_DATA_SOURCE_KEYS = {"data.source", "data.path", "data.mix"}


@dataclass(frozen=True)
class Origin:
    """Where the stored settings in a config come from."""

    run: str | None
    earlier_stage: Stored | None = None  # the config of that run, if a new stage starts from it


class Command:
    """The overrides of one command, and the config tree that they give together with any stored settings."""

    def __init__(self, composer: Composer, arguments: Arguments) -> None:
        self._composer = composer
        self._overrides = [parse_override(argument) for argument in arguments]

    @cached_property
    def stated(self) -> set[str]:
        """The keys that the command sets, itself or by its options, recipe or file."""
        return set(self._composer.stated(self._overrides))

    @cached_property
    def _recipe_keys(self) -> set[str]:
        return self._composer.recipe_keys(self._overrides)

    def compose(
        self, *, training: bool = True, sweep_settings: Stored | None = None
    ) -> tuple[DictConfig, Origin | None]:
        """Return the whole tree, and where any stored settings in it come from."""
        tree = self._composer.compose(self._overrides)
        with usage_errors():
            resume = expanded(str(tree.resume))
            run_dir, init_from = _path(tree, "run.dir"), _path(tree, "train.init_from")
        recipe = _recipe(tree)
        resumed = None  # the run or checkpoint that this command continues
        if resume not in RESUME_MODES:
            resumed = config_source(resume, run_dir) if training else resume
        elif run_dir and sweep_settings is None and stored.has_checkpoint(run_dir):
            resumed = run_dir

        origin = None
        if sweep_settings is not None:
            tree = self._resume(copy.deepcopy(sweep_settings), tree)
            origin = Origin(run_dir)
        elif resumed:
            base = stored.read_for_resume(resumed) if training else stored.read_for_weights(resumed)
            tree = self._resume(base, tree)
            origin = Origin(str(locate(resumed)[0].path))
        if init_from and not resumed:
            source = stored.read_earlier_stage(init_from)
            if source:
                tree = self._start_stage(source, tree, is_new=sweep_settings is None)
                origin = Origin(str(locate(init_from)[0].path), source)

        if recipe and OmegaConf.is_config(tree.get("run")):
            tree.run.recipe = escaped(recipe)
        has_rank = OmegaConf.select(tree, "lora.rank", throw_on_resolution_failure=False)
        if recipe and has_rank and not (resumed or init_from) and "lora.rank" in self._recipe_keys:
            tree.lora.rank_is_default = True
        return tree, origin

    def _resume(self, base: Stored, new_run: DictConfig) -> DictConfig:
        """Lay the command over the config of the run that it resumes.

        That config holds the run's recipe already, with whatever was laid over it.
        """
        original, recipe = _as_layer(base, new_run), _recipe(new_run)
        tree = self._overlay(base, new_run, is_resume=True)
        if not recipe:
            return tree
        keys = self._recipe_keys
        if recipe != base.get("run", {}).get("recipe"):
            # Our recipes may have gained keys since. And a stage has its model from the one before it.
            keys = self._recipe_keys - enclosing_keys(flatten(base))
            if base.get("train", {}).get("init_from"):
                keys |= self._recipe_keys & set(carried_keys(with_adapters=True))
        _restore(tree, original, keys)
        return tree

    def _start_stage(self, source: Stored, tree: DictConfig, *, is_new: bool) -> DictConfig:
        """Return the tree of a run that starts from `source`. With no data named, it inherits every key."""
        if is_new and not _DATA_SOURCE_KEYS & self.stated:
            tree = self._overlay(stored.without_trait(source, Trait.PER_RUN), tree, is_resume=False)
        by_recipe = self._recipe_keys if _recipe(tree) else set()
        by_user = enclosing_keys(self.stated) - by_recipe
        _carry_over(tree, _as_layer(source, tree), by_user, by_recipe)
        return tree

    def _overlay(self, base: Stored, new_run: DictConfig, *, is_resume: bool) -> DictConfig:
        """Lay the command over `base`, from which the keys that would clash with it are dropped in place.

        `new_run` is the command laid over the defaults.
        """
        with usage_errors():
            new_phase = OmegaConf.select(new_run, "train.new_phase") is True
            schedule = OmegaConf.select(new_run, "schedule.name")
            has_lora = OmegaConf.select(new_run, "lora.rank", throw_on_resolution_failure=False) is not None
        if "data.path" in self.stated:
            base.get("data", {}).pop("mix", None)
        if "data.mix" in self.stated:
            base.get("data", {}).pop("path", None)
        if "train.global_batch" in self.stated and (new_phase or not is_resume):
            base.get("train", {}).pop("batch_ramp", None)
        if "schedule.name" in self.stated and schedule != "wsd":
            base.get("schedule", {}).pop("decay_steps", None)
        if "lora.rank" in self.stated and not has_lora:
            base.pop("lora", None)
        return self._composer.overlay(self._overrides, _as_layer(base, new_run))


def _carry_over(tree: DictConfig, source: Stored, by_user: set[str], by_recipe: set[str]) -> None:
    """Give a new stage the model and the tokenizer of its `source`, as far as the user does not set them."""
    own = plain(tree, resolve=False)
    keys = set(carried_keys(with_adapters=_keeps_adapter_keys(own, source, by_user))) - by_user
    keys -= {key for key in by_recipe if key.startswith("model.rope_")}  # the purpose of such a recipe
    if "data.chat_template" in by_user:
        keys.discard("data.template_args")
    _restore(tree, source, keys)
    if "model.overrides" in by_user:
        overrides = _value(source, "model.overrides") | _value(own, "model.overrides")
        OmegaConf.update(tree, "model.overrides", overrides, merge=False)


def _keeps_adapter_keys(own: Stored, source: Stored, by_user: set[str]) -> bool:
    """Return True if both stages use LoRA, and the user changes none of the keys that shape an adapter."""
    stated = by_user & {f"lora.{name}" for name in ADAPTER_KEYS}
    if _value(own, "lora.quantize"):  # which is the purpose of a recipe that sets it
        stated.add("lora.quantize")
    agrees = all(_value(own, key) == _value(source, key) for key in stated)
    return bool(_value(own, "lora.rank") and _value(source, "lora.rank") and agrees)


def _restore(tree: DictConfig, config: Stored, keys: Iterable[str]) -> None:
    for key in keys:
        OmegaConf.update(tree, key, _value(config, key), merge=False)


def _value(config: Mapping[str, Any], key: str) -> Any:
    """Return a dotted key's value, or its default if the release that stored the config lacked the key."""
    section, _, name = key.rpartition(".")
    if not section:
        return config.get(name, _DEFAULTS[name])
    return (config.get(section) or {}).get(name, _DEFAULTS[section][name])


def _as_layer(config: Stored, tree: DictConfig) -> Stored:
    """Return a stored config in which nothing is interpolated, except its environment variables."""
    with usage_errors():
        trusted = OmegaConf.select(tree, "run.trust_code") is True
    return with_env_references(escaped(config), trusted=trusted)


def _recipe(tree: DictConfig) -> Any:
    return tree.hydra.runtime.choices.get("recipe")


def _path(tree: DictConfig, key: str) -> str | None:
    """Return a key's path, or None if it is unset or refers to keys that only a stored config has."""
    value = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
    return value and expanded(str(value))
