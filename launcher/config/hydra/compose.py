"""From a command line to a `Config`.

Four layers, each over the last: the schema's defaults or a stored config; Hydra's composition of the groups,
the recipe and the user's file; the options chosen on the command line; the values given there.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from launcher.config.hydra import compat, rivals, stored
from launcher.config.hydra.environment import (
    check_restored,
    read_from_environment,
    referring,
    with_texts_hidden,
)
from launcher.config.hydra.interpolation import escaped, explained, plain, unset
from launcher.config.hydra.limits import check_interpolations
from launcher.config.hydra.overrides import (
    check_key,
    check_option,
    from_mapping,
    override_dirname,
    parse_override,
    split_file,
)
from launcher.config.hydra.sources import LISTED_GROUPS, NEW_RUN, OVERLAY, SECTIONS, config_loader, with_file
from launcher.config.parse import flatten, parse_config, schema_keys
from launcher.config.paths import expanded, with_absolute_paths
from launcher.config.repeats import config_source
from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.storage.files import location

_HYDRA_DIRS = {"hydra.run.dir", "hydra.sweep.dir"}
_NO_PATH = ("auto", "never")  # of `resume`
_NAME_DATA = {"data.source", "data.path", "data.mix"}

Arguments = Sequence[str | Override]


def load_config(
    overrides: Sequence[str] | Mapping[Any, Any] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
) -> Config:
    """The config that `python -m launcher OVERRIDES` would train with. Mistakes raise UsageError.

    A mapping has nested or dotted keys, and its values are taken as they are.
    """
    if isinstance(overrides, Mapping):
        return Composer(config_dir, config_name).load(from_mapping(overrides))
    file, arguments = split_file(overrides)
    return Composer(config_dir, config_name, file).load(arguments)


def load_stored_config(
    run_dir: str | Path, overrides: Sequence[str] = (), *, config_dir: str | Path | None = None
) -> Config:
    """The config of a run or checkpoint, for work on it in one process unless `run.nproc` says more."""
    file, arguments = split_file(overrides)
    ours = from_mapping({"resume": str(location(expanded(str(run_dir))).absolute()), "run.nproc": None})
    return Composer(config_dir, None, file).load([*ours, *arguments], training=False)


class Composer:
    """The user's folder and file with ours, from which any number of configs can be composed."""

    def __init__(
        self, config_dir: str | Path | None = None, config_name: str | None = None, file: Path | None = None
    ) -> None:
        if file and config_name:
            raise UsageError(f"{file} and --config-name both name the config; leave one out.")
        self.config_name, self.file = config_name, file
        self.loader = config_loader(config_dir, file)
        groups = [group for group in self.loader.list_groups("") if group != "hydra"]
        self.options = {group: compat.group_options(self.loader, group) for group in groups}
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def load(
        self,
        arguments: Arguments,
        job_number: int | None = None,
        *,
        training: bool = True,
        begun: dict[str, Any] | None = None,
    ) -> Config:
        """Compose and check a config. `begun` holds stored settings, which take the place of the defaults."""
        tree, inherits = self._tree(arguments, training=training, begun=begun)
        if job_number is not None:
            tree.hydra.job.num = tree.hydra.job.id = job_number
        from_env = read_from_environment(tree)
        config = parse_config(with_absolute_paths(plain(tree)))
        config = with_texts_hidden(config, from_env)
        check_restored(config, training=training)
        if not inherits:
            config = rivals.with_length_as_begun(config)
        rivals.check_references(tree, config)
        if not inherits:
            return config
        restated = self.stated(arguments)
        stored.check_consent(config, restated)
        if config.resume not in _NO_PATH:
            config = replace(config, resume=str(location(expanded(config.resume)).absolute()))
        return stored.with_fitting_mesh(config, restated)

    def draft(self, arguments: Arguments, lacking: str) -> dict[str, Any]:
        """Every key of a config that cannot be loaded, because the key `lacking` has no value yet."""
        tree, _ = self._tree(arguments)
        OmegaConf.update(tree, lacking, MISSING, merge=False)
        return plain(tree, resolve=False)

    def stated(self, arguments: Arguments) -> set[str]:
        """The keys that the command line sets, itself or through its options, its recipe and its file."""
        tree = self._layers(list(map(parse_override, arguments)), {}, OVERLAY)
        return {key for key, value in flatten(plain(tree, resolve=False)).items() if value != MISSING}

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """The whole tree of a new run, unchecked, with Hydra's own node and without the swept keys."""
        return self._layers(overrides, asdict(Config()), NEW_RUN)

    def primary(self, ours: str = NEW_RUN) -> str:
        """The name of the config that Hydra starts from."""
        if self.file:
            return with_file(ours)
        return self.config_name or ours

    def choices(self, overrides: Sequence[Override]) -> list[str]:
        """The overrides that Hydra itself handles: its own keys, and the options of groups."""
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
        """With a `+` exactly where Hydra wants one, whether or not the user wrote it."""
        group, line = override.key_or_group, str(override.input_line).lstrip("+")
        if not isinstance(override.value(), list):
            check_option(group, str(override.value()), self.options)
        if group in LISTED_GROUPS and not override.package:
            return line
        return f"+{line}"

    def _is_value(self, override: Override) -> bool:
        is_group = override.key_or_group.partition("/")[0] in self.options
        return not override.is_hydra_override() and (not is_group or isinstance(override.value(), dict))

    def _tree(
        self, arguments: Arguments, *, training: bool = True, begun: dict[str, Any] | None = None
    ) -> tuple[DictConfig, bool]:
        """Return the whole tree, and whether a stored config is its lowest layer."""
        overrides = list(map(parse_override, arguments))
        tree = self.compose(overrides)
        with explained():
            resume = expanded(str(tree.resume))
            trusted = OmegaConf.select(tree, "run.trust_code") is True
            new_phase = OmegaConf.select(tree, "train.new_phase") is True
            schedule = OmegaConf.select(tree, "schedule.name")
            run_dir, init_from = _path(tree, "run.dir"), _path(tree, "train.init_from")
        base = None
        if begun is not None:
            base = copy.deepcopy(begun)
        elif resume not in _NO_PATH:
            base = stored.inherited(config_source(resume, run_dir) if training else resume)
        elif init_from and not _NAME_DATA & self.stated(overrides):
            base = stored.inherited_with_weights(init_from, run_dir)
        if base is None:
            return tree, False
        restated = self.stated(overrides)
        stored.drop_replaced(base, restated, keeps_batch=resume not in _NO_PATH and not new_phase)
        stored.drop_decay(base, restated, schedule)
        return self._layers(overrides, referring(escaped(base), trusted=trusted), OVERLAY), True

    def _layers(self, overrides: Sequence[Override], base: dict[str, Any], primary: str) -> DictConfig:
        choices = self.choices(overrides)
        with explained():
            composed = self._hydra(self.primary(primary), choices)
            tree = OmegaConf.merge(base, composed)
            assert isinstance(tree, DictConfig)
            if primary == NEW_RUN:  # a merge lets our default stand in for the user's ???
                for key in unset(plain(composed, resolve=False)):
                    OmegaConf.update(tree, key, MISSING, merge=False)
            # Hydra would let the values of a recipe or a file beat an option chosen on the command line.
            sections = [line for line in choices if line.partition("=")[0] in SECTIONS]
            if sections and (self.file or len(sections) < len(choices)):
                tree.merge_with(plain(self._hydra(OVERLAY, sections), resolve=False))
            values = [given for given in overrides if self._is_value(given) and not given.is_sweep_override()]
            for override in values:
                _apply(override, tree)
            rivals.settle_command_line(values, tree)
            check_interpolations(plain(tree, resolve=False))
            for override in overrides:  # Hydra's names for the same folder
                if override.key_or_group in _HYDRA_DIRS and not OmegaConf.select(tree, "run.dir"):
                    OmegaConf.update(tree, "run.dir", override.value())
            tree.hydra.runtime.cwd = escaped(Path.cwd())  # the composition may be a remembered one
            job = tree.hydra.job
            job.override_dirname = escaped(override_dirname(overrides, job.config.override_dirname))
        return tree

    def _hydra(self, primary: str, choices: list[str]) -> DictConfig:
        if (primary, *choices) in self._composed:
            return self._composed[primary, *choices]
        tree = self.loader.load_configuration(primary, choices, RunMode.RUN)
        OmegaConf.set_struct(tree, False)
        for name, option in tree.items_ex(resolve=False):
            if name in self.options and isinstance(option, str):
                raise UsageError(
                    f"A YAML file sets `{name}: {option}`, but {name} is a group; "
                    f"choose its option under `defaults:` with `- override /{name}: {option}`."
                )
        self._composed[primary, *choices] = tree
        return tree


def _path(tree: DictConfig, key: str) -> str | None:
    """None also while it refers to keys that only a stored config has."""
    value = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
    return value and expanded(str(value))


def _apply(override: Override, tree: DictConfig) -> None:
    key = override.key_or_group
    if not override.is_delete():
        # A key's value is replaced whole, so that a new mapping keeps nothing of the old one.
        OmegaConf.update(tree, key, override.value(), merge=key not in schema_keys())
        return
    section, _, name = key.rpartition(".")
    holder = OmegaConf.select(tree, section)
    if key in schema_keys() or holder is tree:
        OmegaConf.update(tree, key, flatten(asdict(Config())).get(key), merge=False)
    elif isinstance(holder, DictConfig) and name in holder.keys():  # noqa: SIM118  # `in` overlooks a ???
        del holder[name]
