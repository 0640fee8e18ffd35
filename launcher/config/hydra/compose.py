"""From a command line to a `Config`.

Four layers, each over the last: the schema's defaults or a stored config; Hydra's composition of the groups,
the recipe and the user's file; the options chosen on the command line; the values given there.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.config.consent import with_consent
from launcher.config.hydra import compat, inheritance, rivals, stored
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
from launcher.config.hydra.sources import (
    LISTED_GROUPS,
    NEW_RUN,
    OVERLAY,
    SECTIONS,
    config_loader,
    packaged_options,
    with_file,
)
from launcher.config.keys import Trait
from launcher.config.learning_rate import default_learning_rate, with_learning_rate
from launcher.config.parse import flatten, parse_config, schema_keys
from launcher.config.paths import expanded, with_absolute_paths
from launcher.config.repeats import config_source
from launcher.config.schema import Config
from launcher.config.stages import as_stage_of, carried_keys
from launcher.storage.files import location
from launcher.storage.rundir import locate
from launcher.storage.secrets import remember_secrets

_HYDRA_DIRS = {"hydra.run.dir", "hydra.sweep.dir"}
_NO_PATH = ("auto", "never")  # of `resume`
_NAME_DATA = {"data.source", "data.path", "data.mix"}

Arguments = Sequence[str | Override]


@dataclass(frozen=True)
class _Origin:
    """Where the stored settings in a config come from."""

    run: str | None
    stage: dict[str, Any] | None = None  # the config of that run, if a new stage starts from it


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
        self.config_dir, self.config_name, self.file = config_dir, config_name, file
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
        tree, origin = self._tree(arguments, training=training, begun=begun)
        if job_number is not None:
            tree.hydra.job.num = tree.hydra.job.id = job_number
        config = self._parse(tree)
        remember_secrets(config)
        check_restored(config, training=training)
        rivals.check_references(tree, config)
        if origin is None:
            return config
        restated = self.stated(arguments)
        config = with_consent(config, restated, origin.run, training=training)
        if origin.stage:
            config = as_stage_of(config, origin.stage)
        if config.resume not in _NO_PATH:
            config = replace(config, resume=str(location(expanded(config.resume)).absolute()))
        return stored.with_fitting_mesh(config, restated)

    def _parse(self, tree: DictConfig) -> Config:
        """Resolve and check the tree. The default learning rate is filled in if the model's size is known."""
        from_env = read_from_environment(tree)
        needs_rate = OmegaConf.select(tree, "optim.lr", throw_on_resolution_failure=False) is None
        referrer = rivals.referrer_of(tree, "optim.lr") if needs_rate else None
        if referrer:
            tree.optim.lr = 1.0  # for now, so that the rest resolves
        config = parse_config(with_absolute_paths(plain(tree)))
        width = config.model.dim
        if referrer and not width:
            raise UsageError(
                f"{referrer} refers to optim.lr, whose default depends on the loaded model; set it."
            )
        if referrer and width:
            tree.optim.lr = default_learning_rate(config, width)
            config = parse_config(with_absolute_paths(plain(tree)))
        return with_texts_hidden(with_learning_rate(config, width) if width else config, from_env)

    def draft(self, arguments: Arguments, lacking: str) -> dict[str, Any]:
        """Every key of a config that cannot be loaded, because the key `lacking` has no value yet."""
        tree, _ = self._tree(arguments)
        OmegaConf.update(tree, lacking, MISSING, merge=False)
        return plain(tree, resolve=False)

    def stated(self, arguments: Arguments) -> set[str]:
        """The keys that the command line sets, itself or through its options, its recipe and its file."""
        return set(self._stated_values(arguments))

    def _stated_values(self, arguments: Arguments) -> dict[str, Any]:
        tree = self._layers(list(map(parse_override, arguments)), {}, OVERLAY)
        return {key: value for key, value in flatten(plain(tree, resolve=False)).items() if value != MISSING}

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
    ) -> tuple[DictConfig, _Origin | None]:
        """Return the whole tree, and where any stored settings in it come from."""
        overrides = list(map(parse_override, arguments))
        tree = self.compose(overrides)
        with explained():
            resume = expanded(str(tree.resume))
            run_dir, init_from = _path(tree, "run.dir"), _path(tree, "train.init_from")
        recipe = tree.hydra.runtime.choices.get("recipe")
        own = None  # the run or checkpoint that this command continues
        if resume not in _NO_PATH:
            own = config_source(resume, run_dir) if training else resume
        elif run_dir and begun is None and stored.has_begun(run_dir):
            own = run_dir

        origin = None
        if begun is not None:
            tree, origin = self._continued(copy.deepcopy(begun), overrides, tree), _Origin(run_dir)
        elif own:
            tree = self._continued(
                stored.to_resume(own) if training else stored.of_weights(own), overrides, tree
            )
            origin = _Origin(str(locate(own)[0].path))
        if not own and init_from and (source := stored.of_earlier_stage(init_from)):
            tree = self._stage(source, overrides, tree, is_new=begun is None)
            origin = _Origin(str(locate(init_from)[0].path), source)
        if recipe and OmegaConf.is_config(tree.get("run")):
            tree.run.recipe = escaped(recipe)
        has_rank = OmegaConf.select(tree, "lora.rank", throw_on_resolution_failure=False)
        if recipe and has_rank and not (own or init_from) and "lora.rank" in self._recipe_keys(overrides):
            tree.lora.rank_is_default = True
        return tree, origin

    def _over(
        self,
        base: dict[str, Any],
        overrides: Sequence[Override],
        new_run: DictConfig,
        *,
        is_resume: bool = False,
    ) -> DictConfig:
        """Lay the command over stored settings. `new_run` is the command laid over the defaults."""
        with explained():
            new_phase = OmegaConf.select(new_run, "train.new_phase") is True
            schedule = OmegaConf.select(new_run, "schedule.name")
            has_lora = OmegaConf.select(new_run, "lora.rank", throw_on_resolution_failure=False) is not None
        restated = self.stated(overrides)
        stored.drop_replaced(base, restated, keeps_batch=is_resume and not new_phase)
        stored.drop_decay(base, restated, schedule)
        if "lora.rank" in restated and not has_lora:
            base.pop("lora", None)
        return self._layers(overrides, _readable(base, new_run), OVERLAY)

    def _continued(
        self, base: dict[str, Any], overrides: Sequence[Override], new_run: DictConfig
    ) -> DictConfig:
        """Lay the command over the config of the run that it continues.

        That config holds the run's recipe already, with whatever was laid over it.
        """
        begun, recipe = _readable(base, new_run), new_run.hydra.runtime.choices.get("recipe")
        tree = self._over(base, overrides, new_run, is_resume=True)
        if not recipe:
            return tree
        keys = self._recipe_keys(overrides)
        if recipe != base.get("run", {}).get("recipe"):
            # Our recipes may have gained keys since. And a stage has its model from the one before it.
            yielding = keys - inheritance.whole_keys(flatten(base))
            if base.get("train", {}).get("init_from"):
                yielding |= keys & {*carried_keys(with_adapters=True)}
            keys = yielding
        inheritance.restore(tree, begun, keys)
        return tree

    def _stage(
        self, source: dict[str, Any], overrides: Sequence[Override], tree: DictConfig, *, is_new: bool
    ) -> DictConfig:
        """Return the tree of a run that starts from `source`. With no data named, it inherits every key."""
        restated = self.stated(overrides)
        if is_new and not _NAME_DATA & restated:
            tree = self._over(stored.without(source, Trait.PER_RUN), overrides, tree)
        by_recipe = self._recipe_keys(overrides) if tree.hydra.runtime.choices.get("recipe") else set()
        by_user = inheritance.whole_keys(restated) - by_recipe
        inheritance.carry_over(tree, _readable(source, tree), by_user, by_recipe)
        return tree

    def _recipe_keys(self, overrides: Sequence[Override]) -> set[str]:
        """Return the keys that have their value from one of our recipes, and not from the user."""
        with explained():
            listed = self.loader.compute_defaults_list(
                self.primary(OVERLAY), self.choices(overrides), RunMode.RUN
            )
        ours = {f"recipe/{file.stem}" for file in packaged_options("recipe")}
        recipes = [path for entry in listed.defaults if (path := str(entry.config_path)) in ours]
        if not recipes:
            return set()
        alone = [parse_override(recipes[-1].replace("/", "="))]
        of_recipe = (Composer() if self.config_dir or self.file else self)._stated_values(alone)
        typed = [given for given in overrides if self._is_value(given) or given.key_or_group in SECTIONS]
        by_user = Composer(self.config_dir).stated(typed) if self.file else self.stated(typed)
        by_user |= {
            key
            for key, value in self._stated_values(overrides).items()
            if of_recipe.get(key, MISSING) != value
        }
        return inheritance.whole_keys(of_recipe) - inheritance.whole_keys(by_user)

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


def _readable(stored_config: dict[str, Any], tree: DictConfig) -> dict[str, Any]:
    """Return a stored config as a layer of the tree: not interpolated, but with its environment variables."""
    with explained():
        trusted = OmegaConf.select(tree, "run.trust_code") is True
    return referring(escaped(stored_config), trusted=trusted)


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
