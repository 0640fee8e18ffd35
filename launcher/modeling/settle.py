"""Filling in the keys that the files of `model.path` decide, so that a run's stored config has them."""

import logging
import re
from dataclasses import replace

from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.remote.repository import with_pins
from launcher.modeling.catalog import build_spec, must_untie
from launcher.modeling.source import ModelFolder
from launcher.modeling.stored import Readable
from launcher.parallel.world import World

log = logging.getLogger(__name__)

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_ROWS_AT_ONCE = 8192


def with_adapter_keys(config: Config, world: World) -> Config:
    """Fill in where an adapter's base is, and the `lora` keys of one that trains on. Collective."""
    if not config.model.path:
        return config
    config = replace(config, model=world.on_main(lambda: _with_base(config).model))
    return world.together(lambda: _with_lora_keys(config))


def with_untied_head(config: Config) -> Config:
    """Set `model.untie_head` for a new run whose files hold a head that differs from the embedding.

    transformers does not tie such weights, whatever config.json says.
    """
    model = config.model
    if not (model.path and model.pretrained) or model.untie_head is not None:
        return config
    source = ModelFolder(model)
    if "tie_word_embeddings" in model.overrides or not source.ties_embeddings():
        return config
    if must_untie(config) or _has_own_head(source.read_tensors()):
        return replace(config, model=replace(model, untie_head=True))
    return config


def _with_base(config: Config) -> Config:
    model, source = config.model, ModelFolder(config.model)
    base = source.repository
    if source.adapter and model.pretrained and not config.train.init_from:
        fate = "continues to train" if config.lora.trains_adapter else "is merged into its weights"
        log.info("The adapter in %s, whose base is %s, %s.", model.path, base.name, fate)
    if base.name == model.path:
        return config
    if base.is_local:  # the adapter may name it by a relative path
        return replace(config, model=replace(model, base=base.name))
    as_model = replace(model, path=base.name, revision=source.revision)
    pins = with_pins(replace(config, model=as_model, data=DataConfig())).model.pins
    return replace(config, model=replace(model, pins=pins))


def _with_lora_keys(config: Config) -> Config:
    lora = config.lora
    if lora.trains_adapter and config.model.pretrained and ModelFolder(config.model).adapter:
        # A run chooses its tokens later, by its data.
        lora = replace(build_spec(config, 0).lora, token_ids=lora.token_ids)
    return replace(config, lora=replace(lora, rank_is_default=None))


def _has_own_head(tensors: dict[str, Readable]) -> bool:
    for key, head in tensors.items():
        if _HEAD.search(key) and "mtp" not in key:
            alike = [table for table in tensors.values() if table is not head and table.shape == head.shape]
            return bool(alike) and not any(_are_equal(head, table) for table in alike)
    return False


def _are_equal(one: Readable, other: Readable) -> bool:
    rows = one.shape[0]
    parts = ((slice(first, min(first + _ROWS_AT_ONCE, rows)),) for first in range(0, rows, _ROWS_AT_ONCE))
    return all(one.read(part).equal(other.read(part)) for part in parts)
