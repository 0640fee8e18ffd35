"""Building the `ModelSpec` of a config, and filling in the keys that the files of `model.path` decide.

transformers and peft are imported only by runs that need them.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.model import ModelConfig
from launcher.config.parse import closest
from launcher.config.schema import Config
from launcher.data.remote.repository import with_pins
from launcher.modeling.custom import custom_spec, subclass_spec
from launcher.modeling.llama.spec import llama_spec
from launcher.modeling.moe import choose_balance, without_frozen_biases
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec, canonical_names
from launcher.modeling.weight_files import Readable
from launcher.parallel.world import World

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_ROWS_AT_ONCE = 8192

log = logging.getLogger(__name__)

Build = Callable[[Config, int], ModelSpec]  # from the config and the size of the vocabulary


def build_spec(config: Config, vocab_size: int) -> ModelSpec:
    """Return the spec of the config's model, with LoRA and `train.freeze` applied.

    A model that states a smaller vocabulary than `vocab_size` grows to it.
    """
    stated = stated_vocab_size(config) or vocab_size
    vocab_size = max(stated, vocab_size)
    if config.model.untie_head or _adapter_unties_head(config):
        config = replace(config, model=_untied(config.model))
    if config.model.kind == "hf":
        from launcher.modeling.hf.spec import hf_spec

        spec = hf_spec(config, vocab_size)
    elif config.model.kind == "custom":
        spec = custom_spec(config, vocab_size)
    else:
        spec = llama_spec(config, vocab_size)
        if config.model.target:
            spec = subclass_spec(spec, config)
    spec = replace(spec, added_rows=range(stated, vocab_size), moe=choose_balance(spec.moe, config))
    head = f"{spec.plan.head}.weight"
    spec = replace(spec, is_tied=canonical_names(spec.network).get(head, head) != head)
    if config.lora.rank:
        from launcher.modeling.lora.inject import with_lora

        spec = with_lora(spec, config.lora, config.seed)
    return _apply_freeze(spec, config)


def stated_vocab_size(config: Config) -> int | None:
    """Return the model's vocabulary size before any token is added, or None if the data decide it."""
    model = config.model
    if not model.path:
        return model.vocab_size
    stated = getattr(ModelFolder(model).config().get_text_config(), "vocab_size", None)
    if model.vocab_size not in (None, stated):
        raise UsageError(
            f"model.vocab_size is {model.vocab_size}, and {stated} in {model.path}. {model.vocabulary_fix}"
        )
    return stated


def _adapter_unties_head(config: Config) -> bool:
    """Return True if merging the adapter at `model.path` makes a tied head differ from the embedding."""
    if not (config.model.path and config.model.pretrained) or config.lora.trains_adapter:
        return False
    source = ModelFolder(config.model)
    return bool(source.adapter and source.adapter.changes_an_end() and source.ties_embeddings())


def _untied(model: ModelConfig) -> ModelConfig:
    if model.path:
        return replace(model, tie_embeddings=None, overrides=model.overrides | {"tie_word_embeddings": False})
    return replace(model, tie_embeddings=False)


def _apply_freeze(spec: ModelSpec, config: Config) -> ModelSpec:
    """Freeze the parameters of `train.freeze` in place.

    Refuse any glob in the config that matches nothing.
    """
    network = spec.network
    for group in config.optim.groups:
        _matching(network, "optim.groups", group.match)
    for glob in config.optim.adamw_for:
        _matching(network, "optim.adamw_for", glob)
    matched = {name for glob in config.train.freeze for name in _matching(network, "train.freeze", glob)}
    frozen = frozenset(name for name in matched if network.get_parameter(name).requires_grad)
    for name in frozen:
        network.get_parameter(name).requires_grad_(False)
    if frozen and not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError("train.freeze leaves no parameter to train; narrow its patterns.")
    moe = spec.moe and without_frozen_biases(spec.moe, matched, config)
    return replace(spec, frozen=frozen, moe=moe)


def _matching(network: nn.Module, key: str, glob: str) -> set[str]:
    """Return the canonical names of the parameters that match `glob` by any of their names, or refuse it."""
    aliases = canonical_names(network)
    found = {first for name, first in aliases.items() if fnmatchcase(name, glob)}
    if found:
        return found
    for wider in (f"{glob}.*", f"{glob}*", f"*{glob}", f"*.{glob}.*", f"*{glob}*"):
        if any(fnmatchcase(name, wider) for name in aliases):
            raise UsageError(f"{key} has {glob}, which matches no parameter's whole name; use {wider}.")
    examples = closest(glob, aliases) or [*aliases][:: max(1, len(aliases) // 3)]
    raise UsageError(
        f"{key} has {glob}, which matches no parameter; they are named like {', '.join(examples)}."
    )


def with_adapter_keys(config: Config, world: World | None) -> Config:
    """Fill in the base of the adapter at `model.path`, and its `lora` keys if it trains on. Collective."""
    if not config.model.path:
        return config
    if world is None:
        return _with_lora_keys(_with_base(config))
    config = replace(config, model=world.run_on_rank0(lambda: _with_base(config).model))
    return world.run_and_sync_errors(lambda: _with_lora_keys(config))


def with_model_settings(config: Config, world: World | None) -> Config:
    """Fill in the keys that `model.path` decides, for a model that is used with no run. Collective."""
    config = with_adapter_keys(with_pins(config, world), world)
    return world.run_and_sync_errors(lambda: with_untied_head(config)) if world else with_untied_head(config)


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
    if _adapter_unties_head(config) or _has_own_head(source.read_tensors()):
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
    """Return True if the files hold a head that equals no other tensor of its shape."""
    for key, head in tensors.items():
        if _HEAD.search(key) and "mtp" not in key:
            alike = [table for table in tensors.values() if table is not head and table.shape == head.shape]
            return bool(alike) and not any(_are_equal(head, table) for table in alike)
    return False


def _are_equal(one: Readable, other: Readable) -> bool:
    rows = one.shape[0]
    parts = ((slice(first, min(first + _ROWS_AT_ONCE, rows)),) for first in range(0, rows, _ROWS_AT_ONCE))
    return all(one.read(part).equal(other.read(part)) for part in parts)
