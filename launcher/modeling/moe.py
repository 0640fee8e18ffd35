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
from launcher.kernels.nf4 import PACKED
from launcher.parallel.experts import expert_of_rows, mix, own_experts

FACTOR_A, FACTOR_B = "_lora_A", "_lora_B"  # LoRA's factors are named as the parameter plus these

Balance = Literal["loss", "bias", "none"]

_DEFAULT_WEIGHTS = {"loss": 0.01, "bias": 0.001, "none": 0.0}


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Send each token to its chosen experts, and sum their weighted outputs.

    transformers names the arguments.
    """
    stack = getattr(module, f"down_proj{PACKED}" if hasattr(module, "forms") else "down_proj")
    return mix(hidden_states, top_k_index, top_k_weights, stack, partial(_compute, module))


def _compute(module: Any, rows: Tensor, ends: Tensor) -> Tensor:
    if module.has_gate:
        hidden = module._apply_gate(_project(module, "gate_up_proj", rows, ends))
    else:
        hidden = module.act_fn(_project(module, "up_proj", rows, ends))
    return _project(module, "down_proj", hidden, ends)


def _project(module: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    if hasattr(module, "forms"):  # it is quantised
        rows = rows.to(module.compute_dtype)
        out = module.forms[name].multiply(rows, own_experts(getattr(module, name + PACKED)), ends)
    else:
        weights = own_experts(getattr(module, name))
        rows = rows.to(weights.dtype)
        out = grouped_linear(rows, weights.mT if module.is_transposed else weights, ends)
    if hasattr(module, name + FACTOR_A):
        a, b = (own_experts(getattr(module, name + factor)) for factor in (FACTOR_A, FACTOR_B))
        out = out + grouped_linear(grouped_linear(rows, a, ends) * module.lora_scale, b, ends)
    if module.has_bias:
        biases = own_experts(getattr(module, f"{name}_bias"))
        out = out + torch.embedding(biases, expert_of_rows(ends, rows.shape[0]))
    return out


@dataclass(frozen=True)
class MoeLayer:
    """The dotted names of one MoE layer's modules and buffers."""

    experts: str
    router: str | None  # the module that gives each token a logit for each expert
    bias: str | None  # the buffer that steers the choice of experts, and not their weights


@dataclass(frozen=True)
class MoeSpec:
    """A model's MoE layers, and how the load on their experts is balanced."""

    layers: tuple[MoeLayer, ...]
    experts: int
    active: int  # experts per token
    is_sigmoid: bool  # how logits become scores; else by softmax
    published_weight: float = 0.0  # of the balancing loss that a published config asks for

    balance: Balance = "none"
    weight: float = 0.0
    reason: str = ""  # why that way of balancing was chosen

    @property
    def has_biases(self) -> bool:
        return all(layer.bias for layer in self.layers)

    @property
    def has_routers(self) -> bool:
        return all(layer.router for layer in self.layers)


def find_moe(network: nn.Module, active: int, settings: Any = None) -> MoeSpec | None:
    """Describe the network's MoE layers, or return None. `settings` is transformers' config, if any."""
    modules = {name: module for name, module in network.named_modules() if is_experts(module)}
    if not modules:
        return None
    experts = len(next(iter(modules.values())).get_parameter("down_proj"))
    layers = tuple(_find_layer(network, name, experts) for name in modules)
    weight = 0.0
    if getattr(settings, "output_router_logits", False):
        weight = getattr(settings, "router_aux_loss_coef", 0.0) * active  # theirs is `active` at even load
    return MoeSpec(layers, experts, active, bool(layers[0].bias), weight)


def choose_balance(moe: MoeSpec | None, config: Config) -> MoeSpec | None:
    """Return `moe` with the method and the weight of load balancing, from the config or by default."""
    asked = config.moe
    if moe is None:
        if asked.balance in ("loss", "bias") or asked.weight:
            raise UsageError("This model has no experts to balance; leave out the moe keys.")
        return None
    balance, reason = _default_balance(moe, config)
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


def _default_balance(moe: MoeSpec, config: Config) -> tuple[Balance, str]:
    if (config.model.path and config.model.pretrained) or (moe.published_weight and moe.has_routers):
        return trained_balance(moe, config)
    if not moe.has_routers:
        return "none", "since its config asks for nothing"
    if moe.has_biases and config.model.kind == "hf":
        return "bias", "which its routers have"
    return "loss", "for a model that starts from scratch"


def trained_balance(moe: MoeSpec, config: Config) -> tuple[Balance, str]:
    """Return the default load balancing for a model that has been trained before, and the reason for it."""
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


def _find_layer(network: nn.Module, path: str, experts: int) -> MoeLayer:
    """Find the router and the bias beside an experts module. A router's matrix has a row for each expert."""
    parent = path.rpartition(".")[0]
    router = bias = None
    for name, module in network.get_submodule(parent).named_modules(prefix=parent):
        if not name.removeprefix(f"{parent}.").startswith(("gate", "router")):
            continue
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and weight.ndim == 2 and len(weight) == experts:
            router = name
    for name, _ in network.get_submodule(parent).named_buffers(prefix=parent):
        if name.endswith(("e_score_correction_bias", ".expert_bias")):
            bias = name
    return MoeLayer(path, router, bias)
