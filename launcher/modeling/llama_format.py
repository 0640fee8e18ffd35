"""The built-in decoder as transformers knows it: a Llama, Mistral, Qwen2 or Qwen3."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.modeling.decoder import DecoderShape
from launcher.modeling.hf_config import published_config
from launcher.modeling.leftovers import Leftovers
from launcher.modeling.llama import decoder_spec, shape_from
from launcher.modeling.pretrained import Pretrained
from launcher.modeling.rope import complete_scaling
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec, Publication
from launcher.modeling.subclass import subclass_spec

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_NAMES = {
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


def llama_spec(config: Config, vocab_size: int) -> ModelSpec:
    """In the shape of the config's keys, or of `model.path` and with its weights."""
    if config.model.path:
        spec, shape = _published_spec(config, vocab_size)
    else:
        shape = shape_from(config.model, vocab_size)
        spec = replace(
            decoder_spec(shape, config.seed), publication=_publication(shape, config.train.seq_len)
        )
    return subclass_spec(spec, shape, config) if config.model.target else spec


def _published_spec(config: Config, vocab_size: int) -> tuple[ModelSpec, DecoderShape]:
    model, seq_len = config.model, config.train.seq_len
    source = ModelFolder(model)
    settings = source.config(vocab_size)
    keys = _shape_keys(settings, seq_len)
    if model.experts:
        raise UsageError(f"{source.name} has no experts to load; leave out model.experts, or model.path.")
    for key, value in keys.items():
        if (given := getattr(model, key)) not in (None, value) and not key.startswith(("rope_", "vocab_")):
            raise UsageError(
                f"model.{key} is {given}, and {value} in {source.name}; choose model=llama or model=hf, "
                "which take their shape from model.path."
            )
    shape = shape_from(replace(model, **keys), vocab_size)
    shape = replace(shape, out_bias=_has_all_biases(settings), padding_id=settings.pad_token_id)
    spec = decoder_spec(shape, config.seed)
    architectures = {"architectures": [f"{_CLASSES[settings.model_type]}ForCausalLM"]}
    publication = Publication(published_config(source, settings, seq_len) | architectures, _published_name)
    if model.pretrained:
        merges = not config.lora.trains_adapter
        weights = Pretrained(
            source, spec.network, spec.plan, _own_name, Leftovers(source), merges_adapter=merges
        )
        spec = replace(spec, weights=weights, adapter=weights.continued_adapter)
        publication = replace(publication, passed_on=weights.passed_on)
    return replace(spec, identity=source.identity(), publication=publication), shape


def _shape_keys(settings: Any, seq_len: int) -> dict[str, Any]:
    kind = settings.model_type
    if kind not in _CLASSES:
        raise UsageError(f"The built-in decoder loads {', '.join(_CLASSES)}, and not {kind}; use model=hf.")
    if getattr(settings, "is_heterogeneous", False):
        raise UsageError(
            f"This {kind} model has a per_layer_config, which the built-in decoder lacks; use model=hf."
        )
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
    if feature := next(filter(lacking.get, lacking), None):
        raise UsageError(f"This {kind} model has {feature}, which the built-in decoder lacks; use model=hf.")
    theta = rope.pop("rope_theta")
    return {
        **{
            ours: value
            for ours, name in _NAMES.items()
            if (value := getattr(settings, name, None)) is not None
        },
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "qkv_bias": kind == "qwen2" or _has_all_biases(settings),
        "qk_norm": kind == "qwen3",
    }


def _has_all_biases(settings: Any) -> bool:
    """On the four projections of attention. Mistral and Qwen2 pass over the key."""
    return settings.model_type in ("llama", "qwen3") and settings.attention_bias


def _publication(shape: DecoderShape, seq_len: int) -> Publication:
    """Written without transformers, and with RoPE under the keys that both its versions 4 and 5 read."""
    kind = _model_type(shape)
    all_biased = shape.qk_norm and shape.qkv_bias
    config = {
        **{_NAMES[key]: value for key, value in asdict(shape).items() if key in _NAMES},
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
        config |= _mixture_config(shape)
        return Publication(config, _published_name, partial(_by_expert, shape), kept_in_fp32=routers)
    publication = Publication(config, _published_name)
    return _with_zero_out_bias(publication) if all_biased else publication


def _mixture_config(shape: DecoderShape) -> dict[str, Any]:
    """GLM-4.5's architecture is the one that has every option of ours."""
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
    """The files have a matrix for each expert, and always a shared expert: ours, or one of zeros."""
    stack, _, kind = name.rpartition(".")
    if not stack.endswith(".experts"):
        return {name: tensor}
    parts = {"down_proj": tensor}
    if kind == "gate_up_proj":
        parts = dict(zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=1), strict=True))
    stored: dict[str, Tensor] = {}
    for part, matrices in parts.items():
        stored |= {f"{stack}.{expert}.{part}.weight": matrix for expert, matrix in enumerate(matrices)}
        if not shape.shared_experts:
            stored[f"{stack.removesuffix('experts')}shared_experts.{part}.weight"] = matrices[0] * 0
    return stored


def qwen2_as_llama(publication: Publication) -> Publication:
    """The same model for a tokenizer that is not Qwen2's, which transformers would take for one.

    Any other model stays as it is, and so does one that Llama cannot express.
    """
    config = publication.config
    if config["model_type"] != "qwen2" or config.get("use_sliding_window"):
        return publication
    if config["hidden_size"] % config["num_attention_heads"]:
        return publication
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True}
    kept = {key: value for key, value in config.items() if "window" not in key and key != "layer_types"}
    return _with_zero_out_bias(replace(publication, config=kept | llama))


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


def _published_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _with_zero_out_bias(publication: Publication) -> Publication:
    """Llama and Qwen3 have a bias on all four projections of attention, or on none."""

    def tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
        stored = publication.tensors(name, tensor)
        if name.endswith("o_proj.weight"):
            stored[f"{name.removesuffix('weight')}bias"] = tensor.new_zeros(len(tensor))
        return stored

    return replace(publication, tensors=tensors)
