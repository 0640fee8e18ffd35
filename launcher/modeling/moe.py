"""Mixture-of-experts (MoE) layers: running the experts, finding them in a model, and load balancing.

An experts module follows transformers' names and flags. It has `gate_up_proj` or `up_proj`, and `down_proj`,
each with one matrix per expert and perhaps a bias. `is_transposed` means that the matrices are (in, out).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.kernels.grouped_matmul import grouped_linear
from launcher.parallel.experts import expert_of_rows, mix, own_experts

FACTOR_A, FACTOR_B = "_lora_A", "_lora_B"  # after the name of the parameter that they update


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def run_experts(stack: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments are named as transformers passes them."""
    return mix(hidden_states, top_k_index, top_k_weights, stack.down_proj, partial(_compute, stack))


def _compute(stack: Any, rows: Tensor, ends: Tensor) -> Tensor:
    if stack.has_gate:
        hidden = stack._apply_gate(_project(stack, "gate_up_proj", rows, ends))
    else:
        hidden = stack.act_fn(_project(stack, "up_proj", rows, ends))
    return _project(stack, "down_proj", hidden, ends)


def _project(stack: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    weights = own_experts(getattr(stack, name))
    if stack.is_transposed:
        weights = weights.mT
    rows = rows.to(weights.dtype)
    out = grouped_linear(rows, weights, ends)
    if hasattr(stack, name + FACTOR_A):
        a, b = (own_experts(getattr(stack, name + factor)) for factor in (FACTOR_A, FACTOR_B))
        out = out + grouped_linear(grouped_linear(rows, a, ends) * stack.lora_scale, b, ends)
    if stack.has_bias:
        biases = own_experts(getattr(stack, f"{name}_bias"))
        out = out + torch.embedding(biases, expert_of_rows(ends, rows.shape[0]))
    return out


Balance = Literal["loss", "bias", "none"]

_BIAS = "e_score_correction_bias"
_DEFAULT_WEIGHTS = {"loss": 0.01, "bias": 0.001, "none": 0.0}


@dataclass(frozen=True)
class MoeLayer:
    """Modules and buffers go by their dotted names."""

    experts: str
    router: str | None  # the module that gives each token a logit for each expert
    bias: str | None  # the buffer that steers the choice of experts, and not their weights


@dataclass(frozen=True)
class MoeSpec:
    layers: tuple[MoeLayer, ...]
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


def find_moe(network: nn.Module, active: int, settings: Any = None) -> MoeSpec | None:
    """`settings` is transformers' config, if the model has one."""
    stacks = {name: module for name, module in network.named_modules() if is_experts(module)}
    if not stacks:
        return None
    experts = len(next(iter(stacks.values())).get_parameter("down_proj"))
    layers = tuple(_describe(network, name, experts) for name in stacks)
    weight = 0.0
    if getattr(settings, "output_router_logits", False):
        weight = getattr(settings, "router_aux_loss_coef", 0.0) * active  # its loss is `active` when even
    return MoeSpec(layers, experts, active, bool(layers[0].bias), weight)


def choose_balance(moe: MoeSpec | None, config: Config) -> MoeSpec | None:
    asked = config.moe
    if moe is None:
        if asked.balance in ("loss", "bias") or asked.weight:
            raise UsageError("This model has no experts to balance; leave out the moe keys.")
        return None
    balance, reason = _automatic(moe, config)
    if asked.balance != "auto":
        balance, reason = asked.balance, ""
    if balance == "bias" and not moe.has_biases:
        raise UsageError("This model's routers have no bias that an export could keep; use moe.balance=loss.")
    if balance == "loss" and not moe.has_routers:
        raise UsageError("This model's router logits cannot be found; use moe.balance=none.")
    if balance == "none" and asked.weight:
        raise UsageError("moe.weight has no effect, since nothing balances here; add moe.balance=loss.")
    weight = _DEFAULT_WEIGHTS[balance]
    if balance == "loss" and moe.published_weight:
        weight = moe.published_weight
    return replace(moe, balance=balance, weight=asked.weight or weight, reason=reason)


def _automatic(moe: MoeSpec, config: Config) -> tuple[Balance, str]:
    if config.model.path and config.model.pretrained:
        return trained_balance(moe, config)
    if moe.published_weight and moe.has_routers:
        return "loss", "as its config asks"
    if not moe.has_routers:
        return "none", "since its config asks for nothing"
    if moe.has_biases and config.model.kind == "hf":
        return "bias", "which its routers have"
    return "loss", "for a model that starts from scratch"


def trained_balance(moe: MoeSpec, config: Config) -> tuple[Balance, str]:
    """Return the default for a model that has been trained before, and the reason for it."""
    if moe.published_weight and moe.has_routers:
        return "loss", "as its config asks"
    if moe.has_biases and not config.lora.rank:  # an adapter could not carry them
        return "bias", "which its routers have"
    return "none", "since its config asks for nothing"


def without_frozen_biases(moe: MoeSpec, frozen: Collection[str], config: Config) -> MoeSpec:
    """Stop balancing by the bias in each layer whose router is frozen. `frozen` names parameters."""
    if moe.balance != "bias":
        return moe
    layers = tuple(
        replace(layer, bias=None) if f"{layer.router}.weight" in frozen else layer for layer in moe.layers
    )
    if any(layer.bias for layer in layers):
        return replace(moe, layers=layers)
    if config.moe.balance == "bias" and not config.train.init_from:
        raise UsageError("moe.balance=bias changes the routers, and train.freeze freezes them; drop one.")
    return replace(moe, balance="none", weight=0.0, reason="since its routers are frozen")


def _describe(network: nn.Module, stack: str, experts: int) -> MoeLayer:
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
    return MoeLayer(stack, router, bias)
