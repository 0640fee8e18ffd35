"""Sampling from the weights that are being trained, however the mesh has split them.

The sampler has a network of its own with no weights, which is free of the trainer's hooks. For a batch of
rollouts it is lent the trainer's weights, gathered in the compute dtype. A weight that a rank already holds
whole in that dtype is not copied, and one that is held in 4 bits is dequantised.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from launcher.common import compat
from launcher.common.progress import tick
from launcher.generation.predictor import Predictor
from launcher.kernels.matmul import matmul_dtype, route_matmuls
from launcher.kernels.nf4 import PACKED
from launcher.modeling.spec import ModelSpec, canonical_names
from launcher.parallel.mesh import local
from launcher.parallel.world import World

_Places = dict[
    str, list[tuple[nn.Module, str]]
]  # by a weight's name, the modules and attributes that hold it


class LivePredictor(Predictor):
    def __init__(
        self,
        spec: ModelSpec,
        context: int,
        world: World,
        dtype: torch.dtype,
        gathers: bool,
        stages: dist.ProcessGroup | None = None,
    ) -> None:
        """`spec` has an unsharded network of its own. With `gathers`, each pass gathers each block anew.

        `stages` are the ranks of this one's pipeline, each of which has only some of the weights.
        """
        super().__init__(spec, context, world.device, world)
        self.dtype, self.gathers = dtype, gathers
        self.stages, self.stage_of = stages, dict[str, int]()
        self.shards: Mapping[str, Tensor] = {}
        network = self.network.requires_grad_(False)
        if matmul_dtype(dtype, self.device) != dtype:
            route_matmuls(network, dtype, self.device)
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

        self.resident: _Places = {}
        for name, first in canonical_names(network).items():
            owner, _, attribute = name.rpartition(".")
            self.resident.setdefault(first, []).append((network.get_submodule(owner), attribute))
        for block in spec.plan.blocks_of(network) if gathers else ():
            inside = set(block.modules())
            names = [
                name for name, places in self.resident.items() if {owner for owner, _ in places} <= inside
            ]
            own = {name: self.resident.pop(name) for name in names}
            block.register_forward_pre_hook(partial(self._gather, own))
            block.register_forward_hook(partial(self._release, own))
        self.eval()

    @contextmanager
    def using(self, shards: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """Predict with the trainer's current parameters and buffers within this block. Collective."""
        self.shards = shards
        if self.stages:
            found: list[Any] = [None] * self.stages.size()
            dist.all_gather_object(
                found, (list(shards), {name: value.cpu() for name, value in buffers.items()}), self.stages
            )
            self.stage_of = {name: stage for stage, (names, _) in enumerate(found) for name in names}
            buffers = {name: value for _, own in found for name, value in own.items()}
        for name, buffer in buffers.items():
            self.network.get_buffer(name).copy_(buffer)
        self._gather(self.resident)
        try:
            yield
        finally:
            self._release(self.resident)

    def _gather(self, places: _Places, *_: Any) -> None:
        for name, owners in places.items():
            tick()
            form = self.spec.quantized.get(name)
            key, dtype = (name + PACKED, torch.float32) if form else (name, self.dtype)
            if key in self.shards:
                shard = self.shards[key]
                weight = local(shard).to(self.device, dtype)
                if isinstance(shard, DTensor):
                    weight = _whole(compat.with_local(shard, weight))
            else:
                shape = form.packed_shape if form else getattr(*owners[0]).shape
                weight = torch.empty(shape, dtype=dtype, device=self.device)
            if self.stages:
                weight = weight.contiguous()
                dist.broadcast(weight, group=self.stages, group_src=self.stage_of[key])
            _assign(owners, form.unpack(weight, self.dtype) if form else weight)

    def _release(self, places: _Places, *_: Any) -> None:
        for owners in places.values():
            _assign(owners, getattr(*owners[0]).to("meta"))


def _whole(weight: DTensor) -> Tensor:
    """Gather a weight over one dimension of its mesh after another, FSDP's first. Collective."""
    placements = list(weight.placements)
    for dim, size in enumerate(weight.device_mesh.shape):
        if size > 1 and not placements[dim].is_replicate():
            placements[: dim + 1] = [Replicate()] * (dim + 1)
            weight = weight.redistribute(placements=placements)
    return weight.to_local()


def _assign(owners: list[tuple[nn.Module, str]], weight: Tensor) -> None:
    parameter = nn.Parameter(weight, requires_grad=False)
    for module, attribute in owners:
        setattr(module, attribute, parameter)
