"""From the `model` group to a spec. transformers and peft are imported only by runs that need them."""

from dataclasses import replace

from launcher.common.errors import UsageError
from launcher.config.model import ModelConfig
from launcher.config.schema import Config
from launcher.modeling.custom import custom_spec
from launcher.modeling.llama_format import llama_spec
from launcher.modeling.mixture import choose_balance
from launcher.modeling.parameters import apply_freeze
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec, canonical_names


def stated_vocab_size(config: Config) -> int | None:
    """The model's vocabulary before any token is added, or None if it takes that of the data."""
    model = config.model
    if not model.path:
        return model.vocab_size
    stated = getattr(ModelFolder(model).config().get_text_config(), "vocab_size", None)
    if model.vocab_size not in (None, stated):
        raise UsageError(
            f"model.vocab_size is {model.vocab_size}, and {stated} in {model.path}. {model.vocabulary_cure}"
        )
    return stated


def build_spec(config: Config, vocab_size: int) -> ModelSpec:
    """A model that states a smaller vocabulary than `vocab_size` grows to it."""
    stated = stated_vocab_size(config) or vocab_size
    vocab_size = max(stated, vocab_size)
    if config.model.untie_head or must_untie(config):
        config = replace(config, model=_untied(config.model))
    if config.model.kind == "hf":
        from launcher.modeling.hf import hf_spec

        spec = hf_spec(config, vocab_size)
    elif config.model.kind == "custom":
        spec = custom_spec(config, vocab_size)
    else:
        spec = llama_spec(config, vocab_size)
    spec = replace(spec, added_rows=range(stated, vocab_size), mixture=choose_balance(spec.mixture, config))
    head = f"{spec.plan.head}.weight"
    spec = replace(spec, is_tied=canonical_names(spec.network).get(head, head) != head)
    if config.lora.rank:
        from launcher.modeling.lora import with_lora

        spec = with_lora(spec, config.lora, config.seed)
    return apply_freeze(spec, config)


def must_untie(config: Config) -> bool:
    """Return True if the model has an adapter merged into it that sets its head apart from its embedding."""
    if not (config.model.path and config.model.pretrained) or config.lora.trains_adapter:
        return False
    source = ModelFolder(config.model)
    return bool(source.adapter and source.adapter.changes_an_end() and source.ties_embeddings())


def _untied(model: ModelConfig) -> ModelConfig:
    if model.path:
        return replace(model, tie_embeddings=None, overrides=model.overrides | {"tie_word_embeddings": False})
    return replace(model, tie_embeddings=False)
