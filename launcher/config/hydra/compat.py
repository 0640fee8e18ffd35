"""The private parts of Hydra that we use, since its public entry points take over the process."""

import argparse
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, cast

from hydra._internal import defaults_list
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.basic_launcher import BasicLauncherConf
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from launcher.config.hydra.interpolation import escaped
from launcher.config.hydra.limits import check_defaults

APP_NAME = "meshlaunch"


def new_loader(ours: str, users: list[str]) -> ConfigLoader:
    """Return a loader that looks in the user's sources first, and then in ours."""
    search_path = create_config_search_path(ours)
    for source in users:
        search_path.prepend("command-line", source, anchor=SearchPathQuery(provider="main"))
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _Repository(search_path)
    return loader


class _Repository(ConfigRepository):
    """Hydra's access to its config sources, without the work that it would repeat for every composition."""

    _built_in: ClassVar[dict[str, ConfigResult]] = {}  # Hydra's own YAML files, which it copies to merge them

    def __deepcopy__(self, memo: object) -> "_Repository":
        # Hydra's copy only ever gets a new list of sources. A deep one would hold the whole ConfigStore.
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.provider != "hydra":
            return super().load_config(config_path)
        if config_path not in self._built_in:
            self._built_in[config_path] = cast(ConfigResult, super().load_config(config_path))
        return self._built_in[config_path]


def _counting_defaults(expand: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Hydra's expansion of a `defaults` entry, so that it stops at our limit on their number.

    Hydra expands a file anew each time it is listed, with a new repository object for each composition.
    """

    def count_and_expand(repo: Any, root: Any, **options: Any) -> Any:
        repo.entries_reached = getattr(repo, "entries_reached", 0) + 1
        check_defaults(repo.entries_reached)
        return expand(repo=repo, root=root, **options)

    return count_and_expand


def _only_if_interpolated(create_map: Callable[..., Any]) -> Callable[..., Any]:
    """Skip the map of choices that Hydra builds for every file, and reads only for `${...}` in `defaults`."""

    def create_if_needed(overrides: Any, entries: list[Any], self_added: bool) -> Any:
        if any(entry.is_interpolation() for entry in entries):
            return create_map(overrides, entries, self_added)
        return None

    return create_if_needed


defaults_list._create_defaults_tree_impl = _counting_defaults(defaults_list._create_defaults_tree_impl)
defaults_list._create_interpolation_map = _only_if_interpolated(defaults_list._create_interpolation_map)


def options_by_group(loader: ConfigLoader) -> dict[str, list[str]]:
    """Return the options of each group but Hydra's own, without the parser that the loader would build."""
    assert isinstance(loader, ConfigLoaderImpl)
    list_options = loader.repository.get_group_options
    return {group: list_options(group) for group in list_options("", ObjectType.GROUP) if group != "hydra"}


def read_header(text: str) -> dict[str, str | None]:
    return ConfigSource._get_header_dict(text)


def new_override(key: str, value: Any) -> Override:
    """Return an override whose value is taken as it is, without Hydra's grammar."""
    return Override(OverrideType.CHANGE, key, ValueType.ELEMENT, _value=value, input_line=f"{key}={value}")


def application(loader: ConfigLoader) -> Hydra:
    """Return the object that answers --info, --cfg hydra and --hydra-help."""
    return Hydra(APP_NAME, loader)


def flags_parser() -> argparse.ArgumentParser:
    with _unchecked_help():
        return get_args_parser()


def basic_launcher() -> DictConfig:
    """Return the config of the launcher that calls each job of a sweep in this process."""
    return OmegaConf.structured(BasicLauncherConf)


def sweep_context(loader: ConfigLoader, tree: DictConfig) -> HydraContext:
    return HydraContext(_UncomposingLoader(loader.get_search_path()), Callbacks(tree))


class _UncomposingLoader(ConfigLoaderImpl):
    """Hands each job its overrides uncomposed, since Hydra would end the sweep at one job's mistake."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        tree = copy.deepcopy(master_config)
        tree.hydra.overrides.task = escaped(list(sweep_overrides))
        return tree


@contextmanager
def _unchecked_help() -> Iterator[None]:
    """Let `add_argument` take Hydra's lazy help text, which Python 3.14 refuses since it is no string."""
    add = argparse.ArgumentParser.add_argument

    def add_then_describe(*args: Any, help: Any = None, **options: Any) -> argparse.Action:
        action = add(*args, **options)
        action.help = help
        return action

    argparse.ArgumentParser.add_argument = add_then_describe  # type: ignore[method-assign]
    try:
        yield
    finally:
        argparse.ArgumentParser.add_argument = add  # type: ignore[method-assign]
