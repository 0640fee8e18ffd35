"""A user's code, as a config names it: `file.py:Name` or `module.Name`."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from launcher.errors import UsageError


def import_target(key: str, target: str) -> Any:
    """`key` is the config's, for the message."""
    file, _, name = target.rpartition(":")
    try:
        if file.endswith(".py"):
            return getattr(_import_file(Path(file).expanduser().resolve()), name)
        _search(Path.cwd())  # where `python -m` looks and the console script does not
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
    """Refuse `args` unless `function` takes them, after that many arguments of ours."""
    try:
        inspect.signature(function).bind(*[None] * positional, **args)
    except TypeError as error:
        raise UsageError(f"{key} does not fit {getattr(function, '__name__', function)}: {error}.") from None


@cache
def _import_file(path: Path) -> Any:
    _search(path.parent)  # for the files beside it
    found = importlib.util.spec_from_file_location(f"_custom_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
