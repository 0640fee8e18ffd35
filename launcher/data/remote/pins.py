"""The commits of the hub's repositories that a run began with, which its config keeps.

A pin reads NAME@REVISION:COMMIT. It holds for that name and revision alone, so to name others is to leave it.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.common.errors import LauncherError, first_line
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.remote.repository import TOKENIZER_FILES, snapshot
from launcher.data.remote.retry import retrying

if TYPE_CHECKING:
    from launcher.parallel.world import World

log = logging.getLogger(__name__)

Stored = dict[str, Any]  # a checkpoint's config
Wanted = tuple[str, str | None, Callable[[], str]]  # a name, a revision, and what asks for its commit

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def commit_of(pins: Sequence[str], name: str, revision: str | None) -> str | None:
    label = _label(name, revision)
    return next((pin.removeprefix(label) for pin in pins if pin.startswith(label)), None)


def with_pins(
    config: Config, world: "World | None" = None, resumed: Stored | None = None, weights: Stored | None = None
) -> Config:
    """`weights` is of the run whose weights start this one. Collective over `world`: rank 0 asks for all."""
    find = partial(_find_pins, config, resumed, weights)
    models, datasets = world.on_main(find) if world else find()
    return replace(config, model=replace(config.model, pins=models), data=replace(config.data, pins=datasets))


def dataset_name(path: str) -> str:
    return path.removeprefix("hf://datasets/")


def _find_pins(config: Config, resumed: Stored | None, weights: Stored | None) -> tuple[list[str], list[str]]:
    models = [*(resumed or weights or {}).get("model", {}).get("pins", []), *config.model.pins]
    datasets = [*(resumed or {}).get("data", {}).get("pins", []), *config.data.pins]
    if datasets or not resumed:  # a run that began with none knows its data and its cache by their name
        datasets = _resolved(_datasets(config.data), datasets)
    return _resolved(_models(config), models), datasets


def _resolved(wanted: Iterator[Wanted], known: list[str]) -> list[str]:
    pins = list(dict.fromkeys(known))
    for name, revision, ask in wanted:
        if commit_of(pins, name, revision) or not _HUB_NAME.fullmatch(name) or Path(name).exists():
            continue
        try:
            commit = ask()
        except LauncherError:
            raise
        except Exception as error:  # whoever opens it has the cure, or finds a copy
            log.warning("%s is not pinned to a commit (%s)", name, first_line(error)[:200])
            continue
        log.info("%s is pinned to the commit %s", name, commit)
        pins.append(_label(name, revision) + commit)
    return pins


def _models(config: Config) -> Iterator[Wanted]:
    model, tokenizer = config.model, config.data.tokenizer
    if path := model.path:
        if model.revision and Path(path).is_dir():  # allowed, so that a run can move to a copy of its model
            log.warning("model.revision is for a hub name, and %s is a folder, which is taken as it is", path)
        yield (
            path,
            model.revision,
            lambda: snapshot(path, ("config.json", "adapter_config.json"), model.revision).name,
        )
    if tokenizer and tokenizer not in ("bytes", path):
        yield tokenizer, None, lambda: snapshot(tokenizer, TOKENIZER_FILES, None).name


def _datasets(data: DataConfig) -> Iterator[Wanted]:
    named = [(part.path, part.revision) for part, _ in data.parts() if part.source == "hub"]
    for held_out in (data, *data.named_sets().values()):
        if held_out.source == "hub" or held_out.eval_split:
            named.append((held_out.eval_path, held_out.revision))
    for path, revision in named:
        if path:
            yield dataset_name(path), revision, partial(_dataset_commit, dataset_name(path), revision)


def _dataset_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    ask = partial(HfApi().resolve_revision, name, repo_type="dataset", revision=revision)
    return retrying(f"the data set {name}", ask).resolved


def _label(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}:"
