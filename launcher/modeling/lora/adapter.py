"""Reading a peft adapter's files, and merging it into its base's weights.

Each option of the adapter's config is honoured, known to be irrelevant, or refused.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.data.remote.models import ADAPTER_CONFIG
from launcher.data.remote.repository import Repository
from launcher.modeling.spec import Region, full_region
from launcher.modeling.weight_files import Readable, Rename, Stored, find_weights, list_tensors

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
BASE_QUANTIZATION = "meshlaunch_base_quantization"  # in the metadata of an adapter that QLoRA trained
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
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)")

Factors = tuple[Tensor, Tensor]  # A as (rank, in) and B as (out, rank), perhaps for each expert


class AdapterFiles:
    """A peft adapter's config and stored tensors, before they are matched with a network."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self.name = repository, repository.name
        self.settings: dict[str, Any] = json.loads((repository.folder / ADAPTER_CONFIG).read_bytes())
        self._check_options()
        file = find_weights(repository, _FILES)
        if not file:
            raise self.refusal(f"has no {_FILES[0]}")
        stored = list_tensors(repository, _FILES)
        self.base_quantization: Any = None
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                self.base_quantization = (opened.metadata() or {}).get(BASE_QUANTIZATION)
        if self.base_quantization not in (None, "nf4"):
            raise self.refusal(f"was trained on a base in {self.base_quantization}, which is not supported")
        self.tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}

    def refusal(self, problem: str) -> UsageError:
        """Return the error for an adapter that cannot be read. `problem` follows the adapter's name."""
        return UsageError(
            f"The adapter in {self.name} {problem}. Merge it with peft's merge_and_unload and name the "
            "result, or take the base model alone with model.use_adapter=false."
        )

    def vocab_size(self) -> int | None:
        """Return the vocabulary size, if the adapter holds a full copy of the embedding or the head."""
        return next((tensor.shape[0] for key, tensor in self.tensors.items() if _TABLE.search(key)), None)

    def changes_an_end(self) -> bool:
        """Return True if the adapter changes the embedding or the head separately, which unties them."""
        has_update = any(re.search(rf"{_ENDS}\.lora_", key) for key in self.tensors)
        tables = (key for key in self.tensors if _TABLE.search(key))
        return has_update or any(map(self.saved_module, tables))

    def saved_module(self, key: str) -> str | None:
        """Return the module of `modules_to_save` that holds a tensor, if any does."""
        parts, endings = key.split("."), tuple(self.settings.get("modules_to_save") or ())
        if self.settings.get("ensure_weight_tying") and any(re.search(f"{_ENDS}$", end) for end in endings):
            table = _TABLE.search(key)
            endings += (table[2],) if table else ()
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
        """Return the rank and the scale of a module's update, or the adapter's defaults."""

        def value(key: str, patterns_key: str) -> Any:
            patterns = self.settings.get(patterns_key) or {}
            matching = (x for x in patterns if module and re.match(rf"(.*\.)?({x})$", module))
            return patterns.get(next(matching, None), self.settings.get(key, 8))

        rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Return True if peft gives that module an update. It would ignore the tensors of any other."""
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


@dataclass(frozen=True)
class Update:
    """The low-rank update `scale` × B @ A that an adapter adds to a parameter."""

    factors: Callable[[], Factors]
    rank: int
    scale: float
    is_transposed: bool  # whether the parameter is (in, out)
    magnitude: Stored | None = None  # DoRA's length of each output's weights

    def read(self, region: Region) -> Tensor:
        a, b = self.factors()
        *experts, rows, columns = region
        left, right = (a.mT, b.mT) if self.is_transposed else (b, a)
        return left[(*experts, rows)] @ right[(*experts, slice(None), columns)] * self.scale


@dataclass(frozen=True)
class TokenRows:
    """Trained rows that replace those of some tokens in the embedding or the head."""

    ids: list[int]
    rows: Stored


@dataclass(frozen=True)
class Merged:
    """A base tensor with an adapter's update and token rows applied."""

    base: Readable
    update: Update | None
    tokens: TokenRows | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, region: Region) -> Tensor:
        region = full_region(self.shape, region)
        if self.update and self.update.magnitude:
            return self._with_magnitude(self.update, self.update.magnitude, region)
        values = self.base.read(region)
        if self.tokens:
            for token, row in zip(self.tokens.ids, self.tokens.rows.read(()), strict=True):
                if region[0].start <= token < region[0].stop:
                    values[token - region[0].start] = row[region[1]]
        return values + self.update.read(region) if self.update else values

    def _with_magnitude(self, update: Update, magnitude: Stored, region: Region) -> Tensor:
        """Read a region under DoRA. It normalises each output's weights, so all inputs must be read."""
        inputs = 0 if update.is_transposed else 1
        outputs, wide, narrow = region[1 - inputs], list(region), [slice(None), slice(None)]
        wide[inputs], narrow[inputs] = slice(0, self.shape[inputs]), region[inputs]
        values = self.base.read(tuple(wide)) + update.read(tuple(wide))
        lengths = magnitude.read(()).flatten()[outputs].unsqueeze(inputs)
        return (values * lengths / values.norm(dim=inputs, keepdim=True))[tuple(narrow)]


class Adapter:
    """A peft adapter matched with a network: its tensors, by the names of the parameters that they change."""

    def __init__(
        self, files: AdapterFiles, network: nn.Module, rename: Rename, is_tower: Callable[[str], bool]
    ) -> None:
        self.files, self._rename, self._is_tower = files, rename, is_tower
        self._modules = dict(network.named_modules(remove_duplicate=False))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
        self._parameters = {name for name, _ in network.named_parameters(remove_duplicate=False)}
        self.updates: dict[str, Update] = {}
        self.tokens: dict[str, TokenRows] = {}
        self.saved: dict[str, Stored] = {}  # the parameters of `saved_modules`, each a copy of its own
        self.saved_modules: list[str] = []
        self.replaced: dict[str, Stored] = {}  # other whole tensors, which take the place of the base's

        layers: dict[tuple[str, int], dict[str, Stored]] = defaultdict(dict)
        for key, tensor in files.tensors.items():
            match = _FACTOR.fullmatch(key)
            if match:
                layers[match[1], match[2].count(".")][match[3]] = tensor
            elif key.endswith(_ROWS):
                module = key.removesuffix(_ROWS)
                self.tokens[self._name(f"{module}.weight")] = TokenRows(files.token_ids(module), tensor)
            elif ".original_module." not in key:  # a copy of what the base has
                self._place_replacement(_WRAPPERS.sub("", key), tensor)
        self._place_updates(layers)
        for name, tokens in self.tokens.items():
            if len(tokens.ids) != tokens.rows.shape[0] or max(tokens.ids) >= self.shapes[name][0]:
                raise files.refusal(f"has trainable_token_indices that do not fit its rows of {name}")

    def share_ends(self, embedding: str, head: str) -> None:
        """Apply the adapter's changes to a tied weight to both the embedding and the head."""
        for one, other in ((embedding, head), (head, embedding)):
            if one in self.replaced:
                self.replaced.setdefault(other, self.replaced[one])
            if one in self.tokens and other not in self.saved:
                self.tokens.setdefault(other, self.tokens[one])

    def merge(self, base: dict[str, Readable]) -> dict[str, Readable]:
        """Return the base's tensors with the adapter merged in."""
        merged = base | self.replaced | self.saved
        for name in (self.updates.keys() | self.tokens.keys()) & merged.keys():
            merged[name] = Merged(merged[name], self.updates.get(name), self.tokens.get(name))
        return merged

    def _name(self, key: str) -> str:
        name, piece = self._rename(key)
        if name not in self.shapes or piece:
            raise self.files.refusal(f"has {key}, which its base's language model has no place for")
        return name

    def _place_replacement(self, key: str, tensor: Stored) -> None:
        name, module = self._name(key), self.files.saved_module(key)
        if module is None or name not in self._parameters:
            self.replaced[name] = tensor
            return
        self.saved[name] = tensor
        own = name.rsplit(".", key.removeprefix(module).count("."))[0]
        if own not in self.saved_modules:
            self.saved_modules.append(own)

    def _place_updates(self, layers: dict[tuple[str, int], dict[str, Stored]]) -> None:
        pieces: dict[str, dict[tuple[int, int], Update]] = defaultdict(dict)
        for (module, depth), parts in layers.items():
            if {"A", "B"} - parts.keys():
                raise self.files.refusal(f"has only one of lora_A and lora_B for {module}")
            if self._is_tower(f"{module}.weight") and not parts["B"].read(()).any():
                continue  # training on text never reached it
            bare = self._bare_parameters(module)
            if bare:
                key = target = bare[max(0, len(bare) - 1 - depth)]  # peft wraps the last one outermost
            elif self.files.targets(module):
                key, target = f"{module}.weight", module
            else:
                raise self.files.refusal(f"has tensors for {module}, which its target_modules leave out")
            name, piece = self._rename(key)
            if piece:
                pieces[name][piece] = self._update(target, parts, None)
            else:
                self.updates[self._name(key)] = self._update(target, parts, name)
        for name, by_place in pieces.items():
            self.updates[name] = self._stacked(name, by_place)

    def _bare_parameters(self, module: str) -> list[str]:
        """Return the keys of the module's parameters that `target_parameters` names, in their order."""
        targets = self.files.settings.get("target_parameters") or ()
        keys = {f"{module}.{target.rpartition('.')[2]}" for target in targets}
        named = [key for key in keys if any(f".{key}".endswith(f".{target}") for target in targets)]
        by_name = {self._rename(key)[0]: key for key in named}
        return [by_name[name] for name in self.shapes if name in by_name]

    def _update(self, target: str, parts: dict[str, Stored], name: str | None) -> Update:
        """Check a target's factors and return their update. `name` is None for one matrix of one expert."""
        a, b, magnitude = parts["A"], parts["B"], parts.get("magnitude_vector")
        owner = self._modules[name.rpartition(".")[0]] if name else None
        shape = self.shapes[name] if name else (b.shape[0], a.shape[1])
        experts = shape[0] if len(shape) == 3 else 0
        is_transposed = isinstance(owner, nn.Embedding) or type(owner).__name__ == "Conv1D"
        is_transposed |= bool(experts and getattr(owner, "is_transposed", False))
        is_swapped = getattr(owner, "peft_sees_transpose", False)
        rank, scale = self.files.rank_and_scale(target)

        outputs, inputs = shape[-2:]
        if is_transposed and not is_swapped:
            outputs, inputs = inputs, outputs
        stacked_rank = rank * max(1, experts)
        # The network may have more tokens than the adapter.
        vocabulary = max(m.num_embeddings for m in self._modules.values() if isinstance(m, nn.Embedding))
        fits = [
            stored == wanted or stored < wanted == vocabulary
            for stored, wanted in ((b.shape[0], outputs), (a.shape[-1], inputs))
        ]
        if not all(fits) or a.shape[:-1] != (stacked_rank,) or b.shape[1:] != (stacked_rank,):
            raise self.files.refusal(
                f"has factors of {b.shape} and {a.shape} for {target}, which do not fit r={rank} and a "
                f"weight of {shape}; see that model.base is the model that it was trained on"
            )
        if bool(magnitude) != bool(self.files.settings.get("use_dora")):
            raise self.files.refusal(f"has a use_dora that contradicts its tensors for {target}")
        if magnitude and (experts or not name or isinstance(owner, nn.Embedding)):
            raise self.files.refusal(f"has use_dora=true on {target}, which is not a linear layer")
        factors = partial(_read_factors, a, b, experts, is_swapped)
        return Update(factors, rank, scale, is_transposed, magnitude)

    def _stacked(self, name: str, pieces: dict[tuple[int, int], Update]) -> Update:
        """Join the updates of an older adapter, in which each expert's matrices were separate layers."""
        experts, parts = range(self.shapes[name][0]), range(2 if name.endswith("gate_up_proj") else 1)
        first = next(iter(pieces.values()))
        is_alike = all((piece.rank, piece.scale) == (first.rank, first.scale) for piece in pieces.values())
        if len(pieces) != len(experts) * len(parts) or not is_alike:
            raise self.files.refusal(f"has target_modules that do not treat all parts of {name} alike")

        def factors() -> Factors:
            rows = [[pieces[expert, part].factors() for part in parts] for expert in experts]
            a = torch.stack([torch.cat([a for a, _ in row]) for row in rows])
            return a, torch.stack([torch.block_diag(*(b for _, b in row)) for row in rows])

        return Update(factors, first.rank * len(parts), first.scale, is_transposed=False)


def _read_factors(stored_a: Stored, stored_b: Stored, experts: int, is_swapped: bool) -> Factors:
    """Read A and B. peft keeps all experts' factors in one matrix: A expert by expert, and B rank by rank."""
    a, b = stored_a.read(()), stored_b.read(())
    if experts:
        a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return (b.mT, a.mT) if is_swapped else (a, b)
