"""A model's mixtures of experts: where they are, and how their load is balanced."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.modeling.experts import is_stack

Balance = Literal["loss", "bias", "none"]

_BIAS = "e_score_correction_bias"
_DEFAULT_WEIGHTS = {"loss": 0.01, "bias": 0.001, "none": 0.0}


@dataclass(frozen=True)
class MixtureLayer:
    """Modules and buffers go by their dotted names."""

    experts: str
    router: str | None  # the module that gives each token a logit for each expert
    bias: str | None  # the buffer that steers the choice of experts, and not their weights


@dataclass(frozen=True)
class Mixture:
    layers: tuple[MixtureLayer, ...]
    experts: int
    active: int
    is_sigmoid: bool  # how logits become scores; else by softmax
    published_weight: float = 0.0  # of the balancing loss that a published config asks for

    balance: Balance = "none"
    weight: float = 0.0
    reason: str = ""  # for that choice

    @property
    def has_biases(self) -> bool:
        return all(layer.bias for layer in self.layers)

    @property
    def has_routers(self) -> bool:
        return all(layer.router for layer in self.layers)


def find_mixture(network: nn.Module, active: int, settings: Any = None) -> Mixture | None:
    """`settings` is transformers' config, if the model has one."""
    stacks = {name: module for name, module in network.named_modules() if is_stack(module)}
    if not stacks:
        return None
    experts = len(next(iter(stacks.values())).get_parameter("down_proj"))
    layers = tuple(_describe(network, name, experts) for name in stacks)
    weight = 0.0
    if getattr(settings, "output_router_logits", False):
        weight = getattr(settings, "router_aux_loss_coef", 0.0) * active  # its loss is `active` when even
    return Mixture(layers, experts, active, bool(layers[0].bias), weight)


def choose_balance(mixture: Mixture | None, config: Config) -> Mixture | None:
    asked = config.moe
    if mixture is None:
        if asked.balance in ("loss", "bias") or asked.weight:
            raise UsageError("This model has no experts to balance; leave out the moe keys.")
        return None
    balance, reason = _automatic(mixture, config)
    if asked.balance != "auto":
        balance, reason = asked.balance, ""
    if balance == "bias" and not mixture.has_biases:
        raise UsageError("This model's routers have no bias that an export could keep; use moe.balance=loss.")
    if balance == "loss" and not mixture.has_routers:
        raise UsageError("This model's router logits cannot be found; use moe.balance=none.")
    if balance == "none" and asked.weight:
        raise UsageError("moe.weight has no effect, since nothing balances here; add moe.balance=loss.")
    weight = _DEFAULT_WEIGHTS[balance]
    if balance == "loss" and mixture.published_weight:
        weight = mixture.published_weight
    return replace(mixture, balance=balance, weight=asked.weight or weight, reason=reason)


def _automatic(mixture: Mixture, config: Config) -> tuple[Balance, str]:
    if config.model.path and config.model.pretrained:
        return trained_balance(mixture, config)
    if mixture.published_weight and mixture.has_routers:
        return "loss", "as its config asks"
    if not mixture.has_routers:
        return "none", "since its config asks for nothing"
    if mixture.has_biases and config.model.kind == "hf":
        return "bias", "which its routers have"
    return "loss", "for a model that starts from scratch"


def trained_balance(mixture: Mixture, config: Config) -> tuple[Balance, str]:
    """Return the default for a model that has been trained before, and the reason for it."""
    if mixture.published_weight and mixture.has_routers:
        return "loss", "as its config asks"
    if mixture.has_biases and not config.lora.rank:  # an adapter could not carry them
        return "bias", "which its routers have"
    return "none", "since its config asks for nothing"


def without_frozen_biases(mixture: Mixture, frozen: Collection[str], config: Config) -> Mixture:
    """Stop balancing by the bias in each layer whose router is frozen. `frozen` names parameters."""
    if mixture.balance != "bias":
        return mixture
    layers = tuple(
        replace(layer, bias=None) if f"{layer.router}.weight" in frozen else layer for layer in mixture.layers
    )
    if any(layer.bias for layer in layers):
        return replace(mixture, layers=layers)
    if config.moe.balance == "bias" and not config.train.init_from:
        raise UsageError("moe.balance=bias changes the routers, and train.freeze freezes them; drop one.")
    return replace(mixture, balance="none", weight=0.0, reason="since its routers are frozen")


def _describe(network: nn.Module, stack: str, experts: int) -> MixtureLayer:
    """The router lies beside the stack, and has a matrix with a row for each expert."""
    parent = stack.rpartition(".")[0]
    router = bias = None
    for name, module in network.get_submodule(parent).named_modules(prefix=parent):
        if not name.removeprefix(f"{parent}.").startswith(("gate", "router")):
            continue
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and weight.ndim == 2 and len(weight) == experts:
            router = name
    for name, _ in network.get_submodule(parent).named_buffers(prefix=parent):
        if name.endswith((_BIAS, ".expert_bias")):
            bias = name
    return MixtureLayer(stack, router, bias)
