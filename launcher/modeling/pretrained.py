"""Loading pretrained weights. Each stored tensor is loaded, kept for the export, dropped, or refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.model import LoraConfig
from launcher.modeling.init import Grown, grown_dim
from launcher.modeling.lora.adapter import Adapter
from launcher.modeling.quantized import Dequantized, quantizable
from launcher.modeling.source import ModelFolder, language_config
from launcher.modeling.spec import Region, canonical_names, full_region, sample_region
from launcher.modeling.weight_files import Readable, Rename, Stored
from launcher.parallel.plan import ParallelPlan
from launcher.storage.rundir import BUFFERS_FILE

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
    """Decides what becomes of the stored tensors that the network has no place for."""

    def __init__(
        self, source: ModelFolder, *models: nn.Module, is_tower: Callable[[str], bool] | None = None
    ) -> None:
        """Read the source's layer counts, and the tensors that transformers' `models` leave unloaded."""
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
        """Return True if the source may hold tensors that an export must keep.

        If not, the export neither needs a folder that was deleted, nor downloads weights in vain.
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
        match = _LAYER.search(key)
        if self.layers and match:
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


@dataclass(frozen=True)
class _StackedExperts:
    """The matrices of all experts as one tensor. Each expert's parts are concatenated along their rows."""

    experts: list[list[Readable]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = {(sum(part.shape[0] for part in parts), *parts[0].shape[1:]) for parts in self.experts}
        return (len(self.experts), *min(shapes))

    def read(self, region: Region) -> Tensor:
        region = full_region(self.shape, region)
        matrices = (
            torch.cat([part.read((slice(None), *region[2:])) for part in parts])[region[1]]
            for parts in self.experts[region[0]]
        )
        return torch.stack(list(matrices))


class Pretrained:
    """A network's pretrained weights, as a `Weights` function.

    The source's adapter is merged in, unless it continues to train. The files are opened on first use, since
    a run that resumes from its own checkpoint needs none of them.
    """

    def __init__(
        self,
        source: ModelFolder,
        network: nn.Module,
        plan: ParallelPlan,
        rename: Rename,
        leftovers: Leftovers,
        lora: LoraConfig,
    ) -> None:
        self.source, self.rename, self.leftovers = source, rename, leftovers
        self.canonical = canonical_names(network)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
        self.embedding, self.head = f"{plan.embedding}.weight", f"{plan.head}.weight"
        self.merges_adapter, self.adapter = not lora.trains_adapter, None
        if source.adapter:
            self.adapter = Adapter(source.adapter, network, rename, leftovers.is_tower)
            if self._is_tied_in_source:
                self.adapter.share_ends(self.embedding, self.head)
        # An adapter is merged into the base that it was trained on.
        was_quantized = source.adapter and source.adapter.base_quantization and self.merges_adapter
        self.quantized = quantizable(network, plan) if was_quantized else {}

    def __call__(self, name: str, region: Region) -> Tensor:
        return self.tensors[name].read(region)

    @property
    def continued_adapter(self) -> Adapter | None:
        return None if self.merges_adapter else self.adapter

    @cached_property
    def tensors(self) -> dict[str, Readable]:
        """The weights by their names in the network, checked against its shapes and its ties."""
        found = self._place()
        if self._is_tied_in_source:  # the files may hold either end, and the network may have two
            for one, other in ((self.embedding, self.head), (self.head, self.embedding)):
                if one in found:
                    found.setdefault(other, found[one])
        for name, form in self.quantized.items():
            found[name] = Dequantized(self._fitted(name, found.get(name)), form)
        if self.adapter:
            found = self.adapter.merge(found) if self.merges_adapter else found | self.adapter.replaced
        for name, first in self.canonical.items():
            if name != first and name in found:
                self._check_tie(name, found.setdefault(first, found[name]), found[name])
        fitted = {name: self._fitted(name, found.get(name)) for name in self.canonical.values()}
        self.leftovers.refuse_unknown(self._unplaced)
        return found | fitted

    def read_buffers(self, names: Collection[str]) -> dict[str, Tensor]:
        """Return those of the named buffers that the files hold."""
        kept = self.source.folder / BUFFERS_FILE
        if kept.exists():
            return {name: buffer for name, buffer in load_file(kept).items() if name in names}
        return {name: self(name, ()) for name in names if name in self.tensors}

    def passed_on(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the stored tensors that an export keeps though the run never loaded them, by their keys."""
        if not self.leftovers.may_export_any():
            return
        rows = self.shapes[self.embedding][0]
        for key in self._unplaced:
            if self.leftovers.fate(key) != "exported":
                continue
            stored = self._stored[key]
            is_table = stored.shape[:1] == (self.stated_vocab_size,) and not self.leftovers.is_tower(key)
            if is_table and rows > self.stated_vocab_size:  # a prediction layer has its own ends
                shape = (rows, *stored.shape[1:])
                yield key, Grown(stored.read, shape, 0, self.stated_vocab_size).read(full_region(shape))
            elif isinstance(stored, Stored):
                yield key, stored.read_raw(())
            else:
                yield key, stored.read(())

    @cached_property
    def stated_vocab_size(self) -> int:
        return getattr(language_config(self.source.config()), "vocab_size", 0)

    @cached_property
    def _is_tied_in_source(self) -> bool:
        return self.source.ties_embeddings()

    @cached_property
    def _stored(self) -> dict[str, Readable]:
        return self.source.read_tensors()

    @cached_property
    def _places(self) -> dict[str, tuple[str, tuple[int, int] | None]]:
        return {key: self.rename(key) for key in self._stored}

    @cached_property
    def _unplaced(self) -> list[str]:
        return [key for key, (name, _) in self._places.items() if name not in self.shapes]

    def _place(self) -> dict[str, Readable]:
        """Return the stored tensors by their names in the network, with the experts' matrices stacked."""
        found: dict[str, Readable] = {}
        pieces: dict[str, dict[int, list[Readable]]] = defaultdict(lambda: defaultdict(list))
        keys: dict[object, str] = {}
        for key, (name, piece) in sorted(self._places.items(), key=lambda entry: entry[1][1] or ()):
            other = keys.setdefault((name, piece), key)
            if other != key:
                raise UsageError(f"{self.source.name} has {name} twice, as {other} and {key}; remove one.")
            if piece:
                pieces[name][piece[0]].append(self._stored[key])
            else:
                found[name] = self._stored[key]
        return found | {name: _StackedExperts(list(experts.values())) for name, experts in pieces.items()}

    def _fitted(self, name: str, stored: Readable | None) -> Readable:
        """Return the stored tensor in the network's shape, grown for added tokens, or refuse it."""
        source, shape = self.source, self.shapes[name]
        has, fix = "lacks it", "Use the config that the weights were saved with, or model.pretrained=false."
        if stored is not None:
            if stored.shape == shape:
                return stored
            if grown_dim(stored.shape, shape, self.stated_vocab_size) == 0:
                return Grown(stored.read, shape, 0, self.stated_vocab_size)
            if source.adapter and stored.shape == (source.base_vocab_size, *shape[1:]):
                # The adapter has another vocabulary than its base, so rows are added or cut off.
                return Grown(stored.read, shape, 0, min(stored.shape[0], shape[0]))
            has = f"has it as {stored.shape}"
            has_other_vocabulary = stored.shape[0] != self.stated_vocab_size <= shape[0]
            if has_other_vocabulary and "vocab_size" in source.model.overrides:
                fix = f"model.overrides.vocab_size resizes nothing. {source.model.vocabulary_fix}"
        raise UsageError(f"The model needs {name} as {shape}, and {source.name} {has}. {fix}")

    def _check_tie(self, name: str, first: Readable, second: Readable) -> None:
        if first is second:
            return
        region = sample_region(first.shape)
        if first.shape != second.shape or not first.read(region).equal(second.read(region)):
            raise UsageError(
                f"The config of {self.source.name} ties {name} to {self.canonical[name]}, and its weights "
                "differ; add model.untie_head=true."
            )


def without_prediction_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json that announces no layers for multi-token prediction."""
    config = config | {key: 0 for key in PREDICTION_KEYS if config.get(key)}
    if "text_config" in config:
        config["text_config"] = without_prediction_layers(config["text_config"])
    return config


def _layer_count(config: dict[str, Any]) -> int:
    return next((config[key] for key in ("num_hidden_layers", "n_layer", "num_layers") if key in config), 0)
