"""LoRA on stacks of experts and on routers, which hold bare parameters where other layers have a Linear.

The updates are peft's, but its wrapper would make every expert's matrix anew in each pass. Here the factors
are parameters of the stack, (experts, rank, in) and (experts, out, rank), so they go with their experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.modeling.experts import FACTOR_A, FACTOR_B
from launcher.modeling.spec import ModelSpec

# The names that an expert's matrices have in published files, where each is a layer of its own.
_HALVES = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3"))}
_OTHER_NAMES = {"down_proj": ("w2",)}


def candidates(spec: ModelSpec) -> dict[str, list[str]]:
    """For each parameter that can take an update, the names by which lora.targets may ask for it."""
    found: dict[str, list[str]] = {}
    if spec.mixture is None:
        return found
    for layer in spec.mixture.layers:
        for name, parameter in spec.network.get_submodule(layer.experts).named_parameters():
            if parameter.ndim == 3:
                aliases = [name, *_OTHER_NAMES.get(name, ()), *sum(_HALVES.get(name, ()), ())]
                found[f"{layer.experts}.{name}"] = [f"{layer.experts}.{alias}" for alias in aliases]
        if layer.router and type(spec.network.get_submodule(layer.router)) is not nn.Linear:
            found[f"{layer.router}.weight"] = [layer.router]
    return found


def choose_parameters(spec: ModelSpec, config: LoraConfig) -> dict[str, set[str]]:
    """The parameters that get an update, each with the entries of lora.targets that name it."""
    chosen = {}
    for name, aliases in candidates(spec).items():
        endings = {end for end in config.targets if any(f".{alias}".endswith(f".{end}") for alias in aliases)}
        if config.targets and not endings:
            continue
        last = {ending.rpartition(".")[2] for ending in endings}
        halves = [bool(last.intersection(half)) for half in _HALVES.get(name.rpartition(".")[2], ())]
        if any(halves) and not all(halves):
            raise UsageError(
                f"lora.targets has {min(endings)}, which is half of the experts' gate_up_proj; "
                "name both gate_proj and up_proj."
            )
        chosen[name] = endings
    return chosen


def add_factors(
    network: nn.Module, name: str, config: LoraConfig, rank: int | None, scale: float | None
) -> None:
    """Give a parameter its two factors, with the config's rank and scale unless it has its own."""
    assert config.rank
    owner, _, own = name.rpartition(".")
    module: Any = network.get_submodule(owner)
    *experts, outputs, inputs = network.get_parameter(name).shape
    if getattr(module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    rank = rank or config.rank * len(_HALVES.get(own, [own]))  # as if each half had its own
    module.register_parameter(own + FACTOR_A, nn.Parameter(torch.empty(*experts, rank, inputs)))
    module.register_parameter(own + FACTOR_B, nn.Parameter(torch.empty(*experts, outputs, rank)))
    module.lora_scale = scale or config.scale
    if not experts:
        compat.substitute_parameters(module, _updated_router)


def update_of(network: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """B @ A, in the layout of the parameter."""
    update = read(name + FACTOR_B) @ read(name + FACTOR_A)
    if getattr(network.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
        return update.mT
    return update


def read_for_peft(network: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Where peft takes (in, out) for (out, in), each of its factors is the other one of ours, transposed."""
    if getattr(network.get_submodule(name.rpartition(".")[0]), "peft_sees_transpose", False):
        for own, other in ((FACTOR_A, FACTOR_B), (FACTOR_B, FACTOR_A)):
            if name.endswith(own):
                return as_peft_factor(name, read(name.removesuffix(own) + other).mT)
    return as_peft_factor(name, read(name))


def as_peft_factor(name: str, factor: Tensor) -> Tensor:
    """peft keeps all experts' factors in one matrix: A expert by expert, and B rank by rank."""
    if factor.ndim != 3 or not name.endswith((FACTOR_A, FACTOR_B)):
        return factor
    if name.endswith(FACTOR_A):
        return factor.flatten(0, 1)
    return factor.permute(1, 2, 0).flatten(1)


def _updated_router(router: Any) -> dict[str, Tensor]:
    """Return the router's weight with its update added. The matrix is small."""
    update = getattr(router, f"weight{FACTOR_B}") @ getattr(router, f"weight{FACTOR_A}")
    return {"weight": router.weight + router.lora_scale * update}
