"""Which modules FSDP gathers and frees as one."""

from collections import Counter

from torch import nn

from launcher.config.schema import FsdpConfig
from launcher.errors import UsageError
from launcher.parallel.plan import ParallelPlan, find


def choose_units(network: nn.Module, plan: ParallelPlan, config: FsdpConfig) -> list[nn.Module]:
    """The units in the order of the forward pass, each before its own parts. The root takes the rest."""
    candidates = _candidates(network, plan)
    if config.wrap == "root":
        return []
    if config.wrap == "block":
        whole = [find(network, plan.embedding), *plan.blocks_of(network)]
        return [module for module in candidates if module in whole]
    if config.wrap == "size":
        return _by_size(candidates, config.wrap_min_params)
    return [module for module in candidates if type(module).__name__ in _class_names(config)]


def check_class_names(network: nn.Module, plan: ParallelPlan, config: FsdpConfig) -> None:
    if config.wrap in ("root", "block", "size"):
        return
    present = {type(module).__name__ for module in _candidates(network, plan)}
    if missing := _class_names(config) - present:
        raise UsageError(
            f"fsdp.wrap={config.wrap}: no class named {min(missing)} can be a unit in this model; "
            f"use {', '.join(['block', 'root', 'size', *sorted(present)])}."
        )


def _class_names(config: FsdpConfig) -> set[str]:
    return {name.strip() for name in config.wrap.split(",")}


def _candidates(network: nn.Module, plan: ParallelPlan) -> list[nn.Module]:
    """Modules whose `forward` runs, so that FSDP's hooks do, and which share no weight with another."""
    uses = count_uses(network)
    tops = [find(network, plan.embedding), *plan.blocks_of(network)]
    return [
        module
        for top in tops
        if top is not None
        for module in top.modules()
        if type(module).forward is not nn.Module.forward
        and (own := count_uses(module))
        and all(uses[parameter] == count for parameter, count in own.items())
    ]


def count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _by_size(candidates: list[nn.Module], least: int) -> list[nn.Module]:
    """From the leaves up: each module with that many parameters which no smaller unit has taken."""
    taken: set[nn.Parameter] = set()
    units = []
    for module in reversed(candidates):
        free = set(module.parameters()) - taken
        if sum(parameter.numel() for parameter in free) >= least:
            taken |= free
            units.append(module)
    return units[::-1]
