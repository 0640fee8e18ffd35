"""The optimizer of a run: fused AdamW, with Muon for the blocks' matrices when asked, or a user's own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication

from launcher.config.step import OptimConfig
from launcher.modeling.parameters import Rates
from launcher.parallel.mesh import local
from launcher.train.custom_optim import check_exact, construct
from launcher.train.model import ShardedModel
from launcher.train.muon import Muon


class Optimizer:
    def __init__(self, model: ShardedModel, config: OptimConfig) -> None:
        """Collective."""
        self.parameters, self.device = model.trainable, model.state_device
        self.is_custom = config.name == "custom"
        self.parts: list[torch.optim.Optimizer] = []
        self.given: dict[str, Tensor] = dict(model.trainable)  # what the parts update
        if self.is_custom:
            self._build_custom(model, config)
            return
        matrices = {name: p for name, p in self.given.items() if model.rates[name].by_muon}
        rest = {name: p for name, p in self.given.items() if name not in matrices}
        if config.name == "muon":
            self.parts.append(Muon(parameter_groups(matrices, model.rates), config, model.mesh, model.dtype))
        self.parts.append(self._adamw(parameter_groups(rest, model.rates), config))
        self.skip_if(torch.tensor(False, device=self.device))

    def skip_if(self, skip: Tensor) -> None:
        """While `skip` is true, a step leaves weights and state as they are. Not if `is_custom`."""
        for part in self.parts:
            part.found_inf = skip.float()  # type: ignore[attr-defined]  # as a GradScaler tells it

    def step(self, lr: float) -> None:
        for name, given in self.given.items():
            if given is not (parameter := self.parameters[name]):
                given.data = local(parameter)
                given.grad = None if parameter.grad is None else local(parameter.grad)
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = lr * group["lr_scale"]
            with implicit_replication():  # a user's optimizer may mix plain tensors with the sharded ones
                part.step()

    def zero_grad(self) -> None:
        for parameter in (*self.parameters.values(), *self.given.values()):
            parameter.grad = None

    def _build_custom(self, model: ShardedModel, config: OptimConfig) -> None:
        mesh = model.mesh
        if mesh.shards * mesh.shape.tp == 1:  # whole tensors, on which any optimizer works
            self.given = {name: nn.Parameter(local(parameter)) for name, parameter in self.given.items()}
        mesh.world.together(partial(check_exact, config, self.given, mesh))
        if self.given:  # a pipeline stage may be all frozen
            self.parts.append(construct(config, parameter_groups(self.given, model.rates)))

    def _adamw(self, groups: list[dict[str, Any]], config: OptimConfig) -> torch.optim.AdamW:
        adamw = torch.optim.AdamW(groups, config.peak_lr, config.betas, config.eps, fused=True)
        # Made now rather than by a first step, so that a checkpoint always has somewhere to load into.
        for group in groups:
            for parameter in group["params"]:
                adamw.state[parameter] = {
                    "step": torch.zeros((), device=self.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return adamw


def parameter_groups(parameters: Mapping[str, Tensor], rates: Mapping[str, Rates]) -> list[dict[str, Any]]:
    """As torch's optimizers take them: one for each rate and decay, and at least one."""
    members: dict[Rates, list[Tensor]] = {}
    for name, parameter in parameters.items():
        members.setdefault(rates[name], []).append(parameter)
    return [
        {"params": found, "lr_scale": rate.lr_scale, "weight_decay": rate.weight_decay}
        for rate, found in members.items()
    ] or [{"params": [], "lr_scale": 1.0}]
