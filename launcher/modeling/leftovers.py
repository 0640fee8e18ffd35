"""What becomes of a stored tensor that the network has no place for."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.modeling.source import ModelFolder

Fate = Literal["dropped", "exported", "unknown"]

# The keys by which configs count their layers for multi-token prediction.
PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
# Tables and masks that a model computes from its config, and that older releases also saved.
_COMPUTED = re.compile(
    r"(^|\.)(inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|decoder\.version|_extra_state)$"
)
# Modules that sit on top of the language model: multi-token prediction, and trl's value head.
_ON_TOP = re.compile(r"(^|\.)(mtp(_\w+)?|v_head)\.")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_NAMED_IN_A_REFUSAL = 8


class Leftovers:
    def __init__(
        self, source: ModelFolder, *models: nn.Module, is_tower: Callable[[str], bool] | None = None
    ) -> None:
        """`models` are transformers', whose classes may list tensors that they leave unloaded."""
        self.source, self._is_tower = source, is_tower
        lists = (getattr(model, "_keys_to_ignore_on_load_unexpected", None) or () for model in models)
        self.unloaded = [pattern for patterns in lists for pattern in patterns]
        text = source.stated.get("text_config") or source.stated
        self.layers = _layer_count(text)
        self.kept_layers = _layer_count(source.model.overrides)
        self.cuts_layers = 0 < self.kept_layers < self.layers
        self.prediction_layers = max(text.get(key) or 0 for key in PREDICTION_KEYS)

    def is_tower(self, key: str) -> bool:
        """Return True if the tensor belongs to a multimodal model, and not to its language model."""
        return bool(self._is_tower and self._is_tower(key))

    def may_export_any(self) -> bool:
        """Return True if an export should read the source's weights.

        A language model can do without, so it neither needs a deleted folder nor downloads in vain.
        """
        if self._is_tower:
            return True
        if self.source.repository.commit and not self.prediction_layers:
            keys = self.source.known_keys()
            return any(_ON_TOP.search(key) or self._is_unloaded(key) for key in keys)
        return self.source.has_weights()

    def _is_unloaded(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.unloaded)

    def fate(self, key: str) -> Fate:
        if self.is_tower(key):
            return "exported"
        if _COMPUTED.search(key):
            return "dropped"
        if _ON_TOP.search(key):
            return "exported"
        if self.layers and (match := _LAYER.search(key)):
            layer = int(match[1])
            if self.cuts_layers and self.kept_layers <= layer < self.layers + self.prediction_layers:
                return "dropped"
            if self.layers <= layer < self.layers + self.prediction_layers:
                return "exported"
        if self._is_unloaded(key):
            return "exported"
        is_skipped = any(fnmatchcase(key, glob) for glob in self.source.model.skip_tensors or ())
        return "dropped" if is_skipped else "unknown"

    def refuse_unknown(self, keys: Iterable[str]) -> None:
        unknown = sorted(key for key in keys if self.fate(key) == "unknown")
        if not unknown:
            return
        named = ", ".join(unknown[:_NAMED_IN_A_REFUSAL])
        if len(unknown) > _NAMED_IN_A_REFUSAL:
            named += f" and {len(unknown) - _NAMED_IN_A_REFUSAL} more"
        globs = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", key) for key in unknown)
        example = ",".join(f"'{glob}'" for glob in list(globs)[:_NAMED_IN_A_REFUSAL])
        raise UsageError(
            f"{self.source.name} holds {counted(len(unknown), 'tensor')} that the model of its config.json "
            f"has no place for: {named}. If the config is wrong, correct it with model.overrides. To leave "
            f'them out, add "model.skip_tensors=[{example}]".'
        )


def without_prediction_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json that announces no layers for multi-token prediction."""
    config = config | {key: 0 for key in PREDICTION_KEYS if config.get(key)}
    if "text_config" in config:
        config["text_config"] = without_prediction_layers(config["text_config"])
    return config


def _layer_count(config: dict[str, Any]) -> int:
    return next((config[key] for key in ("num_hidden_layers", "n_layer", "num_layers") if key in config), 0)
