"""The private parts of Hydra that we use. Its public entry points own the process, and ours may not."""

import argparse
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal import defaults_list
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_launcher import BasicLauncherConf
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.plugins.config_source import ConfigSource
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from launcher.config.hydra.interpolation import escaped
from launcher.config.hydra.limits import check_defaults

APP_NAME = "meshlaunch"


def new_loader(ours: str, users: list[str]) -> ConfigLoader:
    """It looks in the user's sources first."""
    search_path = create_config_search_path(ours)
    for source in users:
        search_path.prepend("command-line", source, anchor=SearchPathQuery(provider="main"))
    return ConfigLoaderImpl(search_path)


def _counting_defaults(expand: Callable[..., Any]) -> Callable[..., Any]:
    """Hydra expands a file anew each time it is listed, with a new repository object for each composition."""

    def count_and_expand(repo: Any, root: Any, **options: Any) -> Any:
        repo.entries_reached = getattr(repo, "entries_reached", 0) + 1
        check_defaults(repo.entries_reached)
        return expand(repo=repo, root=root, **options)

    return count_and_expand


defaults_list._create_defaults_tree_impl = _counting_defaults(defaults_list._create_defaults_tree_impl)


def group_options(loader: ConfigLoader, group: str) -> list[str]:
    """The loader's own method would build a parser for each group."""
    assert isinstance(loader, ConfigLoaderImpl)
    return loader.repository.get_group_options(group, ObjectType.CONFIG)


def read_header(text: str) -> dict[str, str | None]:
    return ConfigSource._get_header_dict(text)


def new_override(key: str, value: Any) -> Override:
    """One that has not been through the grammar."""
    return Override(OverrideType.CHANGE, key, ValueType.ELEMENT, _value=value, input_line=f"{key}={value}")


def application(loader: ConfigLoader) -> Hydra:
    """What answers --info, --cfg hydra and --hydra-help."""
    return Hydra(APP_NAME, loader)


def flags_parser() -> argparse.ArgumentParser:
    with _unchecked_help():
        return get_args_parser()


def basic_launcher() -> DictConfig:
    """The config of the launcher that calls each job of a sweep in this process."""
    return OmegaConf.structured(BasicLauncherConf)


def sweep_context(loader: ConfigLoader, tree: DictConfig) -> HydraContext:
    return HydraContext(_UncomposingLoader(loader.get_search_path()), Callbacks(tree))


class _UncomposingLoader(ConfigLoaderImpl):
    """Hands a job its overrides uncomposed. Hydra would end the whole sweep at one job's mistake."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        tree = copy.deepcopy(master_config)
        tree.hydra.overrides.task = escaped(list(sweep_overrides))
        return tree


@contextmanager
def _unchecked_help() -> Iterator[None]:
    """From Python 3.14 on, `add_argument` refuses a help text that is no string, and Hydra has a lazy one."""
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
