"""`${...}` in a value: what it may call, how it becomes plain data, and how data is kept from it."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.common.errors import Unfinished, UsageError, first_line
from launcher.config.hydra.limits import MAX_DEPTH
from launcher.config.parse import flatten

_FUNCTIONS = {
    function.__name__: function
    for function in (abs, float, int, max, min, round, math.ceil, math.floor, math.log, math.log2, math.sqrt)
}
_ABSENT = object()


def plain(tree: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """The tree as plain data, less Hydra's own node."""
    keys = [key for key in tree if key != "hydra"]
    data = {str(key): _unwrapped(value, False) for key, value in tree.items_ex(False, keys)}
    if not resolve:
        return data
    for key in unset(data):
        raise Unfinished(f"{key} is ???, so it needs a value; add {key}=VALUE.", key)
    with explained():
        return {str(key): _unwrapped(tree[key], True) for key in keys}


def unset(data: Mapping[str, Any]) -> list[str]:
    """The keys that are `???`."""
    return [key for key, value in flatten(data).items() if value == MISSING]


def _unwrapped(value: Any, resolve: bool) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
    return value


def escaped(value: Any) -> Any:
    """The same data, with nothing in it that OmegaConf would interpolate."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return [escaped(item) for item in value]
    if isinstance(value, str | PurePath):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value


@contextmanager
def explained() -> Iterator[None]:
    """For any use of a tree: it has our resolvers, and what Hydra or OmegaConf raise is one message."""
    # Each time, since Hydra's launchers put its own back.
    OmegaConf.register_new_resolver("hydra", _from_hydra, replace=True)
    OmegaConf.register_new_resolver("unless_streamed", _unless_streamed, replace=True)
    if not OmegaConf.has_resolver("eval"):  # a program that has us as a library keeps its own
        OmegaConf.register_new_resolver("eval", _calculate)
    try:
        yield
    except RecursionError:
        raise UsageError(
            f"The config nests more than {MAX_DEPTH} deep, which is the limit. "
            "Look for a file that its own `defaults` lead back to, or a value that holds itself."
        ) from None
    except MissingConfigException as error:
        message = str(error).partition("\nConfig search path")[0]
        raise UsageError(_without_our_names(" ".join(message.split()))) from None
    except OmegaConfBaseException as error:
        message = str(error).splitlines()[0].removeprefix("UsageError raised while resolving interpolation: ")
        raise UsageError(f"{error.full_key or 'The config'}: {message}") from None
    except (HydraException, ValueError) as error:
        cause = str(error.__cause__ or "").partition("\n")[0]
        raise UsageError(_without_our_names(f"{error} {cause}".strip())) from None


def _without_our_names(message: str) -> str:
    return re.sub("_new_run_|_overlay_", "config", message)


def _unless_streamed(value: Any, *, _root_: DictConfig) -> Any:
    return None if OmegaConf.select(_root_, "data.streaming") else value


def _from_hydra(path: str, *, _root_: DictConfig) -> Any:
    """Hydra's own resolver reads a global that only its entry points set."""
    if "hydra" not in _root_:  # the config of a Hydra application that has us as a library
        return OmegaConf.select(HydraConfig.get(), path)  # type: ignore[arg-type]
    value = OmegaConf.select(_root_.hydra, path, default=_ABSENT)
    if value is _ABSENT:
        raise UsageError(
            f"${{hydra:{path}}} has no value here; `--cfg hydra` lists those that do. "
            "Only the jobs of a sweep have job.num, and their folders are named for them."
        )
    return value


def _calculate(*parts: object) -> Any:
    """`${eval:'...'}`. OmegaConf splits an expression without quotes at its commas."""
    from simpleeval import SimpleEval

    expression = ",".join(map(str, parts))
    try:
        return SimpleEval(functions=_FUNCTIONS, allowed_attrs={}).eval(expression)
    except Exception as error:  # any that Python's arithmetic can raise
        raise UsageError(
            f"{expression!r} cannot be calculated ({first_line(error)}); "
            f"eval takes numbers, ${{keys}}, operators and {', '.join(_FUNCTIONS)}."
        ) from None
