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
from launcher.modeling.moe import is_experts, run_experts
from launcher.parallel.context import Layout

ATTENTION = "meshlaunch"  # transformers builds no mask for a name that has no mask function
EXPERTS = "meshlaunch"


class Inexact(Exception):
    """Raised when the model needs what the layout cannot give. The message follows the model's name."""


def route_through_layout(network: nn.Module) -> None:
    """Prepare a model for `hidden_states`: route its scans, and note each layer's options for attention."""
    route_scans(network)
    layer: Any
    for layer in network.modules():
        if _layer_type(layer) == "chunked_attention":
            layer.attention_chunk = layer.config.attention_chunk_size
        if getattr(layer, "attn_temperature_tuning", False):  # which goes by the column, not the position
            layer.attn_temperature_tuning, layer.tunes_temperature = False, not layer.use_rope


def hidden_states(network: Any, tokens: Tensor, layout: Layout) -> Tensor:
    """Run the model up to its head, attending through the layout."""
    return _body(network)(tokens, position_ids=layout.positions, use_cache=False, layout=layout)[0]


def hidden_states_by_own_attention(network: Any, tokens: Tensor, layout: Layout) -> Tensor:
    """Run the model up to its head with its own attention. Each sequence must be one whole document."""
    return _body(network)(tokens, use_cache=False)[0]


def logit_treatment(config: Any) -> tuple[float, float | None]:
    """Return the scale and the softcap that the config applies to the logits. The probe checks them."""
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    scale *= getattr(config, "lm_head_multiplier", 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


def _layer_type(layer: Any) -> str | None:
    kinds = getattr(getattr(layer, "config", None), "layer_types", None) or ()
    return dict(enumerate(kinds)).get(getattr(layer, "layer_idx", -1))


def _body(network: nn.Module) -> nn.Module:
    """Return the model without its head. `base_model` would not do: some architectures return themselves."""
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
    """Attend through the layout, as an implementation of transformers' attention interface.

    The inputs are (batch, heads, tokens, dim), and the output is (batch, tokens, heads, dim).
    """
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
        q = _tune_temperature(module, q, layout.positions)
    chunk = getattr(module, "attention_chunk", None)
    out = layout.attend(
        q, k, v, scale=scaling, window=sliding_window or None, softcap=softcap, chunk=chunk, sinks=s_aux
    )
    return out[..., :width], None


def _tune_temperature(layer: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Scale queries up with the logarithm of their position, as Llama 4's layers without RoPE do."""
    steps = torch.floor((positions.float() + 1) / layer.floor_scale)
    return (q * (1 + layer.attn_scale * steps.log1p())[:, :, None, None]).to(q.dtype)


def use_our_experts(network: Any) -> None:
    """Run the model's experts with our code, which can spread them over ranks and balance their load."""
    modules = [module for module in network.modules() if is_experts(module)]
    if modules and not any(module.has_post_expert_norm for module in modules):
        network.set_experts_implementation(EXPERTS)
    if getattr(network.config, "output_router_logits", False):  # that loss would depend on the mesh
        network.config.output_router_logits = False
    for layer in network.modules():
        if type(layer).__name__ == "Llama4TextMoe":
            _adapt_llama4_moe(layer)
            network.config._experts_implementation = EXPERTS


def _adapt_llama4_moe(layer: Any) -> None:
    """Make Llama 4's experts, which lie outside transformers' experts interface, work like any others.

    transformers runs all of them on every token, and scales an expert's input by its score, not its output.
    """
    experts = layer.experts
    experts.has_gate, experts.is_transposed, experts.has_bias = True, True, False
    experts.peft_sees_transpose = True  # transformers' own module has no flags
    experts._apply_gate = MethodType(_llama4_gate, experts)
    replace_forward(experts, _llama4_experts)
    replace_forward(layer.router, nn.Linear.forward)
    replace_forward(layer, _llama4_moe)


def _llama4_moe(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    logits = layer.router(x)
    best, chosen = logits.topk(layer.top_k)
    return layer.shared_expert(x) + layer.experts(x, chosen, best.float().sigmoid().to(x.dtype)), logits


def _llama4_experts(experts: nn.Module, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """Run the experts on inputs scaled by their scores. Each choice of a token is sent as its own token."""
    scaled, single = (x.unsqueeze(1) * scores.unsqueeze(-1)).flatten(0, 1), chosen.reshape(-1, 1)
    outputs = run_experts(experts, scaled, single, torch.ones_like(single, dtype=x.dtype))
    return outputs.unflatten(0, chosen.shape).sum(1)


def _llama4_gate(experts: Any, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


AttentionInterface.register(ATTENTION, _attend)
ExpertsInterface.register(EXPERTS, run_experts)
