"""Adapting an export to the loaders of vLLM, SGLang and llama.cpp, where they differ from transformers'.

The tables follow the sources of vLLM 0.36, SGLang 1.0 and llama.cpp.
"""

import logging
from dataclasses import replace
from typing import Any

from torch import Tensor

from launcher.inference.configs import Json, untied
from launcher.modeling.rope import YARN_BETAS, yarn_amplitude
from launcher.modeling.spec import ModelSpec, Publication, canonical_names

log = logging.getLogger(__name__)

# Model types for which at least one engine builds a separate head, whatever `tie_word_embeddings` says.
_TIE_IS_IGNORED = {
    *("afmoe", "arcee", "dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_neox", "gpt_oss", "kimi_linear", "longcat_flash", "mellum", "mimo_v2_flash", "minimax_m2"),
    *("mixtral", "nemotron_h", "olmo2", "olmo3", "olmoe", "persimmon", "phi", "qwen2_moe", "qwen3_moe"),
    *("qwen3_next", "stablelm"),
}
# Model types for which these engines never load a separate head.
_HEAD_IS_IGNORED = {
    "cohere": ("vLLM", "SGLang", "llama.cpp"),
    "cohere2": ("vLLM", "SGLang", "llama.cpp"),
    "gemma": ("SGLang", "llama.cpp"),
    "gemma2": ("vLLM", "SGLang", "llama.cpp"),
    "gemma3": ("SGLang",),
    "gemma3_text": ("SGLang",),
    "gemma3n": ("vLLM", "SGLang"),
    "gemma3n_text": ("vLLM", "SGLang"),
    "gpt2": ("SGLang",),
    "gpt_bigcode": ("SGLang",),
    "lfm2": ("vLLM",),
    "lfm2_moe": ("vLLM",),
    "zamba2": ("vLLM",),
}
# Model types for which llama.cpp's converter applies Llama 3's RoPE scaling.
_LLAMA3_ROPE_IS_CONVERTED = {"llama", "mistral", "mixtral"}


def adapt_to_engines(publication: Publication, spec: ModelSpec, rope_scaling: Json | None) -> Publication:
    """Return an equal model that the engines read correctly, and warn of what no export can tell them.

    `rope_scaling` is the one that the run set, if any.
    """
    model_type = publication.config["model_type"]
    is_untied = publication.config.get("tie_word_embeddings") is False
    if is_untied and model_type in _HEAD_IS_IGNORED:
        log.warning(
            "This export's head is not tied to its embedding. For a %s, these programs cannot load such a "
            "head, and may give wrong results: %s. Serve it with another, such as transformers.",
            *(model_type, ", ".join(_HEAD_IS_IGNORED[model_type])),
        )
    if not is_untied and model_type in _TIE_IS_IGNORED:
        publication = _with_separate_head(publication, spec)
    if rope_scaling:
        if ignored := _ignored_by_llama_cpp(rope_scaling, model_type):
            log.warning("llama.cpp would give wrong results for this export, since it ignores %s.", ignored)
        publication = replace(publication, config=_with_attn_factor(publication.config))
    return publication


def _with_separate_head(publication: Publication, spec: ModelSpec) -> Publication:
    """Store a copy of a tied embedding as the head. A model that is not tied stays as it is."""
    head = f"{spec.plan.head}.weight"
    embedding = canonical_names(spec.network).get(head, head)
    if embedding == head:
        return publication

    def tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
        stored = publication.tensors(name, tensor)
        if name == publication.name(embedding):
            stored |= publication.tensors(publication.name(head), tensor.clone())
        return stored

    return replace(publication, config=untied(publication.config), tensors=tensors)


def _with_attn_factor(settings: Any) -> Any:
    """Repeat each `attention_factor` of YaRN as `attn_factor`, which SGLang reads in its place.

    The first replaces YaRN's default amplitude, and the second multiplies it.
    """
    if not isinstance(settings, dict):
        return settings
    if settings.get("rope_type") == "yarn" and settings.get("attention_factor"):
        return settings | {"attn_factor": settings["attention_factor"] / yarn_amplitude(settings["factor"])}
    return {key: _with_attn_factor(value) for key, value in settings.items()}


def _ignored_by_llama_cpp(scaling: Json, model_type: str) -> str | None:
    if scaling["rope_type"] == "llama3" and model_type not in _LLAMA3_ROPE_IS_CONVERTED:
        return f"llama3 RoPE scaling in a {model_type}"
    if scaling["rope_type"] != "yarn":
        return None
    defaults = YARN_BETAS | {"attention_factor": yarn_amplitude(scaling["factor"])}
    changed = [key for key, default in defaults.items() if scaling.get(key, default) != default]
    return f"YaRN's {' and '.join(changed)}" if changed else None
