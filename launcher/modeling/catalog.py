"""From the `model` group to a blueprint. transformers and peft are imported only by runs that need them."""

from launcher.config.schema import Config
from launcher.modeling.blueprint import Blueprint
from launcher.modeling.custom import custom_blueprint
from launcher.modeling.llama_format import llama_blueprint
from launcher.modeling.source import Source


def fixed_vocab_size(config: Config) -> int | None:
    """The vocabulary that the model fixes, or None if it takes that of the data."""
    if config.model.path:
        return getattr(Source(config.model).config().get_text_config(), "vocab_size", None)
    return config.model.vocab_size


def build_blueprint(config: Config, vocab_size: int) -> Blueprint:
    if config.model.kind == "hf":
        from launcher.modeling.hf import hf_blueprint

        blueprint = hf_blueprint(config)
    else:
        blueprint = (custom_blueprint if config.model.kind == "custom" else llama_blueprint)(
            config, vocab_size
        )
    if config.lora.rank:
        from launcher.modeling.lora import with_lora

        return with_lora(blueprint, config.lora, config.seed)
    return blueprint
