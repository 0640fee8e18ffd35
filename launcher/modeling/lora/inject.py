"""Adding LoRA to any model's spec, either with new adapters or continuing a peft adapter."""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import peft
import torch
import xxhash
from peft.tuners.lora import Embedding
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.kernels.nf4 import bitsandbytes_operators
from launcher.modeling.init import Grown, grown_dim
from launcher.modeling.lora.adapter import Adapter
from launcher.modeling.lora.targets import choose_saved, choose_targets, frozen_ends
from launcher.modeling.lora.updates import (
    EMBEDDING_A,
    EMBEDDING_B,
    LINEAR_A,
    LINEAR_B,
    TOKEN_UPDATE,
    add_factors,
    add_token_updates,
    base_name,
)
from launcher.modeling.moe import FACTOR_A, FACTOR_B
from launcher.modeling.quantized import with_quantized
from launcher.modeling.spec import (
    ModelSpec,
    Region,
    Weights,
    canonical_names,
    full_region,
    meta_parameters,
    parameter_shapes,
)

_MERGE_IT = "add lora.save_base=true to merge it and train new adapters"


class LoraEmbedding(Embedding):
    """peft's LoRA embedding, with a token's gradients summed in fp32.

    A CPU would sum in 16 bits, and lose more in a larger micro-batch.
    """

    def _embed(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super()._embed(input, weight.float(), *args, **kwargs).to(weight.dtype)


def with_lora(spec: ModelSpec, config: LoraConfig, seed: int) -> ModelSpec:
    """Return the spec with LoRA adapters and a frozen base. Changes its network in place."""
    network = spec.network.requires_grad_(False)
    source, start = spec.source, None
    if spec.adapter:
        config = _keys_of_adapter(spec, spec.adapter, config)
        start = _ContinuedAdapter(spec, spec.adapter, config)
    ranks, scales = (start.ranks, start.scales) if start else ({}, {})
    uneven = {name: scale for name, scale in scales.items() if not math.isclose(scale, config.scale)}
    if uneven:
        source = {**source, "adapter's alpha_pattern": uneven}
    hash_unsaved = None if config.save_base else spec.hasher()
    canonical, saved = canonical_names(network), choose_saved(network, config)
    targets, bare = choose_targets(spec, config)
    if find_spec("bitsandbytes"):  # peft would import it less carefully
        bitsandbytes_operators()
    with meta_parameters(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # a merged export ends the tie
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
        if targets:
            own = {name: (ranks[f"{name}.weight"], scales[name]) for name in targets if name in scales}
            peft.inject_adapter_in_model(peft_config(config, targets, own), network)
        for name in bare:
            add_factors(network, name, config, ranks.get(name), scales.get(name.rpartition(".")[0]))
    for layer in map(network.get_submodule, targets):
        if isinstance(layer, Embedding):
            layer.__class__ = LoraEmbedding
    for module in saved.values():
        _train_a_copy(module)
    if config.token_ids:
        add_token_updates(frozen_ends(spec), config.token_ids)
    shapes = parameter_shapes(network)
    weights: Weights = partial(_initial_weights, spec.weights, canonical, shapes, seed)
    if start:
        weights = start.weights(shapes, weights)
    base = frozenset(name for name, parameter in network.named_parameters() if not parameter.requires_grad)
    spec = replace(spec, weights=weights, source=source, hash_unsaved=hash_unsaved, drawn=(), lora=config)
    if config.quantize:
        spec = with_quantized(spec, "lora.quantize")
    return replace(spec, saved_base=base) if config.save_base else replace(spec, lora_base=base)


def peft_config(
    config: LoraConfig, targets: dict[str, nn.Module], own: dict[str, tuple[int, float]], **more: Any
) -> peft.LoraConfig:
    """Return peft's config for the `lora` keys. `own` has each target's rank and scale, which may differ."""
    assert config.rank
    differing = {
        re.escape(name): (rank, scale)
        for name, (rank, scale) in own.items()
        if rank != config.rank or not math.isclose(scale, config.scale)
    }
    transposed = any(isinstance(module, Conv1D) for module in targets.values())  # GPT-2 stores (in, out)
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        lora_dropout=config.dropout or 0.0,
        rank_pattern={name: rank for name, (rank, _) in differing.items()},
        alpha_pattern={name: rank * scale for name, (rank, scale) in differing.items()},
        target_modules=list(targets),
        fan_in_fan_out=transposed,
        **more,
    )


def _train_a_copy(module: nn.Module) -> None:
    """Replace a module's parameters with trainable copies.

    As in peft, this unties them from other modules.
    """
    copies = {parameter: nn.Parameter(torch.empty_like(parameter)) for parameter in module.parameters()}
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, copies[parameter])


def _initial_weights(
    base: Weights,
    canonical: dict[str, str],
    shapes: dict[str, tuple[int, ...]],
    seed: int,
    name: str,
    region: Region,
) -> Tensor:
    """Return a region of a parameter's initial weights. One factor is zero, so the run starts at the base."""
    if name.endswith((LINEAR_B, EMBEDDING_A, FACTOR_B, TOKEN_UPDATE)):
        return torch.zeros(shapes[name])[region]
    generator = torch.Generator().manual_seed(xxhash.xxh64_intdigest(f"{seed}/{name}".encode()))
    if name.endswith((LINEAR_A, FACTOR_A)):
        bound = shapes[name][-1] ** -0.5
        return torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)[region]
    if name.endswith(EMBEDDING_B):
        return torch.randn(shapes[name], generator=generator)[region]
    return base(canonical[base_name(name)], region)


def _keys_of_adapter(spec: ModelSpec, adapter: Adapter, config: LoraConfig) -> LoraConfig:
    """Return the `lora` keys with the adapter's values for those that are unset. Refuses a contradiction."""
    files, name = adapter.files, adapter.files.name
    _check_trainable(spec, adapter)
    rank, scale = files.rank_and_scale()
    if config.rank != rank and not config.rank_is_default:
        raise UsageError(
            f"lora.rank is {config.rank}, and the adapter in {name} has rank {rank}. Set lora.rank={rank} "
            f"to continue it, or {_MERGE_IT}."
        )
    config = replace(
        config,
        rank=rank,
        rank_is_default=None,
        alpha=config.alpha or scale * rank,
        quantize=config.quantize or files.base_quantization,
        dropout=files.settings.get("lora_dropout") if config.dropout is None else config.dropout,
        token_ids=(files.token_ids() or None) if config.token_ids is None else config.token_ids,
    )
    if not config.modules_to_save:
        config = _with_shortest(spec, config, "modules_to_save", adapter.saved_modules)
    if not config.targets:
        config = _with_shortest(spec, config, "targets", map(_target_name, adapter.updates))

    needed = {
        "modules_to_save": set(adapter.saved) - _saved_parameters(spec, config),
        "targets": set(map(_target_name, adapter.updates)) - _chosen(spec, config, "targets"),
        "token_ids": {f"token {token}" for token in set(files.token_ids()) - set(config.token_ids or ())},
    }
    for key, lacking in needed.items():
        if lacking:
            raise UsageError(
                f"lora.{key} leaves out {min(lacking)}, which the adapter in {name} has trained. Leave that "
                f"key unset to continue it, or {_MERGE_IT}."
            )
    return config


class _ContinuedAdapter:
    """The rank, the scale and the initial value of each part of an adapter that continues to train."""

    def __init__(self, spec: ModelSpec, adapter: Adapter, config: LoraConfig) -> None:
        """Take the spec without LoRA, and the config that `_keys_of_adapter` returned."""
        self.adapter, self.base, self.token_ids = adapter, spec.weights, config.token_ids or []
        self.canonical, self.vocab_size = canonical_names(spec.network), spec.added_rows.start
        self.ranks = {name: update.rank for name, update in adapter.updates.items()}
        # Another lora.alpha changes how fast the adapter learns. B is rescaled, so the model stays the same.
        has_own_alpha = abs(config.scale / adapter.files.rank_and_scale()[1] - 1) > 1e-9
        by_module = {name.rpartition(".")[0]: update.scale for name, update in adapter.updates.items()}
        self.scales = dict.fromkeys(by_module, config.scale) if has_own_alpha else by_module

    def weights(self, shapes: dict[str, tuple[int, ...]], fresh: Weights) -> Weights:
        """Return the initial weights of the model with LoRA. What the adapter lacks comes from `fresh`."""
        rows = {name.rpartition(".")[0] for name in shapes if name.endswith(f".{TOKEN_UPDATE}")}
        for name in self.adapter.tokens:
            if not {name.rpartition(".")[0], self.canonical[name].rpartition(".")[0]} & rows:
                raise UsageError(
                    f"The trainable_token_indices of the adapter in {self.adapter.files.name} cannot train "
                    f"on beside these lora keys; {_MERGE_IT}."
                )

        def read(name: str, region: Region) -> Tensor:
            read_stored: Callable[[Region], Tensor]
            value, saved, shape = self._trained(name), self.adapter.saved.get(name), shapes[name]
            if value is not None:
                read_stored, stored = value.__getitem__, tuple(value.shape)
            elif saved:
                read_stored, stored = saved.read, saved.shape
            else:
                return fresh(name, region)
            if stored == shape:
                return read_stored(region)
            dim = grown_dim(stored, shape, self.vocab_size)
            if dim is None:
                problem = f"has a tensor of {stored} where its base has one of {shape}"
                raise self.adapter.files.refusal(problem)
            return Grown(read_stored, shape, dim, self.vocab_size).read(region)

        return read

    def _trained(self, name: str) -> Tensor | None:
        """Return the adapter's value for a LoRA factor or a token update, or None if it has none."""
        if name.endswith(f".{TOKEN_UPDATE}"):
            return self._token_update(f"{name.rpartition('.')[0]}.weight")
        endings = ((LINEAR_A, LINEAR_B, ".weight"), (EMBEDDING_A, EMBEDDING_B, ".weight"))
        for of_a, of_b, own in (*endings, (FACTOR_A, FACTOR_B, "")):
            parameter = name.removesuffix(of_a).removesuffix(of_b) + own
            update = self.adapter.updates.get(parameter)
            if update and name.endswith((of_a, of_b)):
                a, b = update.factors()
                rescaling = update.scale / self.scales[parameter.rpartition(".")[0]]
                return a if name.endswith(of_a) else b * rescaling
        return None

    def _token_update(self, table: str) -> Tensor | None:
        """Return the difference between the token rows that the adapter stores and those of the base."""
        tokens = self.adapter.tokens.get(table)
        if not tokens:
            return None
        update = torch.zeros(len(self.token_ids), tokens.rows.shape[1])
        for token, row in zip(tokens.ids, tokens.rows.read(()), strict=True):
            region = full_region(self.adapter.shapes[table], (slice(token, token + 1),))
            update[self.token_ids.index(token)] = row - self.base(self.canonical[table], region)[0]
        return update


def _check_trainable(spec: ModelSpec, adapter: Adapter) -> None:
    """Refuse to continue an adapter with options that a run would not train as peft does."""
    settings = adapter.files.settings
    unties = spec.is_tied and adapter.files.changes_an_end()
    in_effect = {
        "use_dora": settings.get("use_dora"),
        "bias": settings.get("bias", "none") != "none" and any("bias" in name for name in adapter.replaced),
        "ensure_weight_tying": settings.get("ensure_weight_tying") and unties,
    }
    for option, applies in in_effect.items():
        if applies:
            raise UsageError(
                f"The adapter in {adapter.files.name} has {option}={settings[option]}, with which it cannot "
                f"continue to train; {_MERGE_IT}."
            )


def _with_shortest(spec: ModelSpec, config: LoraConfig, key: str, names: Iterable[str]) -> LoraConfig:
    """Return the config with `key` set to choose exactly `names`: by default, by endings, or in full."""
    wanted = list(names)
    endings = list(dict.fromkeys(name.rpartition(".")[2] for name in wanted))
    for value in ([], endings):
        candidate = replace(config, **{key: value})  # type: ignore[arg-type]
        with suppress(UsageError):
            if _chosen(spec, candidate, key) == set(wanted):
                return candidate
    return replace(config, **{key: wanted})  # type: ignore[arg-type]


def _chosen(spec: ModelSpec, config: LoraConfig, key: str) -> set[str]:
    """Return the names that `lora.modules_to_save` or `lora.targets` chooses."""
    if key == "modules_to_save":
        return set(choose_saved(spec.network, config))
    layers, bare = choose_targets(spec, config)
    return {*layers, *map(_target_name, bare)}


def _saved_parameters(spec: ModelSpec, config: LoraConfig) -> set[str]:
    modules = choose_saved(spec.network, config).items()
    return {name for own, module in modules for name, _ in module.named_parameters(own)}


def _target_name(parameter: str) -> str:
    return parameter.removesuffix(".weight")
