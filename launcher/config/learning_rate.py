"""The default learning rate, which follows from the training method and the model's hidden size.

The rules pass through the usual values: at the hidden size of an 8B model, 3e-4 from scratch, 1e-5 for full
fine-tuning, 2e-4 for LoRA and 5e-7 for DPO. Small models get at most what suits one of 135M parameters.
"""

from dataclasses import replace

from launcher.config.schema import Config

_WIDTH_OF_8B = 4096
_DPO_FACTOR = 1 / 20
# For each method: the rate of an 8B model, the power of the hidden size that it falls with, and the highest.
_RULES = {
    "training from scratch": (3e-4, 1.0, 3e-3),
    "full fine-tuning": (1e-5, 1.2, 1e-4),
    "LoRA": (2e-4, 1.0, 1e-3),
}


def default_learning_rate(config: Config, width: int) -> float:
    """Return the peak learning rate for a model whose hidden size is `width`."""
    rate, power, highest = _RULES[_method(config)]
    rate = min(highest, rate * (_WIDTH_OF_8B / max(width, 1)) ** power)
    if config.objective.name == "dpo":
        rate *= _DPO_FACTOR
    return float(f"{rate:.2g}")


def with_learning_rate(config: Config, width: int) -> Config:
    """Fill in `optim.lr` if it is unset."""
    if config.optim.lr is not None:
        return config
    return replace(config, optim=replace(config.optim, lr=default_learning_rate(config, width)))


def describe_learning_rate(config: Config, width: int) -> str:
    text = f"peak learning rate {config.optim.lr:g}"
    if config.optim.lr != default_learning_rate(config, width):
        return text
    method = _method(config)
    if config.objective.name == "dpo":
        method = f"DPO with {method}"
    return f"{text}, the default for {method} at a hidden size of {width:,}"


def _method(config: Config) -> str:
    if config.lora.rank:
        return "LoRA"
    if config.train.init_from or (config.model.path and config.model.pretrained):
        return "full fine-tuning"
    return "training from scratch"
