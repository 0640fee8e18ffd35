"""Llama 4's experts, which lie outside transformers' experts interface, as a stack like any other.

transformers runs every one of them on every token, and scales an expert's input by its score, not its output.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from launcher.common.compat import replace_forward
from launcher.modeling.experts import run_experts
from launcher.modeling.hf_forward import EXPERTS


def route_llama4_experts(network: Any) -> None:
    for layer in network.modules():
        if type(layer).__name__ != "Llama4TextMoe":
            continue
        stack = layer.experts
        stack.has_gate, stack.is_transposed, stack.has_bias = True, True, False
        stack.peft_sees_transpose = True  # transformers' own stack has no flags
        stack._apply_gate = MethodType(_gate, stack)
        replace_forward(stack, _run_on_scaled_inputs)
        replace_forward(layer.router, nn.Linear.forward)
        replace_forward(layer, _mix)
        network.config._experts_implementation = EXPERTS


def _mix(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    logits = layer.router(x)
    best, chosen = logits.topk(layer.top_k)
    return layer.shared_expert(x) + layer.experts(x, chosen, best.float().sigmoid().to(x.dtype)), logits


def _run_on_scaled_inputs(stack: nn.Module, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """Each of a token's choices goes as a token of its own."""
    scaled, single = (x.unsqueeze(1) * scores.unsqueeze(-1)).flatten(0, 1), chosen.reshape(-1, 1)
    outputs = run_experts(stack, scaled, single, torch.ones_like(single, dtype=x.dtype))
    return outputs.unflatten(0, chosen.shape).sum(1)


def _gate(stack: Any, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return stack.act_fn(gate) * up
