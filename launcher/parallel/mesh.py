"""The device mesh, ordered (pp, replicate, shard, cp, tp), and the views of it that the techniques use."""

from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from launcher.common import compat
from launcher.config.mesh import MeshShape
from launcher.parallel.world import World


class Mesh:
    """The sub-meshes for FSDP, the batch, CP, TP, the pipeline and the experts."""

    def __init__(self, shape: MeshShape, world: World) -> None:
        """Collective."""
        self.shape, self.world, self.device = shape, world, world.device
        pp, replicate, shard, cp, tp = shape.pp, shape.replicate, shape.shard, shape.cp, shape.tp
        self.ranks = init_device_mesh(world.device.type, (shape.size,), mesh_dim_names=("world",))
        weights = self._view({"pp": pp, "replicate": replicate, "fsdp": shard * cp, "tp": tp})
        tokens = self._view({"stage": pp, "batch": replicate * shard, "cp": cp, "tp_copies": tp})

        # Ranks of a CP group also shard parameters and reduce gradients, but they read the same rows.
        self.fsdp = weights["replicate", "fsdp"] if replicate > 1 else weights["fsdp"]
        self.batch = tokens["batch"]
        self.cp = tokens["cp"]
        self.tp = weights["tp"]
        self.pp = weights["pp"]

        # NCCL connects a group at its first call, which all members must make. In a pipeline or a ring,
        # that could be a transfer between two of them.
        for dimension in (self.pp, self.cp):
            if self.device.type == "cuda" and dimension.size() > 1:
                dist.all_reduce(torch.zeros((), device=self.device), group=dimension.get_group())

    @cached_property
    def stage_group(self) -> dist.ProcessGroup:
        """The group of the ranks that hold this rank's pipeline stages. Collective at its first use."""
        sizes = {"stages": self.shape.pp, "peers": self.shape.size // self.shape.pp}
        return self._view(sizes).get_group("peers")

    @cached_property
    def replica_groups(self) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """Two groups: this rank's replica, and the ranks with the same shard. Collective at first use."""
        sizes = {"parts": self.shape.pp, "copies": self.shape.replicate, "copy": self.shards * self.shape.tp}
        view = self._view(sizes)
        return view.get_group("copy"), view.get_group("copies")

    @cached_property
    def experts(self) -> tuple[DeviceMesh, DeviceMesh]:
        """The mesh for FSDP of a rank's experts, and that for expert parallelism. Collective at first use.

        The ranks of a TP group route different tokens, so for experts they are more ranks to shard over.
        """
        shape = self.shape
        sizes = {"expert_stage": shape.pp, "expert_copies": shape.replicate}
        view = self._view(sizes | {"expert_fsdp": self.shards * shape.tp // shape.ep, "ep": shape.ep})
        if shape.replicate > 1:
            return view["expert_copies", "expert_fsdp"], view["ep"]
        return view["expert_fsdp"], view["ep"]

    @property
    def separates_experts(self) -> bool:
        """Whether experts lie on a mesh of their own."""
        return self.shape.ep * self.shape.tp > 1

    def _view(self, sizes: dict[str, int]) -> DeviceMesh:
        view = compat.reshape_mesh(self.ranks, sizes)
        for group in view.get_all_groups():
            compat.set_timeout(group, timedelta(seconds=self.world.patience))
        return view

    @property
    def shards(self) -> int:
        """The number of parts that FSDP cuts a parameter into."""
        return self.shape.shard * self.shape.cp

    @property
    def contributes_to_loss(self) -> bool:
        """True on just one of the ranks that hold the same tokens, so that sums count them once."""
        return self.tp.get_local_rank() == 0 and self.pp.get_local_rank() == self.shape.pp - 1


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor. It shares the tensor's memory, and is outside autograd."""
    with torch.no_grad():
        part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        return compat.unwrap_fp8(part).detach()


def plain(tensor: Tensor) -> Tensor:
    """Return the tensor detached from autograd and with no subclass but DTensor. It shares the memory."""
    if not isinstance(tensor, DTensor):
        return local(tensor)
    return compat.with_local(tensor, local(tensor))
