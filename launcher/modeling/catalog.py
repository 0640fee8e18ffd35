"""From the `model` group to a spec. transformers and peft are imported only by runs that need them."""

from launcher.config.schema import Config
from launcher.modeling.custom import custom_spec
from launcher.modeling.llama_format import llama_spec
from launcher.modeling.parameters import apply_freeze
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec


def fixed_vocab_size(config: Config) -> int | None:
    """The vocabulary that the model fixes, or None if it takes that of the data."""
    if config.model.path:
        return getattr(ModelFolder(config.model).config().get_text_config(), "vocab_size", None)
    return config.model.vocab_size


def build_spec(config: Config, vocab_size: int) -> ModelSpec:
    if config.model.kind == "hf":
        from launcher.modeling.hf import hf_spec

        spec = hf_spec(config)
    elif config.model.kind == "custom":
        spec = custom_spec(config, vocab_size)
    else:
        spec = llama_spec(config, vocab_size)
    if config.lora.rank:
        from launcher.modeling.lora import with_lora

        spec = with_lora(spec, config.lora, config.seed)
    return apply_freeze(spec, config)
