"""The optimizer of a run, with its state addressed by parameter name."""

import torch
from torch import Tensor

from launcher.config.step import OptimConfig
from launcher.train.model import ShardedModel
from launcher.train.muon import Muon, muon_names


class Optimizer:
    """Fused AdamW, with Muon for the blocks' matrices when asked. Weight decay spares norms and biases."""

    def __init__(self, model: ShardedModel, config: OptimConfig) -> None:
        """Collective."""
        self.parameters = model.trainable
        self.device = model.state_device
        self.parts: list[torch.optim.Optimizer] = []
        rest = dict(model.trainable)
        if config.name == "muon":
            names = muon_names(rest, model.spec.plan)
            self.parts.append(Muon([rest.pop(name) for name in names], config, model.mesh, model.dtype))

        groups = [
            {"params": [p for p in rest.values() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in rest.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        adamw = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        # Made now rather than by a first step, so that a checkpoint always has somewhere to load into.
        for parameter in rest.values():
            adamw.state[parameter] = {
                "step": torch.zeros((), device=self.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self.parts.append(adamw)
        self.skip_if(torch.tensor(False, device=self.device))

    def skip_if(self, skip: Tensor) -> None:
        """While `skip` is true, a step leaves weights and state as they are, whatever the gradients hold."""
        for part in self.parts:
            part.found_inf = skip.float()  # type: ignore[attr-defined]  # as a GradScaler tells it

    def step(self, lr: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = lr
            part.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors: loading into them restores the optimizer."""
        return {
            name: part.state[parameter]
            for name, parameter in self.parameters.items()
            for part in self.parts
            if parameter in part.state
        }
