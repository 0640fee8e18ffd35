"""From the `model` group to a blueprint."""

from launcher.config.schema import Config
from launcher.modeling.blueprint import Blueprint
from launcher.modeling.llama import decoder_blueprint, shape_from


def fixed_vocab_size(config: Config) -> int | None:
    """The vocabulary that the model fixes, or None if it takes that of the data."""
    return config.model.vocab_size


def build_blueprint(config: Config, vocab_size: int) -> Blueprint:
    return decoder_blueprint(shape_from(config.model, vocab_size), config.seed)
