"""What a stack of experts computes, for the built-in decoder and for transformers' families alike.

A stack has transformers' names and flags: `gate_up_proj` or `up_proj`, then `down_proj`, each perhaps with a
bias, and `is_transposed` if its matrices are (in, out).
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.kernels.grouped_matmul import grouped_linear
from launcher.parallel.experts import expert_of_rows, mix, own_experts

FACTOR_A, FACTOR_B = "_lora_A", "_lora_B"  # after the name of the parameter that they update


def is_stack(module: nn.Module) -> bool:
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
