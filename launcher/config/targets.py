"""Importing the user's code that a config names as `file.py:Name` or `module.Name`."""

import importlib.util
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError


def import_target(key: str, target: str) -> Any:
    """Import and return the object that `target` names. `key` is its config key, for the error message."""
    file, _, name = target.rpartition(":")
    try:
        if file.endswith(".py"):
            return getattr(_import_file(Path(file).expanduser().resolve()), name)
        _USER_MODULES.allow(Path.cwd(), re.split(r"[.:]", target)[0])
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, OSError, SyntaxError) as error:
        raise UsageError(
            f"{key}={target} cannot be imported ({error}); give it as file.py:Name or module.Name."
        ) from None


def import_callable(key: str, target: str | None) -> Callable[..., Any]:
    found = import_target(key, str(target))
    if not callable(found):
        raise UsageError(f"{key}={target} is not a class or a function; give it as file.py:Name.")
    return found


def check_args(key: str, function: Callable[..., Any], positional: int, args: dict[str, Any]) -> None:
    """Refuse `args` unless `function` accepts them after `positional` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * positional, **args)
    except TypeError as error:
        raise UsageError(f"{key} does not fit {getattr(function, '__name__', function)}: {error}.") from None


@cache
def _import_file(path: Path) -> Any:
    name = f"_custom_{path.stem}"
    _USER_MODULES.allow(path.parent, name)
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


class _UserModules(MetaPathFinder):
    """Finds modules in the user's folders, but only those that the user names or that their code imports.

    On `sys.path`, such a folder would also answer each library's search for an optional package. A triton.py
    in a downloaded run would then be executed.
    """

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.named: set[str] = set()
        self.user_modules: set[str] = set()  # the top-level modules that may import from the folders

    def allow(self, folder: Path, name: str) -> None:
        """Look for the module `name` in that folder, unless one of that name is installed."""
        if str(folder) not in self.folders:
            self.folders.append(str(folder))
        self.named.add(name)
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path is not None or not (name in self.named or self._is_asked_by_user()):
            return None
        installed, found = PathFinder.find_spec(name), PathFinder.find_spec(name, self.folders)
        # As on sys.path, a mere folder of that name, such as a clone's models/, yields to a real package.
        if installed and (installed.origin or not (found and found.origin)):
            return None
        if found:
            self.user_modules.add(name)
        if found and found.origin is None:  # a package without __init__.py would look on sys.path again
            found.submodule_search_locations = list(found.submodule_search_locations or ())
        return found

    def _is_asked_by_user(self) -> bool:
        importers = (
            frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        outer = (name for name in importers if name != __name__ and "importlib" not in name)
        importer = next(outer, "").partition(".")[0]
        return importer in self.user_modules or (importer in self.named and importer.startswith("_custom_"))


_USER_MODULES = _UserModules()
