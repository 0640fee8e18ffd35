"""What a model's folder says about its tokenizer in files that AutoTokenizer does not read.

AutoProcessor has its own places for the chat template, and `generate` takes its stop tokens from
generation_config.json or config.json.
"""

import json
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError

_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
# Of every file that bears on a tokenizer, in this module or in AutoTokenizer.
FILE_PATTERNS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "tekken.json"),
    *("vocab*", "merges*", "*.model", "*.tiktoken", "config.json", "generation_config.json"),
    *_PROCESSOR_CONFIGS,
)

_USUAL_END_TOKENS = ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>")


def processor_template(folder: Path, *, tokenizer_has_one: bool) -> str | None:
    """Return the chat template that AutoProcessor has and AutoTokenizer misses, if it is the one to use.

    A model with a processor is loaded through that, so its template wins over the tokenizer's.
    """
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_CONFIGS)
    if tokenizer_has_one and not has_processor:
        return None
    in_config = _read(folder / "processor_config.json").get("chat_template")
    return in_config or _read(folder / "chat_template.json").get("chat_template")


def stop_ids(folder: Path) -> list[int]:
    """Return the ids at which transformers' `generate` stops."""
    return _end_ids(_read(folder / "generation_config.json")) or _end_ids(_read(folder / "config.json"))


def find_end_token(folder: Path, tokenizer: Any) -> str | None:
    """Return the end token of a tokenizer of transformers that names none, as a bare tokenizer.json does.

    It is the model's, or else the only added token with one of the usual names.
    """
    added = {token_id: text for text, token_id in tokenizer.get_added_vocab().items()}
    for token_id in (*_end_ids(_read(folder / "config.json")), *stop_ids(folder)):
        if token_id in added:  # a config that was left at its class's default may name an ordinary token
            return added[token_id]
    usual = [text for text in _USUAL_END_TOKENS if text in added.values()]
    return usual[0] if len(usual) == 1 else None


def as_ids(stated: int | list[int] | None) -> list[int]:
    """Return the value of an `eos_token_id` field as a list."""
    if stated is None:
        return []
    return list(stated) if isinstance(stated, list) else [stated]


def _end_ids(config: dict[str, Any]) -> list[int]:
    text_config = config.get("text_config") or {}
    return as_ids(config.get("eos_token_id")) or as_ids(text_config.get("eos_token_id"))


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Fix it, or download it again.") from None
