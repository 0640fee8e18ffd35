"""Tiny random models of many architectures, and plain transformers on them as the reference."""

import re

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.data.sequences import IGNORE
from launcher.data.tokenize.tokenizer import ByteTokenizer

transformers.logging.disable_progress_bar()

VOCAB = 258
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOWED = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

EXACT = {
    "llama": {**GATED, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 16}},
    "qwen2": {**GATED, "tie_word_embeddings": True},
    "qwen3": {**GATED, "head_dim": 16},
    "mistral": {**GATED, "sliding_window": 6},
    "gemma2": {**GATED, **WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GATED, **WINDOWED},
    "phi3": GATED,
    "gpt2": {
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "olmo2": GATED,
    "granite": {**GATED, "logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "cohere": {**GATED, "logit_scale": 0.5},
    "mixtral": {**GATED, "num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **EXPERTS,
        **{"intermediate_size": 48, "num_key_value_heads": 4, "first_k_dense_replace": 1},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
}


def perturb(model):
    """Leave no weight at zero or one, and keep fp32's rounding well below the 1e-5 that the tests allow.

    Gemma 3n and 4 do not scale their attention, and norm each branch's output. With those norms near one,
    transformers' own fp32 gradients are up to 1.5e-5 from its fp64 ones, so the processor decides a test.
    """
    amplifies = model.config.model_type.startswith(("gemma3n", "gemma4"))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
        if amplifies and re.search(r"\.(q_norm|post_\w*norm\w*)\.weight$", name):
            tensor.mul_(0.25)


def save_model(folder, kind, seed=0, **settings):
    """Perturbed, in shards, and with a tokenizer."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{**COMMON, **EXACT.get(kind, {}), **settings})
    model = AutoModelForCausalLM.from_config(config)
    perturb(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    ByteTokenizer().save_pretrained(folder)
    return str(folder)


def load(folder, **overrides):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **overrides
    )
    assert not any(report.values()), report
    return model


def resized(model, vocab_size):
    """transformers draws each new row at 3e-5 standard deviations from the mean. This takes that away."""
    old = model.config.vocab_size
    model.resize_token_embeddings(vocab_size)
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        mean = table[:old].mean(0)
        assert (table[old:] - mean).abs().max() < 1e-3 * table.std()
        table[old:] = mean
    return model


def loss_of_each_document_alone(model, rows):
    total = 0
    for tokens, labels, positions in zip(rows.tokens, rows.labels, rows.positions, strict=True):
        cuts = np.flatnonzero(positions == 0)[1:]
        for document, targets in zip(np.split(tokens, cuts), np.split(labels, cuts), strict=True):
            logits = model(torch.from_numpy(document)[None], use_cache=False).logits[0]
            total = total + F.cross_entropy(logits, torch.from_numpy(targets), reduction="sum")
    return total / (rows.labels != IGNORE).sum()
