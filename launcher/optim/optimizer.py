"""The optimizer of a run: fused AdamW, with Muon for the blocks' matrices when asked, or a user's own."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from launcher.common import compat
from launcher.common.errors import UsageError, first_line
from launcher.config.step import OptimConfig
from launcher.config.targets import check_args, import_callable
from launcher.optim.groups import Rates
from launcher.optim.muon import Muon
from launcher.parallel.mesh import Mesh, local

_SELF_TEST_STEPS = 3


class Optimizer:
    """Updates this rank's shards, with one torch optimizer or, for Muon, two."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        rates: Mapping[str, Rates],
        config: OptimConfig,
        mesh: Mesh,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`dtype` is the compute dtype, and `device` holds the optimizer's state. Collective."""
        self.parameters, self.rates, self.device = parameters, rates, device
        self.is_custom = config.name == "custom"
        self.parts: list[torch.optim.Optimizer] = []
        self.given: dict[str, Tensor] = dict(parameters)  # what the parts update
        if self.is_custom:
            self._build_custom(config, mesh)
            return
        matrices = {name: p for name, p in self.given.items() if rates[name].by_muon}
        rest = {name: p for name, p in self.given.items() if name not in matrices}
        if config.name == "muon":
            self.parts.append(Muon(parameter_groups(matrices, rates), config, mesh, dtype))
        self.parts.append(self._adamw(parameter_groups(rest, rates), config))
        self.skip_if(torch.tensor(False, device=self.device))

    def skip_if(self, skip: Tensor) -> None:
        """Make steps leave the weights and the state unchanged while `skip` is true. Not if `is_custom`."""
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

    def _build_custom(self, config: OptimConfig, mesh: Mesh) -> None:
        if mesh.shards * mesh.shape.tp == 1:  # full tensors, on which any optimizer works
            self.given = {name: nn.Parameter(local(parameter)) for name, parameter in self.given.items()}
        mesh.world.run_and_sync_errors(partial(check_sharding_is_exact, config, self.given, mesh))
        if self.given:  # a pipeline stage may be all frozen
            self.parts.append(build_custom_optimizer(config, parameter_groups(self.given, self.rates)))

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
    """Return torch's parameter groups: one for each learning rate and decay, and at least one."""
    members: dict[Rates, list[Tensor]] = {}
    for name, parameter in parameters.items():
        members.setdefault(rates[name], []).append(parameter)
    return [
        {"params": found, "lr_scale": rate.lr_scale, "weight_decay": rate.weight_decay}
        for rate, found in members.items()
    ] or [{"params": [], "lr_scale": 1.0}]


def build_custom_optimizer(config: OptimConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """Return the optimizer that `optim.target` names, or raise a UsageError if it cannot be used."""
    constructor, name = import_callable("optim.target", config.target), f"optim.target={config.target}"
    args = {"lr": config.lr, "weight_decay": config.weight_decay, **config.args}
    taken = inspect.signature(constructor).parameters
    if "weight_decay" not in taken and all(p.kind != p.VAR_KEYWORD for p in taken.values()):
        del args["weight_decay"]
        if config.weight_decay or any(group.weight_decay for group in config.groups):
            raise UsageError(f"{name} takes no weight_decay; set optim.weight_decay=0, in optim.groups too.")
    check_args("optim.args", constructor, 1, args)
    try:
        optimizer = constructor([{**group, "lr": config.lr * group["lr_scale"]} for group in groups], **args)
    except (ValueError, RuntimeError, TypeError) as error:
        raise UsageError(f"{name} refuses its arguments ({first_line(error)}); fix optim.args.") from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"{name} gives a {type(optimizer).__name__}; give a torch.optim.Optimizer.")
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        raise UsageError(
            f"{name} computes the loss again in its step; use one that needs no closure."
        ) from None
    for group in optimizer.param_groups:  # a constructor may make groups of its own
        group.setdefault("lr_scale", 1.0)
    return optimizer


def check_sharding_is_exact(config: OptimConfig, parameters: Mapping[str, Tensor], mesh: Mesh) -> None:
    """Refuse a user's optimizer whose result would depend on the mesh. Collective.

    Two new instances of it take a few steps on random tensors: one unsharded, and one sharded like
    `parameters`.
    """
    if mesh.world.size == 1 or not parameters:
        return
    kinds: dict[object, Any] = {}
    for parameter in sorted(parameters.values(), key=Tensor.numel):
        kinds.setdefault((parameter.ndim, getattr(parameter, "placements", None)), parameter)
    models = list(kinds.values())
    generator = torch.Generator().manual_seed(0)

    def drawn(model: Tensor) -> tuple[Tensor, Tensor]:
        full = torch.randn(model.shape, generator=generator).to(local(model).device)
        part = full[compat.local_region(model)].clone()
        return full, compat.with_local(model, part) if isinstance(model, DTensor) else part

    unsharded, shards = ([nn.Parameter(x) for x in xs] for xs in zip(*map(drawn, models), strict=True))
    if mesh.shape.pp > 1:  # it stands for the other stages' parameters, which this rank's optimizer lacks
        unsharded.append(nn.Parameter(drawn(models[-1])[0]))
    initial = [full.detach().clone() for full in unsharded]
    plain, sharded = (
        build_custom_optimizer(config, [{"params": own, "lr_scale": 1.0}]) for own in (unsharded, shards)
    )
    try:
        for _ in range(_SELF_TEST_STEPS):
            unsharded[-1].grad = 10 * drawn(models[-1])[0]
            for model, full, shard in zip(models, unsharded, shards, strict=False):
                full.grad, shard.grad = drawn(model)
            plain.step()
            with implicit_replication():
                sharded.step()
    except Exception as error:
        raise _refusal(config, f"fails in a self-test on sharded tensors ({first_line(error)})") from None

    for before, full, shard in zip(initial, unsharded, shards, strict=False):
        difference = (local(shard) - full.detach()[compat.local_region(shard)]).norm()
        if not difference <= 1e-3 * (full.detach() - before).norm() + 1e-6 * before.norm():
            raise _refusal(config, "updates a shard otherwise than the same part of a whole tensor")
        if not _same_unsharded_state(plain.state[full], sharded.state[shard]):
            raise _refusal(config, "keeps state of one rank's shard in a plain tensor, which cannot be saved")


def _same_unsharded_state(plain: Any, sharded: Any) -> bool:
    pairs = zip(compat.tensors_in(plain), compat.tensors_in(sharded), strict=False)
    return all(isinstance(found, DTensor) or found.shape == expected.shape for expected, found in pairs)


def _refusal(config: OptimConfig, fault: str) -> UsageError:
    return UsageError(
        f"optim.target={config.target} {fault}, so its result would depend on the mesh. Use mesh=ddp, "
        "where every rank has whole tensors; if it draws random numbers, use one rank. To be sharded it "
        "must keep to DTensor's operations and, under mesh.pp, have nothing shared between parameters."
    )
