"""An export's config.json and generation_config.json."""

import shutil
from pathlib import Path
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.inference.files import read_json, write_json
from launcher.modeling.source import ModelFolder

Json = dict[str, Any]

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


def write_config(
    folder: Path, settings: Json, config: Config, tokenizer: Tokenizer | None, dtype: torch.dtype
) -> None:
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
    settings = settings | {"tie_word_embeddings": False}
    if "text_config" in settings:
        settings["text_config"] = untied(settings["text_config"])
    return settings


def write_generation_config(
    folder: Path, settings: Json, config: Config, tokenizer: Tokenizer | None
) -> None:
    """`settings` is the model's config.json."""
    generation = _of_source(config, settings) if config.model.path else {}
    if own := _other_token_ids(config, tokenizer):
        generation = {key: value for key, value in generation.items() if not _names_tokens(key)} | own
    if tokenizer:
        stops = generation.get("eos_token_id")
        if not isinstance(stops, list):
            stops = [stops]
        stops = [token for token in dict.fromkeys([*stops, *tokenizer.stop_ids]) if token is not None]
        generation["eos_token_id"] = stops or None
    write_json(folder / "generation_config.json", generation)


def _other_token_ids(config: Config, tokenizer: Tokenizer | None) -> Json:
    """Empty where the tokenizer is the model's own, whose ids still hold."""
    if tokenizer is None or (config.model.path and config.data.tokenizer in (None, config.model.path)):
        return {}
    return {"bos_token_id": next(iter(tokenizer.bos_ids), None), "eos_token_id": tokenizer.eos_id}


def _of_source(config: Config, settings: Json) -> Json:
    from transformers import GenerationConfig

    source, overrides = ModelFolder(config.model), config.model.overrides
    settings = settings.get("text_config", {}) | settings
    generation = {key: settings[key] for key in _TOKEN_IDS if key in settings}
    if (generation.get("pad_token_id") or 0) < 0:  # an embedding takes that, and generation does not
        del generation["pad_token_id"]
    if file := source.file("generation_config.json"):
        generation |= read_json(file)
    else:  # older models have such settings in config.json
        known = GenerationConfig().to_dict().keys() - {"transformers_version", *_TOKEN_IDS}
        generation |= {key: value for key, value in source.stated.items() if key in known}
    generation.pop("_from_model_config", None)  # or transformers would derive it anew from config.json
    return generation | {key: overrides[key] for key in _TOKEN_IDS if key in overrides}


def _names_tokens(key: str) -> bool:
    return key.endswith("_token_id") or key in _LISTS_OF_IDS
