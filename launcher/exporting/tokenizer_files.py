"""Writing an export's tokenizer so that transformers 4 and 5 and llama.cpp all read it alike.

transformers 5 saves a tokenizer for itself alone: it leaves out files and settings that the source had, and
names classes and keys that version 4 does not know.
"""

import json
import logging
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import Unavailable, UsageError, first_line
from launcher.common.messages import either
from launcher.config.schema import Config
from launcher.data.remote.models import local_name
from launcher.data.remote.repository import TOKENIZER_FILES, Repository
from launcher.data.tokenize.tokenizer import (
    ByteTokenizer,
    Tokenizer,
    open_tokenizer,
    tokenizer_name,
    tokenizer_revision,
)
from launcher.exporting.folder import write_json
from launcher.modeling.source import ModelFolder
from launcher.storage.files import read_json

log = logging.getLogger(__name__)

Json = dict[str, Any]

_SETTINGS, _TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_ADDED, _SPECIAL, _TEMPLATE = "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt")
_GENERIC = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is
# Version 4 builds these from tokenizer.json too, and gives the last three their first and last token anew.
_REFRAMED = ("LlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_PORTABLE = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", *_REFRAMED)
_LOAD_OPTIONS = ("backend", "is_local", "local_files_only", "name_or_path", "tokenizer_file", "auto_map")


def tokenizer_of_run(config: Config, checkpoint: Checkpoint) -> Tokenizer | None:
    """Return the run's tokenizer, or None for a run on `input_ids` that has none. Refuse a changed one."""
    used, model = checkpoint.data["tokenizer"], config.model
    if not (used or config.data.tokenizer or (model.path and ModelFolder(model).file(_TOKENIZER))):
        return None
    tokenizer = open_tokenizer(config)
    if used and used["identity"] != tokenizer.identity:
        raise UsageError(
            f"{tokenizer_name(config)} is not the tokenizer that the run had from {used['name']}; "
            "set data.tokenizer to a copy of that one."
        )
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None, config: Config) -> None:
    source = _source_files(config)
    if tokenizer is None:  # the run never opened it, so whatever the model has still holds
        _copy(source, folder, *source)
        return
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / _SETTINGS)
    if not isinstance(tokenizer, ByteTokenizer):  # which writes its files without transformers
        _copy(source, folder, *_VOCABULARIES)
        settings = _portable_settings(folder, read_json(source.get(_SETTINGS)), settings)
        _write_token_lists(folder, source, settings)
    if settings["tokenizer_class"] == _GENERIC:  # or version 4 adds token_type_ids, which no decoder takes
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    write_json(folder / _SETTINGS, settings)


def is_qwen2_tokenizer(folder: Path) -> bool:
    return read_json(folder / _SETTINGS).get("tokenizer_class", "").startswith("Qwen2Tokenizer")


def warn_if_read_differently(folder: Path, model_type: str) -> None:
    """Warn if AutoTokenizer would split text differently, as it ignores the files for some model types."""
    if model_type == "llama" or find_spec("transformers") is None:  # spares most exports a slow import
        return
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    written = load_generic(folder)
    if _pipeline(loaded) != _pipeline(written):
        log.warning(
            "For this type of model AutoTokenizer takes a %s, which splits text in another way than the run "
            "did. Load the export's tokenizer with %s.from_pretrained.",
            *(type(loaded).__name__, _GENERIC),
        )


def _source_files(config: Config) -> dict[str, Path]:
    """Return the tokenizer files of the source, by name."""
    if tokenizer_name(config) == "bytes":
        return {}
    from huggingface_hub import is_offline_mode

    source, files, unknown = _source(config), {}, []
    for name in (_SETTINGS, _ADDED, _SPECIAL, _TEMPLATE, *_VOCABULARIES):
        if is_offline_mode() and not source.is_known(name):  # the run's tokens need none of them
            unknown.append(name)
            continue
        file = source.file(name)
        if file:
            files[name] = file
    if unknown:
        log.warning(
            "If %s has %s, the export lacks that: it is not cached. For all of it, unset HF_HUB_OFFLINE.",
            *(source.name, either(unknown)),
        )
    return files


def _source(config: Config) -> Repository:
    name = tokenizer_name(config)
    model = None if config.data.tokenizer else ModelFolder(config.model)
    if model and name == model.name:
        return model.repository
    try:
        name = local_name(name, "data.tokenizer")
        return Repository(name, "data.tokenizer", *TOKENIZER_FILES, revision=tokenizer_revision(config))
    except Unavailable:
        raise
    except Exception as error:  # the hub's, or its HTTP client's
        raise UsageError(
            f"Cannot fetch the files of {name} ({first_line(error)}); set data.tokenizer to a local copy."
        ) from None


def _copy(source: dict[str, Path], folder: Path, *names: str) -> None:
    for name in source.keys() & names:
        shutil.copyfile(source[name], folder / name)


def _portable_settings(folder: Path, stated: Json, saved: Json) -> Json:
    """Return tokenizer_config.json, from the one `stated` by the source and the one `saved` by the run."""
    settings = {key: value for key, value in (stated | saved).items() if key not in _LOAD_OPTIONS}
    settings["tokenizer_class"] = kind = _portable_class(stated, saved)
    if "add_prefix_space" not in stated and kind.startswith("LlamaTokenizer"):
        settings.pop("add_prefix_space", None)

    full = load_generic(folder)
    framed = full.backend_tokenizer.encode("a").special_tokens_mask
    for key, is_added in (("add_bos_token", framed[0]), ("add_eos_token", framed[-1])):
        if key in stated or kind.startswith(_REFRAMED):
            settings[key] = bool(is_added)

    tokens = read_json(folder / _TOKENIZER)["added_tokens"]
    settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in tokens}
    if full.extra_special_tokens:
        settings["additional_special_tokens"] = [str(token) for token in full.extra_special_tokens]
    settings.pop("extra_special_tokens", None)  # in version 4 that is the key of the named ones
    named = settings.pop("model_specific_special_tokens", None)
    if named:
        settings["extra_special_tokens"] = named

    if "chat_template" in stated and (folder / _TEMPLATE).exists():  # both places must have the run's
        settings["chat_template"] = _as_stated(full.chat_template)
    return settings


def _portable_class(stated: Json, saved: Json) -> str:
    """Return a tokenizer class that transformers 4 and 5 both build from tokenizer.json."""
    kind = saved["tokenizer_class"].removesuffix("Fast")
    # With that setting, version 4 would pass over tokenizer.json and convert tokenizer.model in its own way.
    is_converted = kind == "LlamaTokenizer" and stated.get("add_prefix_space") is not None
    if kind not in _PORTABLE or is_converted:
        return _GENERIC
    if stated.get("tokenizer_class") == f"{kind}Fast":
        return f"{kind}Fast"
    return kind


def _as_stated(template: str | dict[str, str]) -> str | list[dict[str, str]]:
    if isinstance(template, str):
        return template
    return [{"name": name, "template": text} for name, text in template.items()]


def _write_token_lists(folder: Path, source: dict[str, Path], settings: Json) -> None:
    """Write special_tokens_map.json and added_tokens.json with the run's tokens, if the source has them."""
    listed = settings.get("additional_special_tokens", [])
    if _SPECIAL in source:
        special = read_json(source[_SPECIAL])
        for key, token in special.items():
            if isinstance(token, dict):
                token = token["content"]
            if settings.get(key, token) != token:
                special[key] = settings[key]
        if listed:
            special["additional_special_tokens"] = listed
        write_json(folder / _SPECIAL, special)
    if _ADDED in source:
        full = read_json(folder / _TOKENIZER)
        beyond = [token for token in full["added_tokens"] if token["id"] >= len(full["model"]["vocab"])]
        added = {token["content"]: token["id"] for token in beyond}
        write_json(folder / _ADDED, read_json(source[_ADDED]) | added)


def load_generic(folder: Path) -> Any:
    """Load a folder's tokenizer with the class that takes tokenizer.json as it is."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def _pipeline(tokenizer: Any) -> list[Any]:
    full = json.loads(tokenizer.backend_tokenizer.to_str())
    return [full["normalizer"], full["pre_tokenizer"]]
