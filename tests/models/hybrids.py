"""Tiny models whose tokens meet by more than plain attention."""

from tests.models.zoo import GATED, save_model

# Six value heads in three groups: two ranks divide only the former, and four ranks neither.
DELTA = {
    **{**GATED, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 4},
}
MAMBA = {**GATED, "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MROPE = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}

WITH_EXPERTS = {
    "qwen3_next": {**DELTA, **ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 12},
    "nemotron_h": {
        **{**GATED, **ROUTED, "head_dim": 8, "num_hidden_layers": 4, "hybrid_override_pattern": "ME*-"},
        **{"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 3, "ssm_state_size": 4, "chunk_size": 8},
        **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 12},
    },
    "granitemoehybrid": {
        **{**MAMBA, **LOCAL, "shared_intermediate_size": 12, "logits_scaling": 2.0},
        **{"layer_types": ["linear_attention", "full_attention"], "attention_multiplier": 0.3},
    },
    "lfm2_moe": {
        **{**GATED, **ROUTED, "num_experts": 4, "num_dense_layers": 1},
        "layer_types": ["conv", "full_attention"],
    },
    "gpt_oss": {**GATED, **LOCAL, "head_dim": 8, "sliding_window": 5, "num_attention_heads": 6},
    "llama4_text": {
        **{**GATED, **LOCAL, "head_dim": 8, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]},
        **{"attention_chunk_size": 7, "floor_scale": 3, "attn_scale": 0.5},
    },
}
DENSE = {
    "qwen3_5_text": {**DELTA, "rope_parameters": MROPE},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 32, "lm_head_multiplier": 0.5, "ssm_out_multiplier": 0.7},
    "lfm2": {**GATED, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
}
HYBRIDS = WITH_EXPERTS | DENSE


def save_hybrids(root, kinds=HYBRIDS):
    return {kind: save_model(root / kind, kind, **HYBRIDS[kind]) for kind in kinds}


def case_of(kind, overrides):
    """For `test_parity`, with any experts spread over two ranks."""
    experts = " mesh.ep=2 moe.balance=none" if kind in WITH_EXPERTS else ""
    return f"{kind} model=hf {overrides}{experts}"
