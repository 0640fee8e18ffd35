"""LoRA: peft's layers put into any spec, with first weights that do not depend on the mesh."""

import math
import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import peft
import torch
import xxhash
from peft.tuners.lora import Embedding
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.config.model import LoraConfig
from launcher.modeling.experts import FACTOR_A, FACTOR_B
from launcher.modeling.head import TOKEN_UPDATE
from launcher.modeling.lora_experts import add_factors, choose_parameters
from launcher.modeling.lora_start import (
    EMBEDDING_A,
    EMBEDDING_B,
    LINEAR_A,
    LINEAR_B,
    AdapterStart,
    keys_of_adapter,
)
from launcher.modeling.lora_targets import choose_saved, choose_targets
from launcher.modeling.lora_tokens import add_token_updates
from launcher.modeling.spec import ModelSpec, Region, Weights, canonical_names, meta_parameters, sample_region

ADAPTER_ENDINGS = (LINEAR_A, LINEAR_B, EMBEDDING_A, EMBEDDING_B, FACTOR_A, FACTOR_B, f".{TOKEN_UPDATE}")


class LoraEmbedding(Embedding):
    """Sums a token's gradients in fp32. A CPU would sum in 16 bits, and lose more in a larger micro-batch."""

    def _embed(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super()._embed(input, weight.float(), *args, **kwargs).to(weight.dtype)


def with_lora(spec: ModelSpec, config: LoraConfig, seed: int) -> ModelSpec:
    """Changes the spec's network in place."""
    network = spec.network.requires_grad_(False)
    identity, start = spec.identity, None
    if spec.adapter:
        config = keys_of_adapter(spec, spec.adapter, config)
        start = AdapterStart(spec, spec.adapter, config)
    ranks, scales = (start.ranks, start.scales) if start else ({}, {})
    if uneven := {name: scale for name, scale in scales.items() if not math.isclose(scale, config.scale)}:
        identity = {**identity, "adapter's alpha_pattern": uneven}
    if not config.save_base:
        identity = {**identity, "sample of the frozen weights": _fingerprint(spec)}
    first_names, saved = canonical_names(network), choose_saved(network, config)
    bare = choose_parameters(spec, config)
    targets = choose_targets(spec, config, saved, {ending for endings in bare.values() for ending in endings})
    with meta_parameters(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # a merged export ends the tie
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
        if targets:
            own = {name: (ranks[f"{name}.weight"], scales[name]) for name in targets if name in scales}
            peft.inject_adapter_in_model(peft_config(config, targets, own), network)
        for name in bare:
            if not name.startswith(tuple(f"{whole}." for whole in saved)):
                add_factors(network, name, config, ranks.get(name), scales.get(name.rpartition(".")[0]))
    for layer in map(network.get_submodule, targets):
        if isinstance(layer, Embedding):
            layer.__class__ = LoraEmbedding
    for module in saved.values():
        _train_a_copy(module)
    if config.token_ids:
        add_token_updates(spec, config.token_ids)
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    weights: Weights = partial(_first_weights, spec.weights, first_names, shapes, seed)
    if start:
        weights = start.weights(shapes, weights)
    base = frozenset(name for name, parameter in network.named_parameters() if not parameter.requires_grad)
    spec = replace(spec, weights=weights, identity=identity, drawn=(), lora=config)
    return replace(spec, saved_base=base) if config.save_base else replace(spec, lora_base=base)


def peft_config(
    config: LoraConfig, targets: dict[str, nn.Module], own: dict[str, tuple[int, float]], **more: Any
) -> peft.LoraConfig:
    """`own` has the rank and the scale of layers and parameters, which may differ from the config's."""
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


def base_name(name: str) -> str:
    """A parameter's name in the model without LoRA."""
    return name.replace(".base_layer.", ".")


def _train_a_copy(module: nn.Module) -> None:
    """As in peft, this ends a tie with a weight outside the module."""
    copies = {parameter: nn.Parameter(torch.empty_like(parameter)) for parameter in module.parameters()}
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, copies[parameter])


def _first_weights(
    base: Weights,
    first_names: dict[str, str],
    shapes: dict[str, torch.Size],
    seed: int,
    name: str,
    region: Region,
) -> Tensor:
    """As in peft: one factor is zero, so that the run starts at the base model."""
    if name.endswith((LINEAR_B, EMBEDDING_A, FACTOR_B, TOKEN_UPDATE)):
        return torch.zeros(shapes[name])[region]
    generator = torch.Generator().manual_seed(xxhash.xxh64_intdigest(f"{seed}/{name}".encode()))
    if name.endswith((LINEAR_A, FACTOR_A)):
        bound = shapes[name][-1] ** -0.5
        return torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)[region]
    if name.endswith(EMBEDDING_B):
        return torch.randn(shapes[name], generator=generator)[region]
    return base(first_names[base_name(name)], region)


def _fingerprint(spec: ModelSpec) -> str:
    """Checkpoints leave the frozen weights out, so they must know them again. Some rows of each will do."""
    digest = xxhash.xxh64()
    for name, parameter in spec.network.named_parameters():
        shape = list(parameter.shape)
        if spec.has_added_rows(name):  # a base is the same base with more tokens
            shape[0] = spec.added_rows.start
        digest.update(spec.weights(name, sample_region(shape)).numpy().tobytes())
    return digest.hexdigest()
