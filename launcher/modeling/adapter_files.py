"""A peft adapter's config and tensors. Each option of the config is honoured, irrelevant, or refused."""

import json
import math
import re
from types import SimpleNamespace
from typing import Any

from launcher.common.errors import UsageError
from launcher.data.remote.models import ADAPTER_CONFIG
from launcher.data.remote.repository import Repository
from launcher.modeling.stored import find_weights, list_tensors

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HONOURED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
# Notes on how the adapter was made, and settings that only a refused option would read.
_IRRELEVANT = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # other initialisations rewrite it
_ENDS = r"(^|\.)(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings|embeddings)"
_TABLE = re.compile(rf"{_ENDS}(\.token_adapter)?(\.base_layer|\.modules_to_save)?\.weight$")


class AdapterFiles:
    def __init__(self, repository: Repository) -> None:
        self.repository, self.name = repository, repository.name
        self.settings: dict[str, Any] = json.loads((repository.folder / ADAPTER_CONFIG).read_bytes())
        self._check_options()
        if not find_weights(repository, _FILES):
            raise self.refusal(f"has no {_FILES[0]}")
        stored = list_tensors(repository, _FILES)
        self.tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}

    def refusal(self, problem: str) -> UsageError:
        """Return the error for an adapter that cannot be read. `problem` follows the adapter's name."""
        return UsageError(
            f"The adapter in {self.name} {problem}. Merge it with peft's merge_and_unload and name the "
            "result, or take the base model alone with model.use_adapter=false."
        )

    def vocab_size(self) -> int | None:
        """Return the rows of the embedding or the head, if the adapter holds one of them whole."""
        return next((tensor.shape[0] for key, tensor in self.tensors.items() if _TABLE.search(key)), None)

    def changes_an_end(self) -> bool:
        """Return True if it changes the embedding or the head by itself, which ends a tie between them."""
        has_update = any(re.search(rf"{_ENDS}\.lora_", key) for key in self.tensors)
        tables = (key for key in self.tensors if _TABLE.search(key))
        return has_update or any(map(self.saved_module, tables))

    def saved_module(self, key: str) -> str | None:
        """Return the module of `modules_to_save` that holds a tensor, if any does."""
        parts, endings = key.split("."), tuple(self.settings.get("modules_to_save") or ())
        if self.settings.get("ensure_weight_tying") and any(re.search(f"{_ENDS}$", end) for end in endings):
            endings += tuple(match[2] for match in [_TABLE.search(key)] if match)
        modules = (".".join(parts[:count]) for count in range(1, len(parts)))
        return next((module for module in modules if module.endswith(endings)), None)

    def token_ids(self, module: str | None = None) -> list[int]:
        """Return the tokens whose rows were trained in that module, or in any."""
        stated = self.settings.get("trainable_token_indices") or []
        if isinstance(stated, list):
            return stated
        own = [ids for ending, ids in stated.items() if module and module.endswith(ending)]
        return own[0] if own else list(dict.fromkeys(token for ids in stated.values() for token in ids))

    def rank_and_scale(self, module: str | None = None) -> tuple[int, float]:
        """Return those of a module's update, or the adapter's defaults."""

        def value(key: str, patterns_key: str) -> Any:
            patterns = self.settings.get(patterns_key) or {}
            matching = (x for x in patterns if module and re.match(rf"(.*\.)?({x})$", module))
            return patterns.get(next(matching, None), self.settings.get(key, 8))

        rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Return True if peft gives that module an update. It would pass over the tensors of any other."""
        try:
            from peft.tuners.tuners_utils import check_target_module_exists
        except ImportError:
            raise UsageError(f"The adapter in {self.name} needs peft; run `pip install peft`.") from None
        settings: dict[str, Any] = {"target_modules": None, "target_parameters": []} | self.settings
        if settings["target_modules"] in (None, "all-linear"):  # the choice is left to peft
            return True
        if settings.get("ensure_weight_tying") and re.search(f"{_ENDS}$", module):
            return True
        return bool(check_target_module_exists(SimpleNamespace(**settings), module))

    def _check_options(self) -> None:
        settings = self.settings
        if settings.get("peft_type") != "LORA":
            raise self.refusal(f"has peft_type={settings.get('peft_type')}, and only LORA is supported")
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise self.refusal(f"has task_type={settings['task_type']}, and so is not for a language model")
        if settings.get("init_lora_weights") not in _KEEP_THE_BASE:
            method = settings["init_lora_weights"]
            raise self.refusal(f"has init_lora_weights={method}, which changes the base model's weights too")
        for key, value in settings.items():
            if value and key not in _HONOURED | _IRRELEVANT:
                raise self.refusal(f"has {key}={json.dumps(value)[:60]}, which is not supported")
