"""From a command line to a `Config`.

Four layers, each over the last: the schema's defaults or a stored config; Hydra's composition of the groups
and the recipe; the options chosen on the command line; the values given there.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.hydra import stored
from launcher.config.hydra.overrides import check_key, check_option, parse_override, quoted
from launcher.config.hydra.sources import NEW_RUN, OVERLAY, config_loader
from launcher.config.parse import flatten, parse_config, schema_keys
from launcher.config.schema import Config
from launcher.errors import UsageError

_SECTIONS = {field.name for field in fields(Config)}
_HYDRA_DIRS = {"hydra.run.dir", "hydra.sweep.dir"}
_PATH_NAMES = {"path", "eval_path", "tokenizer", "init_from", "cache_dir"}


def load_config(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
) -> Config:
    """The config that `python -m launcher OVERRIDES` would train with. Mistakes raise UsageError."""
    return Composer(config_dir, config_name).load(overrides)


def load_stored_config(
    run_dir: str | Path, overrides: Sequence[str] = (), *, config_dir: str | Path | None = None
) -> Config:
    """The config of a run or checkpoint, for work on it in one process unless `run.nproc` says more."""
    resume = f"resume={quoted(escaped(str(Path(expanded(str(run_dir))).absolute())))}"
    return load_config([resume, "run.nproc=null", *overrides], config_dir=config_dir)


class Composer:
    def __init__(self, config_dir: str | Path | None = None, config_name: str | None = None) -> None:
        self.config_name = config_name
        self.loader = config_loader(config_dir)
        groups = [group for group in self.loader.list_groups("") if group != "hydra"]
        self.options = {
            group: self.loader.repository.get_group_options(group, ObjectType.CONFIG) for group in groups
        }
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def load(self, arguments: Sequence[str]) -> Config:
        overrides = [parse_override(argument) for argument in arguments]
        stated = plain(self.compose(overrides))
        resume = expanded(str(stated.get("resume", "auto")))
        if resume in ("auto", "never"):
            return parse_config(_with_absolute_paths(stated))

        restated = self.stated(arguments)
        inherited = stored.inherited(resume)
        layers = self._layers(overrides, escaped(inherited), OVERLAY)
        config = parse_config(_with_absolute_paths(plain(layers)))
        stored.check_consent(config, restated)
        config = replace(config, resume=str(Path(resume).absolute()))
        return stored.with_fitting_mesh(config, restated)

    def stated(self, arguments: Sequence[str]) -> set[str]:
        """The keys that the command line sets, itself or through its options and its recipe."""
        overrides = [parse_override(argument) for argument in arguments]
        return set(flatten(plain(self._layers(overrides, {}, OVERLAY), resolve=False)))

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """The whole tree of a new run, unchecked, with Hydra's own node and without the swept keys."""
        return self._layers(overrides, asdict(Config()), NEW_RUN)

    def choices(self, overrides: Sequence[Override]) -> list[str]:
        """The overrides that Hydra itself handles: its own keys, and the options of groups."""
        lines = []
        for override in overrides:
            key, line = override.key_or_group, str(override.input_line)
            if self._is_value(override):
                check_key(key, self.options)
            elif override.is_sweep_override() and not override.is_hydra_override():
                continue
            elif key in self.options and not override.is_delete() and not self.config_name:
                if not isinstance(override.value(), list):
                    check_option(key, str(override.value()), self.options)
                listed = key in _SECTIONS or key == "recipe"
                lines.append(line.lstrip("+") if listed and not override.package else f"+{line.lstrip('+')}")
            else:
                lines.append(line)
        return lines

    def _is_value(self, override: Override) -> bool:
        is_group = override.key_or_group.partition("/")[0] in self.options
        return not override.is_hydra_override() and (not is_group or isinstance(override.value(), dict))

    def _layers(self, overrides: Sequence[Override], base: dict[str, Any], primary: str) -> DictConfig:
        choices = self.choices(overrides)
        with explained():
            layers: list[Any] = [self._hydra(self.config_name or primary, choices)]
            # Hydra would let the values of a recipe beat an option chosen on the command line.
            sections = [line for line in choices if line.partition("=")[0] in _SECTIONS]
            if sections and len(sections) < len(choices):
                layers.append(
                    {k: v for k, v in self._hydra(OVERLAY, sections).items_ex(False) if k != "hydra"}
                )
            tree = OmegaConf.merge(base, *layers)
            assert isinstance(tree, DictConfig)
            OmegaConf.set_struct(tree, False)
            for override in overrides:
                if self._is_value(override) and not override.is_sweep_override():
                    _apply(override, tree)
            for override in overrides:  # Hydra's names for the same folder
                if override.key_or_group in _HYDRA_DIRS and not OmegaConf.select(tree, "run.dir"):
                    OmegaConf.update(tree, "run.dir", override.value())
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


def _apply(override: Override, tree: DictConfig) -> None:
    key = override.key_or_group
    value = flatten(asdict(Config())).get(key) if override.is_delete() else override.value()
    # A key's value is replaced whole, so that a new mapping keeps nothing of the old one.
    OmegaConf.update(tree, key, value, merge=key not in schema_keys())


def plain(tree: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    with explained():
        tree.pop("hydra", None)
        data = OmegaConf.to_container(tree, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(data, dict)
    return {str(key): value for key, value in data.items()}


@contextmanager
def explained() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise into one short message."""
    try:
        yield
    except MissingConfigException as error:
        message = str(error).partition("\nConfig search path")[0].replace(NEW_RUN, "config")
        raise UsageError(" ".join(message.split())) from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}") from None
    except (HydraException, ValueError) as error:
        cause = str(error.__cause__ or "").partition("\n")[0]
        raise UsageError(f"{error} {cause}".strip().replace(NEW_RUN, "config")) from None


def escaped(value: Any) -> Any:
    """The same data, with nothing in it that OmegaConf would interpolate."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def expanded(path: str) -> str:
    """With `~` replaced, as a shell would. pathlib raises at a `~name` that is no user's."""
    return os.path.abspath(os.path.expanduser(path)) if path.startswith("~") else path  # noqa: PTH100, PTH111


def _with_absolute_paths(value: Any, name: str = "") -> Any:
    """Anchor the paths that exist, so that a stored config works from any folder. The rest are hub names."""
    if isinstance(value, dict):
        return {key: _with_absolute_paths(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, name) for item in value]
    if name == "target" and isinstance(value, str) and ".py:" in value:
        file, _, symbol = value.rpartition(":")
        return f"{_with_absolute_paths(file, 'path')}:{symbol}"
    if name == "dir" and isinstance(value, str):
        return expanded(value)
    if name not in _PATH_NAMES or not isinstance(value, str) or value in ("", "bytes"):
        return value
    path = Path(expanded(value))
    if name == "cache_dir" or os.path.exists(path) or any(glob.iglob(str(path), recursive=True)):  # noqa: PTH110, PTH207
        return str(path.absolute())
    return value
