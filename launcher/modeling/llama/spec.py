"""The spec of the built-in decoder, and its conversion to and from transformers' Llama-like models."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.model import ModelConfig
from launcher.config.schema import Config
from launcher.modeling.hf.config import published_config
from launcher.modeling.llama.decoder import Decoder, DecoderShape
from launcher.modeling.llama.rope import complete_scaling
from launcher.modeling.pretrained import Leftovers, Pretrained
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import (
    HFExportSpec,
    ModelSpec,
    Region,
    meta_parameters,
    parameter_shapes,
    with_moe,
)
from launcher.parallel.plan import ParallelPlan

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_HF_KEYS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
}
RESIDUAL_LAYERS = ("o_proj", "down_proj")
_ROWS_PER_DRAW = 64
_VALUES_PER_THREAD = 2**18


def llama_spec(config: Config, vocab_size: int) -> ModelSpec:
    """Return the spec of the built-in decoder, in the shape of the `model` keys or else of `model.path`."""
    if config.model.path:
        return _pretrained_spec(config, vocab_size)
    shape = shape_from(config.model, vocab_size)
    return replace(decoder_spec(shape, config.seed), hf_export=_hf_export(shape, config.train.seq_len))


def shape_from(config: ModelConfig, vocab_size: int) -> DecoderShape:
    """Return the decoder's shape from the `model` keys, with defaults filled in and checked."""
    keys = {f.name: getattr(config, f.name, None) for f in fields(DecoderShape)} | {"vocab_size": vocab_size}
    given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    _complete_moe_keys(given)
    missing = [f"model.{key}" for key in ("dim", "layers", "heads", "ffn_dim") if key not in given]
    if missing:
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


def _complete_moe_keys(given: dict[str, Any]) -> None:
    if "experts" not in given:
        idle = sorted(given.keys() & {"active_experts", "expert_dim", "shared_experts"})
        if idle:
            raise UsageError(f"model.{idle[0]} has no effect without experts; add model.experts=8.")
        return
    width = given.get("expert_dim") or given.get("ffn_dim")
    if width:
        given.update(expert_dim=width, ffn_dim=width)
    given.setdefault("active_experts", min(2, given["experts"] - 1))
    if not 1 <= given["active_experts"] < given["experts"]:
        raise UsageError(
            f"A token must choose among the {given['experts']} of model.experts; raise that, or lower "
            "model.active_experts."
        )


def decoder_spec(shape: DecoderShape, seed: int) -> ModelSpec:
    with meta_parameters():
        network = Decoder(shape)
    units = {"KV heads": shape.kv_heads}
    if not shape.experts:
        units["feed-forward features"] = shape.ffn_dim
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
        tensor_units=units,
        stage=_stage,
    )
    weights = partial(initial_weights, shape, parameter_shapes(network), seed)
    attention_width = shape.layers * shape.heads * shape.head_dim
    spec = ModelSpec(network, plan, weights, shape.dim, attention_width, branches=False)
    return with_moe(spec, shape.active_experts)


def _stage(network: nn.Module, blocks: range, first: bool, last: bool) -> nn.Module:
    """Return a copy of the decoder that holds only one pipeline stage."""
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
    shape: DecoderShape, sizes: dict[str, tuple[int, ...]], seed: int, name: str, region: Region
) -> Tensor:
    """Return one region of a parameter's initial weights.

    Each block of rows has a generator of its own, so a rank draws little more than its shard.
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

    def fill(indices: range) -> None:
        for index in indices:
            generator = np.random.default_rng([seed, xxhash.xxh64_intdigest(name.encode()), draws[index]])
            generator.standard_normal(dtype=np.float32, out=values[index])

    # One core draws a billion values in about 15 s, during which the GPU would be idle.
    threads = max(1, min(torch.get_num_threads(), values.size // _VALUES_PER_THREAD))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, [range(first, len(draws), threads) for first in range(threads)]))
    depth = residual_divisor(shape) if name.removesuffix(".weight").endswith(RESIDUAL_LAYERS) else 1
    start = rows.start % _ROWS_PER_DRAW
    part = torch.from_numpy(values).flatten(0, 1)[start : start + rows.stop - rows.start, columns]
    return part.mul_(shape.init_std / depth)


def _pretrained_spec(config: Config, vocab_size: int) -> ModelSpec:
    model, seq_len = config.model, config.train.seq_len
    source = ModelFolder(model)
    settings = source.config(vocab_size)
    keys = _shape_keys(settings, seq_len)
    if model.experts:
        raise UsageError(f"{source.name} has no experts to load; leave out model.experts, or model.path.")
    for key, value in keys.items():
        given = getattr(model, key)
        if given not in (None, value) and not key.startswith(("rope_", "vocab_")):
            raise UsageError(
                f"model.{key} is {given}, and {value} in {source.name}; choose model=llama or model=hf, "
                "which take their shape from model.path."
            )
    shape = shape_from(replace(model, **keys), vocab_size)
    shape = replace(shape, out_bias=_has_all_biases(settings), padding_id=settings.pad_token_id)
    spec = decoder_spec(shape, config.seed)
    architectures = {"architectures": [f"{_CLASSES[settings.model_type]}ForCausalLM"]}
    hf_export = HFExportSpec(published_config(source, settings, seq_len) | architectures, _hf_name)
    if model.pretrained:
        weights = Pretrained(source, spec.network, spec.plan, _own_name, Leftovers(source), config.lora)
        spec = replace(spec, weights=weights, adapter=weights.continued_adapter)
        hf_export = replace(hf_export, passed_on=weights.passed_on)
    return replace(spec, source=source.identity(), hf_export=hf_export)


def _shape_keys(settings: Any, seq_len: int) -> dict[str, Any]:
    """Translate transformers' config into `model` keys. Refuse features that the decoder lacks."""
    kind = settings.model_type
    if kind not in _CLASSES:
        raise UsageError(f"The built-in decoder loads {', '.join(_CLASSES)}, and not {kind}; use model=hf.")
    if getattr(settings, "is_heterogeneous", False):
        raise _lacks(kind, "a per_layer_config")
    windowed = "sliding_attention" in (getattr(settings, "layer_types", None) or ["sliding_attention"])
    window = getattr(settings, "sliding_window", None) if windowed and kind != "llama" else None
    rope = {key: value for key, value in settings.rope_parameters.items() if key != "type"}
    if "attention_factor" in rope:  # which an export repeats for SGLang
        rope.pop("attn_factor", None)
    lacking = {
        f"the activation {settings.hidden_act}": settings.hidden_act != "silu",
        "biases in its feed-forward layers": getattr(settings, "mlp_bias", False),
        "attention dropout": settings.attention_dropout,
        f"a sliding window of {window}": window and window < seq_len,
        "attention that is not causal": not getattr(settings, "is_causal", True),
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ("default", "linear", "llama3", "yarn"),
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise _lacks(kind, feature)
    theta = rope.pop("rope_theta")
    keys = {ours: getattr(settings, theirs, None) for ours, theirs in _HF_KEYS.items()}
    return {
        **{key: value for key, value in keys.items() if value is not None},
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "qkv_bias": kind == "qwen2" or _has_all_biases(settings),
        "qk_norm": kind == "qwen3",
    }


def _lacks(kind: str, feature: str) -> UsageError:
    return UsageError(f"This {kind} model has {feature}, which the built-in decoder lacks; use model=hf.")


def _has_all_biases(settings: Any) -> bool:
    """Return True if all four attention projections have a bias. Mistral and Qwen2 ignore that key."""
    return settings.model_type in ("llama", "qwen3") and settings.attention_bias


def _hf_export(shape: DecoderShape, seq_len: int) -> HFExportSpec:
    """Describe the export of a decoder that has no `model.path`.

    It needs no transformers, and puts RoPE under the keys that both its versions 4 and 5 read.
    """
    kind = _model_type(shape)
    all_biased = shape.qk_norm and shape.qkv_bias
    config = {
        **{_HF_KEYS[key]: value for key, value in asdict(shape).items() if key in _HF_KEYS},
        "model_type": kind,
        "architectures": [f"{_CLASSES[kind]}ForCausalLM"],
        "hidden_act": "silu",
        "attention_bias": all_biased,
        "rope_theta": float(shape.rope_theta),
        "rope_scaling": shape.rope_scaling and complete_scaling(shape.rope_scaling),
        "max_position_embeddings": seq_len,
    }
    if kind == "mistral":
        config["sliding_window"] = None
    if shape.experts:
        routers = dict.fromkeys((torch.bfloat16, torch.float16), ("mlp.gate.weight",))
        config |= _moe_config(shape)
        return HFExportSpec(config, _hf_name, partial(_by_expert, shape), kept_in_fp32=routers)
    hf_export = HFExportSpec(config, _hf_name)
    return _with_zero_out_bias(hf_export) if all_biased else hf_export


def _moe_config(shape: DecoderShape) -> dict[str, Any]:
    """Return the keys that export an MoE decoder as GLM-4.5, the one architecture with all of our options."""
    return {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "attention_bias": shape.qkv_bias,
        "use_qk_norm": shape.qk_norm,
        "partial_rotary_factor": 1.0,
        "n_routed_experts": shape.experts,
        "num_experts_per_tok": shape.active_experts,
        "moe_intermediate_size": shape.expert_dim,
        "n_shared_experts": max(1, shape.shared_experts),
        "norm_topk_prob": shape.active_experts > 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_nextn_predict_layers": 0,
    }


def _by_expert(shape: DecoderShape, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Split a parameter into one matrix per expert. Add a zero shared expert if there is none."""
    module, _, kind = name.rpartition(".")
    if not module.endswith(".experts"):
        return {name: tensor}
    parts = {"down_proj": tensor}
    if kind == "gate_up_proj":
        parts = dict(zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1), strict=True))
    stored: dict[str, Tensor] = {}
    for part, matrices in parts.items():
        stored |= {f"{module}.{expert}.{part}.weight": matrix for expert, matrix in enumerate(matrices)}
        if not shape.shared_experts:
            stored[f"{module.removesuffix('experts')}shared_experts.{part}.weight"] = matrices[0] * 0
    return stored


def qwen2_as_llama(hf_export: HFExportSpec) -> HFExportSpec:
    """Export a Qwen2 as an equal Llama, so that transformers does not assume Qwen2's tokenizer.

    Any other model stays as it is, and so does one that Llama cannot express.
    """
    config = hf_export.config
    if config["model_type"] != "qwen2" or config.get("use_sliding_window"):
        return hf_export
    if config["hidden_size"] % config["num_attention_heads"]:
        return hf_export
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True}
    kept = {key: value for key, value in config.items() if "window" not in key and key != "layer_types"}
    return _with_zero_out_bias(replace(hf_export, config=kept | llama))


def _model_type(shape: DecoderShape) -> str:
    if shape.qk_norm:
        return "qwen3"
    if shape.qkv_bias:
        return "qwen2"
    if shape.dim % shape.heads:  # which transformers refuses in a Llama
        return "mistral"
    return "llama"


def _own_name(key: str) -> tuple[str, None]:
    return key.removeprefix("model."), None


def _hf_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _with_zero_out_bias(hf_export: HFExportSpec) -> HFExportSpec:
    """Add a zero bias to `o_proj`. Llama and Qwen3 have one on all four projections, or on none."""

    def tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
        stored = hf_export.tensors(name, tensor)
        if name.endswith("o_proj.weight"):
            stored[f"{name.removesuffix('weight')}bias"] = tensor.new_zeros(len(tensor))
        return stored

    return replace(hf_export, tensors=tensors)
