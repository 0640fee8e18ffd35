"""The folder or hub repository that `model.path` names, and transformers' config for it."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher.common.errors import LauncherError, UsageError
from launcher.config.model import ModelConfig
from launcher.data.remote.models import CONFIG, open_model
from launcher.data.remote.repository import in_turn
from launcher.modeling.llama.rope import complete_scaling
from launcher.modeling.lora.adapter import AdapterFiles
from launcher.modeling.weight_files import (
    WEIGHT_FILES,
    Readable,
    dequantized,
    find_quantization,
    list_tensors,
    read_index,
)
from launcher.storage.rundir import BUFFERS_FILE

MODELOPT_FILE = "hf_quant_config.json"
_INCIDENTAL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


class ModelFolder:
    """The files of `model.path`. If that is an adapter, `name`, `repository` and `folder` are its base's."""

    def __init__(self, model: ModelConfig) -> None:
        assert model.path
        self.model, self.name = model, model.path
        with self.explained():
            folders = open_model(model)
            self.repository, self.revision = folders.base, folders.base_revision
            self.folder = self.repository.folder
            self.adapter = AdapterFiles(folders.adapter) if folders.adapter else None
            self.name = self.repository.name
            self.config_json = self._read_json(CONFIG)
            self.stated = self._versioned_config(self.config_json)
            self.base_vocab_size = (self.stated.get("text_config") or self.stated).get("vocab_size")
        self._adapter_vocab_size = self.adapter.vocab_size() if self.adapter else None
        if self._adapter_vocab_size in (None, self.base_vocab_size):
            self._adapter_vocab_size = None
        else:
            self.config_json = _with_vocab_size(self.config_json, self._adapter_vocab_size)
            self.stated = _with_vocab_size(self.stated, self._adapter_vocab_size)
        if model.pretrained:
            find_quantization(self.stated, {}, self.name)

    def read_tensors(self) -> dict[str, Readable]:
        """Return the base's tensors by their keys, dequantised. Any adapter is not applied."""
        if (self.folder / BUFFERS_FILE).exists():
            raise UsageError(
                "This needs weights of the base model that the run does not hold, and that model's folder is "
                "gone. Set model.path to a copy of it."
            )
        with self.explained():
            stored = list_tensors(self.repository, self._weight_files())
            is_quantised = any(tensor.kind != "float" for tensor in stored.values())
            has_modelopt = is_quantised and self.repository.is_local and self.file(MODELOPT_FILE)
            modelopt = self._read_json(MODELOPT_FILE) if has_modelopt else {}
            return dequantized(stored, find_quantization(self.stated, modelopt, self.name), self.name)

    def has_weights(self) -> bool:
        """Return False for a local folder whose weights have been deleted."""
        return not self.repository.is_local or any(
            (self.folder / name).exists() or not self.repository.is_known(name)
            for name in self._weight_files()
        )

    def known_keys(self) -> list[str]:
        """Return the keys of the stored tensors, if they can be known without downloading any weights."""
        from huggingface_hub import is_offline_mode

        for name in self._weight_files():
            if (self.folder / name).exists():
                return list(read_index(self.folder / name) if name.endswith(".json") else self.read_tensors())
        index = None if is_offline_mode() else self.file(WEIGHT_FILES[1])
        return list(read_index(index)) if index else []

    def ties_embeddings(self) -> bool:
        """Return True if the source's own config ties the head to the embedding, before any override."""
        config = ModelFolder(replace(self.model, overrides={})).config()
        if is_multimodal(config) and "tie_word_embeddings" not in self.stated:
            return bool(getattr(config.text_config, "tie_word_embeddings", False))
        return bool(getattr(config, "tie_word_embeddings", False))

    def _weight_files(self) -> tuple[str, ...]:
        named = self.stated.get("transformers_weights")
        if named and (Path(named).is_absolute() or ".." in Path(named).parts):
            raise UsageError(f"transformers_weights in the config of {self.name} must lie inside its folder.")
        return (named,) if named else WEIGHT_FILES

    def _read_json(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.file(name) or self.folder / name).read_bytes()))

    def _versioned_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config for the installed transformers, which config.json may keep in another file."""
        if "configuration_files" not in config:
            return config
        from transformers.configuration_utils import get_configuration_file

        return self._read_json(get_configuration_file(config["configuration_files"]))

    def file(self, name: str) -> Path | None:
        """Return the path of a file, or None. A hub file is downloaded, from the config's revision."""
        return self.repository.file(name)

    def identity(self) -> dict[str, Any]:
        """Return the keys of config.json that must not change between the launches of a run."""
        return {key: value for key, value in self.config_json.items() if key not in _INCIDENTAL}

    def config(self, vocab_size: int = 0) -> Any:
        """Return transformers' config, with the run's overrides and RoPE keys, and grown to `vocab_size`.

        In a multimodal model, all of those change the language model.
        """
        from transformers import CONFIG_MAPPING

        model, kind = self.model, self.stated.get("model_type")
        if kind not in CONFIG_MAPPING and not (model.trust_remote_code and "auto_map" in self.stated):
            fix = "upgrade transformers"
            if "auto_map" in self.stated:
                fix = "it brings code of its own, so read that and add model.trust_remote_code=true"
            raise UsageError(f"transformers has no model of the type {kind}, which {self.name} is; {fix}.")
        with self.explained():
            config = self._published_config()
            if self._adapter_vocab_size:
                _grow(language_config(config), self._adapter_vocab_size)
            if is_multimodal(config):
                config.text_config = _overridden(config.text_config, self.stated_text(config), model)
                if "tie_word_embeddings" in model.overrides:
                    config.tie_word_embeddings = model.overrides["tie_word_embeddings"]
            else:
                config = _overridden(config, self.stated, model)
        text = language_config(config)
        if model.rope_theta or model.rope_scaling:
            _override_rope(text, model)
        if vocab_size > getattr(text, "vocab_size", vocab_size):
            _grow(text, vocab_size)
        return config

    def code_options(self, settings: Any) -> dict[str, Any]:
        """Return the options for `from_config` that take a repository's code from its config's commit."""
        options: dict[str, Any] = {"trust_remote_code": self.model.trust_remote_code}
        code = getattr(settings, "auto_map", {}).get("AutoModelForCausalLM", "--")
        if self.model.trust_remote_code and self.repository.commit and "--" not in code:
            self.file(f"{code.partition('.')[0]}.py")
            options["code_revision"] = self.repository.commit
        return options

    def _published_config(self) -> Any:
        from transformers import AutoConfig

        load = partial(AutoConfig.from_pretrained, trust_remote_code=self.model.trust_remote_code)
        if self.repository.is_local:
            return load(self.folder)
        if self.model.trust_remote_code:
            return in_turn(self.name, partial(load, self.name, revision=self.repository.commit))
        return load(self.name, revision=self.repository.commit, local_files_only=True)

    def stated_text(self, config: Any) -> dict[str, Any]:
        """Return the part of config.json that describes the language model."""
        if not is_multimodal(config):
            return self.stated
        return self.stated.get("text_config") or config.text_config.to_diff_dict()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn any library's error in this context into a UsageError that names the model."""
        try:
            yield
        except (LauncherError, MemoryError):
            raise
        except Exception as error:  # the hub, the parsers and each model's own checks have theirs
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise UsageError(
                f"Cannot load the model {self.name}: {reason}. "
                "model.path takes a hub name, a folder with config.json and weights, or a peft adapter."
            ) from None


def is_multimodal(config: Any) -> bool:
    return hasattr(getattr(config, "text_config", None), "model_type")


def language_config(config: Any) -> Any:
    return config.text_config if is_multimodal(config) else config


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer. The model's own config refuses to give keys in which layers differ."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers


def rope_settings(config: Any) -> dict[str, dict[str, Any]]:
    """Return the RoPE parameters by type of layer, since windowed layers may differ. Empty without RoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not rope:
        return {}
    by_type = {kind: settings for kind, settings in rope.items() if isinstance(settings, dict)}
    return by_type or {"full_attention": rope}


def position_limits(config: Any, default: int) -> dict[str, int]:
    """Return the lengths beyond which the model's position encoding is not exact, by its RoPE type.

    Without RoPE the key is "". Beyond its limit, a RoPE changes with the longest document in the batch.
    `default` stands in for a missing `max_position_embeddings`.
    """
    longest, ropes = getattr(config, "max_position_embeddings", None) or default, rope_settings(config)
    limits = {} if ropes else {"": longest}
    for rope in ropes.values():
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            limit = rope.get("original_max_position_embeddings", longest) if kind == "longrope" else longest
            limits[kind] = min(limit, limits.get(kind, limit))
    return {kind: limit for kind, limit in limits.items() if limit > 0}


def _overridden(config: Any, stated: dict[str, Any], model: ModelConfig) -> Any:
    """Return the config rebuilt with `model.overrides`, so that the values derived from them follow."""
    if not model.overrides:
        return config
    for key in model.overrides:
        if key not in vars(config) and not hasattr(config, key):
            raise UsageError(f"model.overrides.{key} is not in the config of {config.model_type}; remove it.")
    named = {config.attribute_map.get(key, key): value for key, value in model.overrides.items()}
    stated = _with_layers(copy.deepcopy(stated), model.overrides.get("num_hidden_layers"))
    return type(config).from_dict({**stated, **named, "name_or_path": config.name_or_path})


def _with_layers(stated: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """Return a config.json whose per-layer settings are cut to that number of layers."""
    lists = {key: value for key, value in stated.items() if "layer" in key and isinstance(value, list)}
    own = stated.get("per_layer_config")
    if layers and own:
        stated = stated | {"per_layer_config": {key: own[key] for key in own if int(key) < layers}}
    return stated | {key: value[:layers] for key, value in lists.items()}


def _override_rope(config: Any, model: ModelConfig) -> None:
    rope = rope_settings(config).get("full_attention")
    if not rope:
        raise UsageError(f"{config.model_type} has no rotary embeddings; remove the model.rope_ keys.")
    if model.rope_scaling:
        for key in rope.keys() - {"rope_theta", "partial_rotary_factor"}:
            del rope[key]
        rope.update(complete_scaling(model.rope_scaling))
    if model.rope_theta:
        rope["rope_theta"] = model.rope_theta


def _with_vocab_size(stated: dict[str, Any], vocab_size: int | None) -> dict[str, Any]:
    if "text_config" in stated:
        return stated | {"text_config": stated["text_config"] | {"vocab_size": vocab_size}}
    return stated | {"vocab_size": vocab_size}


def _grow(config: Any, vocab_size: int) -> None:
    if (getattr(config, "pad_token_id", None) or 0) < 0:  # counted from the end, it would be a new token
        config.pad_token_id += config.vocab_size
    if getattr(config, "vocab_size_per_layer_input", None) == config.vocab_size:  # a second table
        config.vocab_size_per_layer_input = vocab_size
    config.vocab_size = vocab_size
