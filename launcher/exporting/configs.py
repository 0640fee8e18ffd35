"""Writing an export's config.json and generation_config.json, and adapting it to inference engines.

The tables follow the sources of vLLM 0.36, SGLang 1.0 and llama.cpp, whose loaders differ from transformers'.
"""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.exporting.folder import write_json
from launcher.generation.model import RAW_PROMPTS
from launcher.modeling.llama.rope import YARN_BETAS, yarn_amplitude
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import HFExportSpec, ModelSpec, canonical_names
from launcher.storage.files import read_json

log = logging.getLogger(__name__)

Json = dict[str, Any]

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")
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


def write_config(
    folder: Path, settings: Json, config: Config, tokenizer: Tokenizer | None, dtype: torch.dtype
) -> None:
    """Write config.json with the export's dtype and token ids, and copy any remote code."""
    name = str(dtype).removeprefix("torch.")
    dtypes, token_ids = {"dtype": name, "torch_dtype": name}, _other_token_ids(config, tokenizer)
    settings = settings | dtypes | token_ids
    if "text_config" in settings:  # each tower may name a dtype, and is then loaded in that
        for key, part in settings.items():
            if isinstance(part, dict) and part.keys() & dtypes:
                settings[key] = part | dtypes
        settings["text_config"] = settings["text_config"] | dtypes | token_ids
    write_json(folder / "config.json", settings)
    if config.model.trust_remote_code:
        for file in ModelFolder(config.model).folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)


def untied(settings: Json) -> Json:
    """Return a config.json whose head is not tied to the embedding."""
    settings = settings | {"tie_word_embeddings": False}
    if "text_config" in settings:
        settings["text_config"] = untied(settings["text_config"])
    return settings


def write_generation_config(
    folder: Path, settings: Json, config: Config, tokenizer: Tokenizer | None, *, is_chat: bool
) -> None:
    """Write generation_config.json with the run's stop tokens. `settings` is the model's config.json."""
    generation = _source_generation_config(config, settings) if config.model.path else {}
    own = _other_token_ids(config, tokenizer)
    if own:  # the source's token ids mean nothing to another tokenizer
        kept = [key for key in generation if not (key.endswith("_token_id") or key in _LISTS_OF_IDS)]
        generation = {key: generation[key] for key in kept} | own
    if tokenizer:
        stops = generation.get("eos_token_id")
        if not isinstance(stops, list):
            stops = [stops]
        stops = [token for token in dict.fromkeys([*stops, *tokenizer.stop_ids]) if token is not None]
        generation["eos_token_id"] = stops or None
    generation.pop(RAW_PROMPTS, None)
    if tokenizer and not is_chat:  # the tokenizer may have a chat template that the run never used
        generation[RAW_PROMPTS] = True
    write_json(folder / "generation_config.json", generation)


def _other_token_ids(config: Config, tokenizer: Tokenizer | None) -> Json:
    """Return the BOS and EOS ids of the run's tokenizer, or {} if it is the model's own."""
    if tokenizer is None or (config.model.path and config.data.tokenizer in (None, config.model.path)):
        return {}
    return {"bos_token_id": next(iter(tokenizer.bos_ids), None), "eos_token_id": tokenizer.eos_id}


def _source_generation_config(config: Config, settings: Json) -> Json:
    from transformers import GenerationConfig

    source, overrides = ModelFolder(config.model), config.model.overrides
    settings = settings.get("text_config", {}) | settings
    generation = {key: settings[key] for key in _TOKEN_IDS if key in settings}
    if (generation.get("pad_token_id") or 0) < 0:  # an embedding takes that, and generation does not
        del generation["pad_token_id"]
    file = source.file("generation_config.json")
    if file:
        generation |= read_json(file)
    else:  # older models have such settings in config.json
        known = GenerationConfig().to_dict().keys() - {"transformers_version", *_TOKEN_IDS}
        generation |= {key: value for key, value in source.stated.items() if key in known}
    generation.pop("_from_model_config", None)  # or transformers would derive it anew from config.json
    return generation | {key: overrides[key] for key in _TOKEN_IDS if key in overrides}


def adapt_to_engines(hf_export: HFExportSpec, spec: ModelSpec, rope_scaling: Json | None) -> HFExportSpec:
    """Return an equal export that vLLM, SGLang and llama.cpp read correctly, and warn where none can be.

    `rope_scaling` is the one that the run set, if any.
    """
    model_type = hf_export.config["model_type"]
    is_untied = hf_export.config.get("tie_word_embeddings") is False
    if is_untied and model_type in _HEAD_IS_IGNORED:
        log.warning(
            "This export's head is not tied to its embedding. For a %s, these programs cannot load such a "
            "head, and may give wrong results: %s. Serve it with another, such as transformers.",
            *(model_type, ", ".join(_HEAD_IS_IGNORED[model_type])),
        )
    if not is_untied and model_type in _TIE_IS_IGNORED:
        hf_export = _with_separate_head(hf_export, spec)
    if rope_scaling:
        ignored = _ignored_by_llama_cpp(rope_scaling, model_type)
        if ignored:
            log.warning("llama.cpp would give wrong results for this export, since it ignores %s.", ignored)
        hf_export = replace(hf_export, config=_with_attn_factor(hf_export.config))
    return hf_export


def _with_separate_head(hf_export: HFExportSpec, spec: ModelSpec) -> HFExportSpec:
    """Store a copy of a tied embedding as the head. A model that is not tied stays as it is."""
    head = f"{spec.plan.head}.weight"
    embedding = canonical_names(spec.network).get(head, head)
    if embedding == head:
        return hf_export

    def tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
        stored = hf_export.tensors(name, tensor)
        if name == hf_export.name(embedding):
            stored |= hf_export.tensors(hf_export.name(head), tensor.clone())
        return stored

    return replace(hf_export, config=untied(hf_export.config), tensors=tensors)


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
