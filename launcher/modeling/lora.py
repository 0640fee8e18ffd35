"""LoRA: peft's layers put into any spec, with first weights that do not depend on the mesh."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import peft
import torch
import xxhash
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.config.model import LoraConfig
from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.modeling.spec import ModelSpec, Region, Weights, meta_parameters, sample_region

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def with_lora(spec: ModelSpec, config: LoraConfig, seed: int) -> ModelSpec:
    """Changes the spec's network in place."""
    network = spec.network.requires_grad_(False)
    identity = {**spec.identity, "sample of the frozen weights": _fingerprint(spec)}
    with meta_parameters():
        peft.inject_adapter_in_model(_peft_config(config, _targets(spec, config)), network)
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    return replace(spec, weights=partial(_first_weights, spec.weights, shapes, seed), identity=identity)


def merged(
    network: nn.Module, read: Callable[[str], Tensor], config: LoraConfig
) -> Iterator[tuple[str, Tensor]]:
    """The weights of the base model, with each update added, under their names without LoRA."""
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            continue
        tensor, layer = read(name), name.removesuffix(".base_layer.weight")
        if layer != name:
            update = read(layer + _B) @ read(layer + _A) * config.scale
            tensor = tensor + (update.T if network.get_submodule(layer).fan_in_fan_out else update)
        yield name.replace(".base_layer.", "."), tensor


def adapter_of(
    network: nn.Module, config: Config, published: Callable[[str], str]
) -> tuple[peft.LoraConfig, dict[str, str]]:
    """peft's config, and the key in its file of each parameter that trains."""
    changed = [key for key in config.model.overrides if "drop" not in key]  # dropout is training's affair
    if changed or config.model.rope_theta or config.model.rope_scaling:
        raise UsageError(
            "An adapter cannot carry this run's changes to the model's config; export it merged."
        )
    names = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
    layers = [name.removesuffix(_A) for name in names if name.endswith(_A)]
    targets = {published(layer): network.get_submodule(f"{layer}.base_layer") for layer in layers}
    settings = _peft_config(
        config.lora, targets, task_type="CAUSAL_LM", base_model_name_or_path=config.model.path
    )
    return settings, {name: f"base_model.model.{published(name).replace('.default.', '.')}" for name in names}


def _targets(spec: ModelSpec, config: LoraConfig) -> dict[str, nn.Module]:
    plan = spec.plan
    linears = {
        name: module
        for name, module in spec.network.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and name.startswith(f"{plan.blocks}." if plan.blocks else "")
        and name != plan.head
    }

    def matching(ending: str) -> dict[str, nn.Module]:
        return {name: module for name, module in linears.items() if f".{name}".endswith(f".{ending}")}

    if not linears:
        raise UsageError("LoRA needs linear layers in the model's blocks, and it has none; remove lora.rank.")
    if missing := [ending for ending in config.targets if not matching(ending)]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
        raise UsageError(f"lora.targets has {missing[0]}, which is no linear layer of a block; use {known}.")
    return {name: module for ending in config.targets for name, module in matching(ending).items()} or linears


def _peft_config(config: LoraConfig, targets: dict[str, nn.Module], **more: Any) -> peft.LoraConfig:
    assert config.rank
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        lora_dropout=config.dropout,
        target_modules=list(targets),
        fan_in_fan_out=any(
            isinstance(module, Conv1D) for module in targets.values()
        ),  # GPT-2 stores (in, out)
        **more,
    )


def _first_weights(
    base: Weights, shapes: dict[str, torch.Size], seed: int, name: str, region: Region
) -> Tensor:
    """As in peft: B is zero, so that the run starts at the base model."""
    if name.endswith(_B):
        return torch.zeros(shapes[name])[region]
    if name.endswith(_A):
        generator = torch.Generator().manual_seed(xxhash.xxh64_intdigest(f"{seed}/{name}".encode()))
        bound = shapes[name][1] ** -0.5
        return torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)[region]
    return base(name.replace(".base_layer.", "."), region)


def _fingerprint(spec: ModelSpec) -> str:
    """Checkpoints leave the frozen weights out, so they must know them again. Some rows of each will do."""
    digest = xxhash.xxh64()
    for name, parameter in spec.network.named_parameters():
        digest.update(spec.weights(name, sample_region(parameter.shape)).numpy().tobytes())
    return digest.hexdigest()
