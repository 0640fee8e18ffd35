"""Tiny multimodal models, and others whose config or projections need more than a Llama's."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from launcher.data.tokenize.tokenizer import ByteTokenizer
from tests.models.hybrids import HYBRIDS
from tests.models.zoo import COMMON, EXACT, GATED, VOCAB, WINDOWED, load, perturb, save_model

SHARING = {
    **{**GATED, **WINDOWED, "num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2},
    **{"num_kv_shared_layers": 2, "pad_token_id": 257, "final_logit_softcapping": 3.0},
    **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
}
GEMMA4 = {**GATED, **WINDOWED, "global_head_dim": 8, "hidden_size_per_layer_input": 0}
TEXT_ONLY = {
    "gemma4_text": {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "deepseek_v2": {**EXACT["deepseek_v3"], "q_lora_rank": None},
    "glm4": {**GATED, "head_dim": 8},
    **{kind: HYBRIDS[kind] for kind in ("mamba2", "falcon_h1", "gpt_oss")},
}

EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {**EYES, "image_size": 28, "patch_size": 14}
MULTIMODAL = {
    "gemma3": {"text_config": EXACT["gemma3_text"], "vision_config": PATCHES, "mm_tokens_per_image": 4},
    "gemma3n": {
        "text_config": {**SHARING, "laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
        "vision_config": {"hidden_size": 16},
        "audio_config": {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2},
    },
    "gemma4": {
        "text_config": {
            **{**SHARING, "global_head_dim": 8, "use_bidirectional_attention": "vision"},
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
        },
        "vision_config": {**EYES, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
    "qwen3_5": {
        "text_config": HYBRIDS["qwen3_5_text"],
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2},
    },
    "mistral3": {
        "text_config": {**GATED, "model_type": "mistral", "head_dim": 8, "sliding_window": None},
        "vision_config": {**PATCHES, "model_type": "pixtral", "head_dim": 8},
    },
    "llama4": {
        "text_config": HYBRIDS["llama4_text"],
        "vision_config": {**PATCHES, "vision_output_dim": 16, "projector_input_dim": 16}
        | {"projector_output_dim": 16},
    },
}


@contextmanager
def without_timm():
    """Gemma 3n's vision tower comes from that package. Text never reaches the Linear in its place."""
    from_config = AutoModel.from_config

    def build(config, **options):
        if config.model_type == "gemma3n_vision":
            return torch.nn.Linear(2, 2)
        return from_config(config, **options)

    with patch.object(AutoModel, "from_config", build):
        yield


def save_family(folder, kind):
    if kind not in MULTIMODAL:
        return save_model(folder, kind, **TEXT_ONLY.get(kind, {}))
    torch.manual_seed(0)
    settings = {key: dict(x) if isinstance(x, dict) else x for key, x in MULTIMODAL[kind].items()}
    settings["text_config"] = COMMON | settings["text_config"]
    with without_timm():
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **settings))
    perturb(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    ByteTokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return str(folder)


def load_whole(folder):
    if not hasattr(AutoConfig.from_pretrained(folder), "text_config"):
        return load(folder, experts_implementation="eager")
    with without_timm():
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
    assert not any(report.values()), report
    return model
