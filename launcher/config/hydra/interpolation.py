"""`${...}` in config values: its resolvers, resolving and escaping it, and values from the environment."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from launcher.common.errors import Unfinished, UsageError, first_line
from launcher.common.messages import warn
from launcher.common.redaction import HIDDEN, remember
from launcher.config.hydra.limits import MAX_DEPTH
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten, literal_values
from launcher.config.schema import Config
from launcher.storage.secrets import MARK, is_unchanged, map_texts, texts

_FUNCTIONS = {
    function.__name__: function
    for function in (abs, float, int, max, min, round, math.ceil, math.floor, math.log, math.log2, math.sqrt)
}
_ABSENT = object()


def plain(tree: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """Return the tree as plain data, without Hydra's own node."""
    keys = [key for key in tree if key != "hydra"]
    data = {str(key): _unwrapped(value, False) for key, value in tree.items_ex(False, keys)}
    if not resolve:
        return data
    for key in missing_keys(data):
        raise Unfinished(f"{key} is ???, so it needs a value; add {key}=VALUE.", key)
    with usage_errors():
        return {str(key): _unwrapped(tree[key], True) for key in keys}


def missing_keys(data: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys whose value is `???`."""
    return [key for key, value in flatten(data).items() if value == MISSING]


def _unwrapped(value: Any, resolve: bool) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
    return value


def escaped(value: Any) -> Any:
    """Return the same data with every `${` escaped, so that OmegaConf interpolates nothing in it."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return [escaped(item) for item in value]
    if isinstance(value, str | PurePath):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value


@contextmanager
def usage_errors() -> Iterator[None]:
    """Register our resolvers, and turn what Hydra or OmegaConf raise in the block into a UsageError."""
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
    """Resolve `${hydra:PATH}` from the tree, since Hydra's resolver needs one of Hydra's entry points."""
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
    """Resolve `${eval:'...'}`. OmegaConf splits an unquoted expression at its commas, hence the parts."""
    from simpleeval import SimpleEval

    expression = ",".join(map(str, parts))
    try:
        return SimpleEval(functions=_FUNCTIONS, allowed_attrs={}).eval(expression)
    except Exception as error:  # any that Python's arithmetic can raise
        raise UsageError(
            f"{expression!r} cannot be calculated ({first_line(error)}); "
            f"eval takes numbers, ${{keys}}, operators and {', '.join(_FUNCTIONS)}."
        ) from None


def env_variables_by_key(tree: DictConfig) -> dict[str, list[str]]:
    """Return the environment variables that each key reads, itself or through other keys."""
    found = {}
    with usage_errors(), _recording_env_reads() as names:
        for key, raw in flatten(plain(tree, resolve=False)).items():
            if not any("${" in text for text in texts(raw)):
                continue
            names.clear()
            with suppress(OmegaConfBaseException):  # it is reported when the whole tree is resolved
                value = OmegaConf.select(tree, key)
                if OmegaConf.is_config(value):
                    OmegaConf.to_container(value, resolve=True)
            found[key] = sorted(names)
            remember(names)
    return found


def with_env_keys(config: Config, env_variables: dict[str, list[str]]) -> Config:
    """List in `run.from_env` the keys whose text came from the environment, and so will not be stored.

    Numbers and the schema's own choices are stored: they are no secrets, and a resume must check them.
    """
    values, entries = flatten(asdict(config)), set(config.run.from_env)
    for key, names in env_variables.items():
        inner = [value for name, value in values.items() if f"{name}.".startswith(f"{key}.")]
        if set(texts(inner)) - set(literal_values(key)):
            entries.update(f"{key}={name}" for name in names)
    return replace(config, run=replace(config.run, from_env=sorted(entries)))


def with_env_references(stored: Any, *, trusted: bool = False) -> Any:
    """Turn the placeholders of environment variables in a stored, escaped config into `${oc.env:NAME}`.

    A variable is read again if its value is unchanged, or if the config is `trusted`.
    """

    def refer(mark: re.Match[str]) -> str:
        if is_unchanged(mark) or (trusted and mark["name"] in os.environ):
            return f"${{oc.env:{mark['name']}}}"
        return mark[0]

    return map_texts(lambda text: MARK.sub(refer, text), stored)


def check_secrets_restored(config: Config, *, training: bool) -> None:
    """Refuse to train if a key still holds the placeholder of a secret that was not stored.

    Other commands only print a note, since they may not need the key.
    """
    for key, value in flatten(asdict(config)).items():
        for text in texts(value):
            mark = MARK.search(text)
            if mark:
                problem = (
                    f"{key} came from the environment variable {mark['name']}, which is unset or changed. "
                    f"Set it as it was, add run.trust_code=true to read its new value, or set {key} yourself."
                )
            elif HIDDEN in text:
                problem = f"{key} held a secret, which was not stored. Set {key} again."
            else:
                continue
            if training and Trait.QUIET not in traits(key):
                raise UsageError(problem)
            warn(problem)


@contextmanager
def _recording_env_reads() -> Iterator[set[str]]:
    names: set[str] = set()

    def read(name: str, *default: Any) -> str | None:
        if os.environ.get(name):
            names.add(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read, replace=True)
    try:
        yield names
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def referrer_of(tree: DictConfig, key: str) -> str | None:
    """Return the first key whose value refers to `key`."""
    for name, value in flatten(plain(tree, resolve=False)).items():
        if any(f"${{{key}}}" in text for text in texts(value)):
            return name
    return None
