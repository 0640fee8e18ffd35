"""Choosing the modules and parameters that the `lora` keys name."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.modeling.lora.updates import HALVES
from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find

Modules = dict[str, nn.Module]

_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # as peft lists them
_OTHER_NAMES = {"down_proj": ("w2",)}


def choose_targets(spec: ModelSpec, config: LoraConfig) -> tuple[Modules, list[str]]:
    """Return the layers that get an adapter, and the parameters of experts and routers that get one."""
    saved, bare = choose_saved(spec.network, config), _choose_parameters(spec, config)
    layers = _choose_layers(spec, config, saved, {ending for endings in bare.values() for ending in endings})
    return layers, [name for name in bare if not _is_inside(name, saved)]


def _choose_layers(spec: ModelSpec, config: LoraConfig, saved: Modules, in_experts: set[str]) -> Modules:
    """Return the layers that `lora.targets` names, in the blocks or else outside them.

    `in_experts` has the entries that name parameters of experts, and so need not match a layer.
    """
    plan = spec.plan
    layers = {name: module for name, module in spec.network.named_modules() if _takes_lora(module)}
    kind = getattr(getattr(spec.network, "config", None), "model_type", None)
    if kind in _MAMBAS:
        if any(ending.endswith("out_proj") for ending in config.targets or ()):
            raise UsageError(
                f"peft takes no adapter on the out_proj of a {kind}; take it out of lora.targets."
            )
        layers = {name: module for name, module in layers.items() if not name.endswith(".out_proj")}
    in_blocks = {
        name: module
        for name, module in layers.items()
        if (not plan.blocks or _is_inside(name, [plan.blocks]))
        and name != plan.head
        and not isinstance(module, nn.Embedding)
    }
    if not config.targets:
        if not in_blocks:
            raise UsageError(
                "LoRA needs linear layers in the model's blocks, and it has none; remove lora.rank."
            )
        return _unsaved(in_blocks, saved, "every linear layer of the blocks")
    targets: Modules = {}
    for ending in config.targets:
        found = _ending_in(ending, in_blocks)
        if ending in in_experts and not found:
            continue
        found = found or _ending_in(ending, layers)
        if not found:
            raise UsageError(
                f"lora.targets has {ending}, which is no linear layer or embedding; use {_endings(layers)}. "
                "Other modules can train whole, by lora.modules_to_save."
            )
        targets |= _unsaved(found, saved, ending)
    return targets


def choose_saved(network: nn.Module, config: LoraConfig) -> Modules:
    """Return the modules of `lora.modules_to_save`, except those that lie inside another of them."""
    modules = {
        name: module
        for name, module in network.named_modules()
        if name and type(module).forward is not nn.Module.forward and list(module.parameters())
    }
    saved: Modules = {}
    for ending in config.modules_to_save:
        found = _ending_in(ending, modules)
        if not found:
            raise UsageError(
                f"lora.modules_to_save has {ending}, which is no layer with weights; use {_endings(modules)}."
            )
        saved |= found
    return {name: module for name, module in saved.items() if not _is_inside(name.rpartition(".")[0], saved)}


def _takes_lora(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding):  # of all that a subclass may do to its rows, peft knows this scale
        return type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return type(module) in (nn.Linear, Conv1D)


def _unsaved(layers: Modules, saved: Modules, what: str) -> Modules:
    """Return the layers outside the `saved` modules. Refuse a config that leaves none."""
    rest = {name: module for name, module in layers.items() if not _is_inside(name, saved)}
    if rest:
        return rest
    raise UsageError(
        f"lora.modules_to_save trains {what} whole, which leaves LoRA nothing there; "
        "take it out of that key, or name other layers in lora.targets."
    )


def _ending_in(ending: str, modules: Modules) -> Modules:
    return {name: module for name, module in modules.items() if f".{name}".endswith(f".{ending}")}


def _is_inside(name: str, parents: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _endings(modules: Modules) -> str:
    last = (name.rpartition(".")[2] for name in modules)
    return ", ".join(dict.fromkeys(word for word in last if not word.isdigit()))


def _bare_parameters(spec: ModelSpec) -> dict[str, list[str]]:
    """Return the parameters of experts and routers, each with the names by which `lora.targets` may ask."""
    found: dict[str, list[str]] = {}
    if spec.moe is None:
        return found
    for layer in spec.moe.layers:
        for name, parameter in spec.network.get_submodule(layer.experts).named_parameters():
            if parameter.ndim == 3:
                aliases = [name, *_OTHER_NAMES.get(name, ()), *sum(HALVES.get(name, ()), ())]
                found[f"{layer.experts}.{name}"] = [f"{layer.experts}.{alias}" for alias in aliases]
        if layer.router and type(spec.network.get_submodule(layer.router)) is not nn.Linear:
            found[f"{layer.router}.weight"] = [layer.router]
    return found


def _choose_parameters(spec: ModelSpec, config: LoraConfig) -> dict[str, set[str]]:
    """Return the parameters that get an update, each with the entries of `lora.targets` that name it."""
    chosen = {}
    for name, aliases in _bare_parameters(spec).items():
        endings = {end for end in config.targets if any(f".{alias}".endswith(f".{end}") for alias in aliases)}
        if config.targets and not endings:
            continue
        last = {ending.rpartition(".")[2] for ending in endings}
        halves = [bool(last.intersection(half)) for half in HALVES.get(name.rpartition(".")[2], ())]
        if any(halves) and not all(halves):
            raise UsageError(
                f"lora.targets has {min(endings)}, which is half of the experts' gate_up_proj; "
                "name both gate_proj and up_proj."
            )
        chosen[name] = endings
    return chosen


def frozen_ends(spec: ModelSpec) -> list[Any]:
    """Return the embedding and the output head, where they are frozen and LoRA can update single rows."""
    ends = [module for name in (spec.plan.embedding, spec.plan.head) if (module := find(spec.network, name))]
    frozen = [end for end in ends if _takes_lora(end) and not end.weight.requires_grad]
    is_tied = len(ends) == 2 and ends[0].weight is ends[1].weight
    return [] if is_tied and len(frozen) < 2 else frozen
