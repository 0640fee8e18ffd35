"""Choosing each parameter's learning-rate scale, weight decay and optimizer, from `optim.groups`."""

import logging
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from launcher.config.step import OptimConfig, ParameterGroup
from launcher.modeling.spec import ModelSpec, canonical_names

log = logging.getLogger(__name__)

_NORM_CLASS = re.compile(r"Norm(Gated|\d[dD])?$")
_NORM_OR_BIAS = re.compile(r"(^|[._])bias(es)?$|norm[._](weight|gain|scale)$")


@dataclass(frozen=True)
class Rates:
    """How the optimizer treats one parameter."""

    lr_scale: float
    weight_decay: float
    by_muon: bool


def choose_rates(spec: ModelSpec, config: OptimConfig) -> dict[str, Rates]:
    """Return the `Rates` of each trainable parameter. The network must not be sharded or cut into stages."""
    trainable = [name for name, parameter in spec.network.named_parameters() if parameter.requires_grad]
    aliases, chosen = canonical_names(spec.network), dict[str, ParameterGroup]()
    for group in config.groups:
        names = {first for name, first in aliases.items() if fnmatchcase(name, group.match)}
        if names and not names.intersection(trainable) - chosen.keys():
            log.warning("optim.groups: all that %s matches is frozen, or in an earlier group.", group.match)
        chosen = dict.fromkeys(names, group) | chosen

    rates = {}
    for name in trainable:
        group, is_spared = chosen.get(name, ParameterGroup("*")), is_norm_or_bias(spec.network, name)
        decay = group.weight_decay
        if decay is None:
            decay = 0.0 if is_spared else config.weight_decay
        by_muon = config.name == "muon" and not is_spared and _is_block_matrix(spec, name)
        is_excepted = any(fnmatchcase(name, glob) for glob in config.adamw_for)
        rates[name] = Rates(group.lr_scale, decay, by_muon and not is_excepted)
    return rates


def is_norm_or_bias(network: nn.Module, name: str) -> bool:
    """Return True for a norm's weight or a bias, also if it has a row for each head or each expert."""
    owner = network.get_submodule(name.rpartition(".")[0])
    if network.get_parameter(name).ndim <= 1:  # a vector can only scale or shift
        return True
    if isinstance(owner, nn.Linear | nn.Embedding):
        return False
    is_leaf = next(owner.children(), None) is None
    is_norm = is_leaf and any(_NORM_CLASS.search(kind.__name__) for kind in type(owner).__mro__)
    return is_norm or bool(_NORM_OR_BIAS.search(name))


def _is_block_matrix(spec: ModelSpec, name: str) -> bool:
    plan = spec.plan
    if any(end and name.startswith(f"{end}.") for end in (plan.embedding, plan.head)):
        return False
    if spec.network.get_parameter(name).ndim == 3:  # Muon takes each expert's matrix on its own
        return name.rpartition(".")[0] in plan.experts
    in_blocks = not plan.blocks or name.startswith(f"{plan.blocks}.")
    return in_blocks and spec.network.get_parameter(name).ndim == 2
