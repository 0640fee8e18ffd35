"""Which keys take their text from `${oc.env:…}`, and how a resume gets that text back."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.common.redaction import HIDDEN, remember
from launcher.config.hydra.interpolation import explained, plain
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten, literal_values
from launcher.config.schema import Config
from launcher.storage.secrets import MARK, is_unchanged, map_texts, texts


def read_from_environment(tree: DictConfig) -> dict[str, list[str]]:
    """The variables that each key reads, itself or through other keys."""
    found = {}
    with explained(), _recording() as names:
        for key, raw in flatten(plain(tree, resolve=False)).items():
            if not any("${" in text for text in texts(raw)):
                continue
            names.clear()
            with suppress(OmegaConfBaseException):  # it is told when the whole tree is resolved
                if OmegaConf.is_config(value := OmegaConf.select(tree, key)):
                    OmegaConf.to_container(value, resolve=True)
            found[key] = sorted(names)
            remember(names)
    return found


def with_texts_hidden(config: Config, read: dict[str, list[str]]) -> Config:
    """Numbers and the choices of the schema are stored: they are no secrets, and a resume must check them."""
    values, entries = flatten(asdict(config)), set(config.run.from_env)
    for key, names in read.items():
        inner = [value for name, value in values.items() if f"{name}.".startswith(f"{key}.")]
        if set(texts(inner)) - {*literal_values(key)}:
            entries.update(f"{key}={name}" for name in names)
    return replace(config, run=replace(config.run, from_env=sorted(entries)))


def referring(stored: Any, *, trusted: bool = False) -> Any:
    """A stored config, already escaped, that reads those variables again which it may."""

    def refer(mark: re.Match[str]) -> str:
        if is_unchanged(mark) or (trusted and mark["name"] in os.environ):
            return f"${{oc.env:{mark['name']}}}"
        return mark[0]

    return map_texts(lambda text: MARK.sub(refer, text), stored)


def check_restored(config: Config, *, training: bool) -> None:
    """Only training is refused, since other work may not need the key."""
    for key, value in flatten(asdict(config)).items():
        for text in texts(value):
            if mark := MARK.search(text):
                lack = (
                    f"{key} came from the environment variable {mark['name']}, which is unset or changed. "
                    f"Set it as it was, add run.trust_code=true to read its new value, or set {key} yourself."
                )
            elif HIDDEN in text:
                lack = f"{key} held a secret, which was not stored. Set {key} again."
            else:
                continue
            if training and Trait.QUIET not in traits(key):
                raise UsageError(lack)
            say(f"Note: {lack}")


@contextmanager
def _recording() -> Iterator[set[str]]:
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
