"""Small random models of each kind, with the head sizes and alignment that real GPU kernels need."""

from pathlib import Path
from typing import Any

BUILT_IN = {
    "dense": "model.ffn_dim=256 model.qk_norm=true",
    "moe": "model.experts=8 model.active_experts=2 model.expert_dim=64 model.shared_experts=1",
}
_BUILT_IN_SHAPE = "model.dim=128 model.heads=4 model.kv_heads=2 model.head_dim=64 model.vocab_size=258"

_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = {"head_dim": 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# A model repeats its `layer_types` up to its depth.
_WINDOWED = {**_HEADS, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
TRANSFORMERS: dict[str, dict[str, Any]] = {
    "llama": _HEADS,
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 64},
    "qwen3_moe": {**_HEADS, **_EXPERTS, "num_experts": 8, "norm_topk_prob": True},
    "gpt_oss": {**_WINDOWED, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    "deepseek_v3": {
        **{**_EXPERTS, "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64},
    },
    "llama4_text": {
        **{**_HEADS, "num_local_experts": 8, "intermediate_size": 64, "intermediate_size_mlp": 256},
        "attention_chunk_size": 24,
    },
    "qwen3_5_text": {
        **{**_HEADS, **_HYBRID, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]},
    },
    "granitemoehybrid": {
        **{**_HYBRID, "num_local_experts": 0, "shared_intermediate_size": 256, "attention_multiplier": 0.125},
        **{"mamba_n_heads": 8, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_chunk_size": 64},
    },
}


def model_overrides(kind: str, layers: int, folder: Path) -> list[str]:
    """Return the overrides that select a model. A transformers model is first saved in `folder`."""
    if kind in BUILT_IN:
        return f"{_BUILT_IN_SHAPE} {BUILT_IN[kind]} model.layers={layers} model.init_std=0.05".split()

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    from launcher.data.tokenize.tokenizer import ByteTokenizer

    tokens = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    settings = _SHAPE | TRANSFORMERS[kind] | tokens | {"num_hidden_layers": layers, "initializer_range": 0.05}
    if "layer_types" in settings:
        settings["layer_types"] = (settings["layer_types"] * layers)[:layers]
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    for name, parameter in model.named_parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.02)  # values of 0 or 1 could hide a fault
        if name.endswith("A_log"):
            # A recurrence starts with a fast decay, which would hide a leak between documents, and whose own
            # gradient is mostly rounding.
            parameter.data.sub_(4)
    model.save_pretrained(folder)
    ByteTokenizer().save_pretrained(folder)
    return ["model=hf", f"model.path={folder}"]


def save_teacher(folder: Path) -> Path:
    """Save a teacher for any of these models. It has experts, and a layer more."""
    model_overrides("qwen3_moe", 3, folder)
    return folder
