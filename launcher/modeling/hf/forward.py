"""Running a transformers model with our attention and experts, and without its output head."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from launcher.common.compat import replace_forward
from launcher.modeling.hf.scans import route_scans
from launcher.modeling.moe import run_experts
from launcher.parallel.context import Layout

ATTENTION = "meshlaunch"  # transformers builds no mask for a name that has no mask function
EXPERTS = "meshlaunch"


class Inexact(Exception):
    """The model asks for what the layout cannot give. The message completes a sentence about the model."""


def route_through_layout(network: nn.Module) -> None:
    """Prepare for `hidden_states` what transformers' attention interface does not pass on."""
    route_scans(network)
    layer: Any
    for layer in network.modules():
        if _layer_type(layer) == "chunked_attention":
            layer.attention_chunk = layer.config.attention_chunk_size
        if getattr(layer, "attn_temperature_tuning", False):  # which goes by the column, not the position
            layer.attn_temperature_tuning, layer.tunes_temperature = False, not layer.use_rope


def hidden_states(network: Any, tokens: Tensor, layout: Layout) -> Tensor:
    return _body(network)(tokens, position_ids=layout.positions, use_cache=False, layout=layout)[0]


def hidden_states_by_own_attention(network: Any, tokens: Tensor, layout: Layout) -> Tensor:
    """Right only where each row is one whole document."""
    return _body(network)(tokens, use_cache=False)[0]


def logit_treatment(config: Any) -> tuple[float, float | None]:
    """The scale and the softcap, by the names that configs have for them. The probe checks the reading."""
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    scale *= getattr(config, "lm_head_multiplier", 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


def _layer_type(layer: Any) -> str | None:
    kinds = getattr(getattr(layer, "config", None), "layer_types", None) or ()
    return dict(enumerate(kinds)).get(getattr(layer, "layer_idx", -1))


def _body(network: nn.Module) -> nn.Module:
    """All but the head. Not `base_model`, which some architectures answer with themselves."""
    return next(child for child in network.children() if isinstance(child, PreTrainedModel))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From (rows, heads, columns, dim) to (rows, columns, heads, dim)."""
    if layout is None:
        raise Inexact("does not hand its arguments on to its attention")
    if attention_mask is not None:
        raise Inexact("builds an attention mask of its own")
    if dropout:
        raise Inexact("has attention dropout")
    width = value.shape[-1]
    if width < query.shape[-1]:  # latent attention's values are narrower than its keys
        value = F.pad(value, (0, query.shape[-1] - width))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if getattr(module, "tunes_temperature", False):
        q = _sharpened(module, q, layout.positions)
    chunk = getattr(module, "attention_chunk", None)
    out = layout.attend(
        q, k, v, scale=scaling, window=sliding_window or None, softcap=softcap, chunk=chunk, sinks=s_aux
    )
    return out[..., :width], None


def _sharpened(layer: Any, q: Tensor, positions: Tensor) -> Tensor:
    """In Llama 4's layers without RoPE, queries grow with the logarithm of their position."""
    steps = torch.floor((positions.float() + 1) / layer.floor_scale)
    return (q * (1 + layer.attn_scale * steps.log1p())[:, :, None, None]).to(q.dtype)


AttentionInterface.register(ATTENTION, _attend)
ExpertsInterface.register(EXPERTS, run_experts)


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
