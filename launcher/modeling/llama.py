"""The spec of the built-in decoder: its shape from the config, its first weights, its parallel plan."""

import copy
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.model import ModelConfig
from launcher.modeling.decoder import Decoder, DecoderShape
from launcher.modeling.spec import ModelSpec, Region, meta_parameters, with_mixture
from launcher.parallel.plan import ParallelPlan

RESIDUAL_LAYERS = ("o_proj", "down_proj")
_ROWS_PER_DRAW = 64


def shape_from(config: ModelConfig, vocab_size: int) -> DecoderShape:
    keys = {f.name: getattr(config, f.name, None) for f in fields(DecoderShape)} | {"vocab_size": vocab_size}
    given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    _complete_mixture(given)
    if missing := [f"model.{key}" for key in ("dim", "layers", "heads", "ffn_dim") if key not in given]:
        raise UsageError(f"The decoder has no shape; set {', '.join(missing)}, or model.path.")
    if "head_dim" not in given and given["dim"] % given["heads"]:
        raise UsageError(
            f"model.heads={given['heads']} does not divide model.dim={given['dim']}; "
            "change one, or set model.head_dim."
        )
    derived = {"kv_heads": given["heads"], "head_dim": given["dim"] // given["heads"]}
    shape = DecoderShape(**{**derived, **given})
    if shape.heads % shape.kv_heads:
        raise UsageError(f"model.kv_heads={shape.kv_heads} does not divide model.heads={shape.heads}.")
    if shape.head_dim % 2:
        raise UsageError(
            f"Rotary embeddings need an even head size, not {shape.head_dim}; set model.head_dim."
        )
    return shape


def _complete_mixture(given: dict[str, Any]) -> None:
    if "experts" not in given:
        if idle := sorted(given.keys() & {"active_experts", "expert_dim", "shared_experts"}):
            raise UsageError(f"model.{idle[0]} has no effect without experts; add model.experts=8.")
        return
    if width := given.get("expert_dim") or given.get("ffn_dim"):
        given.update(expert_dim=width, ffn_dim=width)
    if given.setdefault("active_experts", min(2, given["experts"] - 1)) not in range(1, given["experts"]):
        raise UsageError(
            f"A token must choose among the {given['experts']} of model.experts; raise that, or lower "
            "model.active_experts."
        )


def decoder_spec(shape: DecoderShape, seed: int) -> ModelSpec:
    with meta_parameters():
        network = Decoder(shape)
    sizes = {name: parameter.shape for name, parameter in network.named_parameters()}
    plan = ParallelPlan(
        blocks="layers",
        embedding="embed_tokens",
        head="lm_head",
        tensor={
            "self_attn.q_proj": "colwise",
            "self_attn.k_proj": "colwise",
            "self_attn.v_proj": "colwise",
            "self_attn.o_proj": "rowwise",
            "mlp.gate_proj": "colwise",
            "mlp.up_proj": "colwise",
            "mlp.down_proj": "rowwise",
        },
        tensor_units={"KV heads": shape.kv_heads, "feed-forward features": shape.ffn_dim},
        stage=_stage,
    )
    weights = partial(initial_weights, shape, sizes, seed)
    spec = ModelSpec(
        network, plan, weights, shape.dim, shape.layers * shape.heads * shape.head_dim, branches=False
    )
    if shape.experts:
        spec = replace(spec, plan=replace(plan, tensor_units={"KV heads": shape.kv_heads}))
    return with_mixture(spec, shape.active_experts)


def _stage(network: nn.Module, blocks: range, first: bool, last: bool) -> nn.Module:
    stage = copy.deepcopy(network, {id(buffer): buffer for buffer in network.buffers()})
    assert isinstance(stage, Decoder)
    stage.layers = nn.ModuleDict({str(index): stage.layers[str(index)] for index in blocks})
    if not first:
        stage.embed_tokens = nn.Identity()
    if not last:
        stage.norm = nn.Identity()
        del stage.lm_head
    return stage


def initial_weights(
    shape: DecoderShape, sizes: dict[str, torch.Size], seed: int, name: str, region: Region
) -> Tensor:
    """Return one region of a parameter's initial weights.

    Each run of rows has a generator of its own, so a rank draws little more than its part.
    """
    if len(region) == 1:
        return torch.full(sizes[name], 0.0 if name.endswith("bias") else 1.0)[region]
    if len(region) == 3:  # each expert is a matrix of its own
        experts = range(region[0].start, region[0].stop)
        return torch.stack([_draw(shape, sizes[name][2], seed, f"{e}/{name}", region[1:]) for e in experts])
    return _draw(shape, sizes[name][1], seed, name, region)


def residual_divisor(shape: DecoderShape) -> float:
    """Return by how much the layers that write to the residual stream start smaller than the others."""
    return (2 * shape.layers) ** 0.5


def _draw(shape: DecoderShape, width: int, seed: int, name: str, region: Region) -> Tensor:
    rows, columns = region
    draws = range(rows.start // _ROWS_PER_DRAW, -(-rows.stop // _ROWS_PER_DRAW))
    values = np.empty((len(draws), _ROWS_PER_DRAW, width), dtype=np.float32)
    for draw, out in zip(draws, values, strict=True):
        generator = np.random.default_rng([seed, xxhash.xxh64_intdigest(name.encode()), draw])
        generator.standard_normal(dtype=np.float32, out=out)
    depth = residual_divisor(shape) if name.removesuffix(".weight").endswith(RESIDUAL_LAYERS) else 1
    start = rows.start % _ROWS_PER_DRAW
    part = torch.from_numpy(values).flatten(0, 1)[start : start + rows.stop - rows.start, columns]
    return part.mul_(shape.init_std / depth)
