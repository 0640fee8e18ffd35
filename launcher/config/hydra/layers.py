"""Merging the layers of a config into one OmegaConf tree.

There are four, each over the last: the schema's defaults or a stored config; Hydra's composition of the
groups, the recipe and the user's file; the options chosen on the command line; the values given there.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.config.hydra import compat
from launcher.config.hydra.interpolation import escaped, missing_keys, plain, usage_errors
from launcher.config.hydra.limits import check_interpolations
from launcher.config.hydra.overrides import (
    apply_values,
    check_key,
    check_option,
    override_dirname,
    parse_override,
)
from launcher.config.hydra.sources import (
    LISTED_GROUPS,
    NEW_RUN,
    OVERLAY,
    SECTIONS,
    config_loader,
    packaged_file_stamps,
    packaged_options,
    with_file,
)
from launcher.config.parse import enclosing_keys, flatten
from launcher.config.schema import Config

Arguments = Sequence[str | Override]

_HYDRA_DIRS = {"hydra.run.dir", "hydra.sweep.dir"}  # Hydra's names for run.dir


class Composer:
    """Composes any number of config trees from the packaged YAML and the user's folder and file."""

    def __init__(
        self, config_dir: str | Path | None = None, config_name: str | None = None, file: Path | None = None
    ) -> None:
        if file and config_name:
            raise UsageError(f"{file} and --config-name both name the config; leave one out.")
        self.config_dir, self.config_name, self.file = config_dir, config_name, file
        self.loader = config_loader(config_dir, file)
        self.options = compat.options_by_group(self.loader)
        self._compositions: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """Return the unchecked tree of a new run, with Hydra's own node. Swept keys are not applied."""
        return self._merge(overrides, _default_tree(), NEW_RUN)

    def overlay(self, overrides: Sequence[Override], base: dict[str, Any]) -> DictConfig:
        """Return the tree that the overrides give when `base` takes the place of the defaults."""
        return self._merge(overrides, base, OVERLAY)

    def stated(self, arguments: Arguments) -> dict[str, Any]:
        """Return the dotted keys and values that a command sets, itself or by its options, recipe or file."""
        tree = self.overlay([parse_override(argument) for argument in arguments], {})
        return {key: value for key, value in flatten(plain(tree, resolve=False)).items() if value != MISSING}

    def recipe_keys(self, overrides: Sequence[Override]) -> set[str]:
        """Return the keys that have their value from a packaged recipe, and not from the user."""
        with usage_errors():
            listed = self.loader.compute_defaults_list(
                self.primary(OVERLAY), self.choices(overrides), RunMode.RUN
            )
        packaged = {f"recipe/{file.stem}" for file in packaged_options("recipe")}
        recipes = [str(entry.config_path) for entry in listed.defaults if entry.config_path in packaged]
        if not recipes:
            return set()
        packaged_only = composer_for() if self.config_dir or self.file else self
        of_recipe = packaged_only.stated([recipes[-1].replace("/", "=")])

        without_file = composer_for(self.config_dir) if self.file else self
        typed = [given for given in overrides if self._is_value(given) or given.key_or_group in SECTIONS]
        by_user = set(without_file.stated(typed))
        for key, value in self.stated(overrides).items():
            if of_recipe.get(key, MISSING) != value:
                by_user.add(key)
        return enclosing_keys(of_recipe) - enclosing_keys(by_user)

    def primary(self, ours: str = NEW_RUN) -> str:
        """Return the name of the config that Hydra starts from."""
        if self.file:
            return with_file(ours)
        return self.config_name or ours

    def choices(self, overrides: Sequence[Override]) -> list[str]:
        """Check the overrides, and return those that Hydra handles: its own keys and the groups' options."""
        lines = []
        for override in overrides:
            key = override.key_or_group
            if self._is_value(override):
                check_key(key, self.options)
            elif override.is_sweep_override() and not override.is_hydra_override():
                continue
            elif key in self.options and not override.is_delete() and not self.config_name:
                lines.append(self._choice(override))
            else:
                lines.append(str(override.input_line))
        return lines

    def _choice(self, override: Override) -> str:
        """Return `group=option`, with a `+` exactly where Hydra wants one, whatever the user wrote."""
        group, line = override.key_or_group, str(override.input_line).lstrip("+")
        if not isinstance(override.value(), list):
            check_option(group, str(override.value()), self.options)
        if group in LISTED_GROUPS and not override.package:
            return line
        return f"+{line}"

    def _is_value(self, override: Override) -> bool:
        is_group = override.key_or_group.partition("/")[0] in self.options
        return not override.is_hydra_override() and (not is_group or isinstance(override.value(), dict))

    def _merge(
        self, overrides: Sequence[Override], base: DictConfig | dict[str, Any], primary: str
    ) -> DictConfig:
        choices = self.choices(overrides)
        with usage_errors():
            composed = self._compose_with_hydra(self.primary(primary), choices)
            tree = OmegaConf.merge(base, composed)
            assert isinstance(tree, DictConfig)
            if primary == NEW_RUN:  # a merge lets our default stand in for the user's ???
                for key in missing_keys(plain(composed, resolve=False)):
                    OmegaConf.update(tree, key, MISSING, merge=False)

            # Hydra would let the values of a recipe or a file beat an option chosen on the command line.
            sections = [line for line in choices if line.partition("=")[0] in SECTIONS]
            if sections and (self.file or len(sections) < len(choices)):
                tree.merge_with(plain(self._compose_with_hydra(OVERLAY, sections), resolve=False))

            values = [given for given in overrides if self._is_value(given) and not given.is_sweep_override()]
            apply_values(values, tree)
            check_interpolations(plain(tree, resolve=False))

            for override in overrides:
                if override.key_or_group in _HYDRA_DIRS and not OmegaConf.select(tree, "run.dir"):
                    OmegaConf.update(tree, "run.dir", override.value())
            tree.hydra.runtime.cwd = escaped(Path.cwd())  # the composition may be a cached one
            job = tree.hydra.job
            job.override_dirname = escaped(override_dirname(overrides, job.config.override_dirname))
        return tree

    def _compose_with_hydra(self, primary: str, choices: list[str]) -> DictConfig:
        """Return Hydra's composition of the YAML files. It is cached, so the caller must not change it."""
        if (primary, *choices) in self._compositions:
            return self._compositions[primary, *choices]
        tree = self.loader.load_configuration(primary, choices, RunMode.RUN)
        OmegaConf.set_struct(tree, False)
        for name, option in tree.items_ex(resolve=False):
            if name in self.options and isinstance(option, str):
                raise UsageError(
                    f"A YAML file sets `{name}: {option}`, but {name} is a group; "
                    f"choose its option under `defaults:` with `- override /{name}: {option}`."
                )
        self._compositions[primary, *choices] = tree
        return tree


def composer_for(
    config_dir: str | Path | None = None, config_name: str | None = None, file: Path | None = None
) -> Composer:
    """Return a composer for these sources. With none, it is a shared one with its cached compositions."""
    if config_dir is None and config_name is None and file is None:
        return _packaged_composer(packaged_file_stamps())
    return Composer(config_dir, config_name, file)


@lru_cache(maxsize=1)
def _packaged_composer(file_stamps: object) -> Composer:
    return Composer()


@cache
def _default_tree() -> DictConfig:
    return OmegaConf.create(asdict(Config()))
