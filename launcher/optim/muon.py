"""The Muon optimizer, with the orthogonalisation shared out among the ranks.

The shards of each matrix's gradient are gathered on one rank, which sends back the shards of the update. That
happens within one replica, which then broadcasts them to the others.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.common import compat
from launcher.config.step import OptimConfig
from launcher.kernels.matmul import matmul_dtype
from launcher.parallel.mesh import Mesh, local


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalise each matrix approximately, by the five Newton-Schulz steps of Jordan et al. (2024)."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT, dtype).mT
    x = (matrix / matrix.square().sum((-2, -1), keepdim=True).sqrt().clamp(min=1e-7)).to(dtype)
    add_matmul = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    for _ in range(5):
        gram = x @ x.mT
        x = add_matmul(x, add_matmul(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def _is_split(matrix: Tensor) -> bool:
    """Return True if the ranks hold only parts of this parameter's matrices. It is the same on every rank."""
    return matrix.ndim == 2 or local(matrix).shape[1:] != matrix.shape[1:]


class Muon(torch.optim.Optimizer):
    """Muon for sharded matrices. Its updates have the size of AdamW's, so one learning rate serves both."""

    found_inf: Tensor  # 1 to skip the step and 0 to take it, as for torch's fused optimizers

    def __init__(
        self, groups: list[dict[str, Any]], config: OptimConfig, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        """Collective."""
        super().__init__(groups, {"lr": config.lr})
        self.groups = {matrix: group for group in self.param_groups for matrix in group["params"]}
        matrices = list(self.groups)
        self.config, self.device = config, mesh.device
        self.group, self.copies = mesh.replica_groups
        self.dtype = torch.float32 if dtype == torch.float32 else matmul_dtype(torch.bfloat16, mesh.device)
        # By size, so that the ranks of a round finish together.
        self.matrices = sorted(filter(_is_split, matrices), key=lambda matrix: matrix.numel())
        self.local_experts = [matrix for matrix in matrices if not _is_split(matrix)]  # these need not travel
        own = [compat.local_region(matrix) for matrix in self.matrices]
        self.regions = mesh.world.all_gather_object(own, self.group)
        self.senders = [self._choose_senders(index) for index in range(len(self.matrices))]
        for matrix in matrices:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        indices, ranks, replicas = range(len(self.matrices)), self.group.size(), self.copies.size()
        batches = [indices[first : first + ranks] for first in indices[::ranks]]  # rank r takes batch[r]
        for first in range(0, len(batches), replicas):
            self._update_batches(batches[first : first + replicas])
        for experts in self.local_experts:
            self._apply(experts, orthogonalise(self._direction(experts), self.dtype))

    def _update_batches(self, batches: list[range]) -> None:
        """Update several batches of matrices, of which replica r orthogonalises `batches[r]`.

        A rank holds the updates of its own batch, and of one more at a time.
        """
        own = self.copies.rank()
        if own < len(batches):
            found = self._updates(batches[own])
        for replica, batch in enumerate(batches):
            matrices = [self.matrices[index] for index in batch]
            sizes = [local(matrix).numel() for matrix in matrices]
            if replica == own:
                updates = found
            else:
                updates = torch.empty(sum(sizes), device=self.device)
                for matrix in matrices:
                    self._direction(matrix)  # for its momentum
            if self.copies.size() > 1 and len(updates):
                dist.broadcast(updates, group=self.copies, group_src=replica)
            for matrix, update in zip(matrices, updates.split(sizes), strict=True):
                self._apply(matrix, update)

    def _apply(self, matrix: nn.Parameter, update: Tensor) -> None:
        if matrix.grad is None:  # no rank used it
            return
        lr = self.groups[matrix]["lr"] * (1 - self.found_inf)
        weights = local(matrix).mul_(1 - lr * self.groups[matrix]["weight_decay"])
        size = 0.2 * math.sqrt(max(matrix.shape[-2:]))
        weights.addcmul_(update.view(weights.shape).to(weights.device), lr, value=-size)

    def _updates(self, batch: range) -> Tensor:
        """Return this rank's shard of each matrix's update, concatenated. Collective."""
        rank, ranks = self.group.rank(), range(self.group.size())
        nothing = torch.empty(0, device=self.device)
        directions = [self._direction(self.matrices[index]) for index in batch]
        sent = [nothing] * len(ranks)
        for owner, index in enumerate(batch):
            if rank in self.senders[index]:
                sent[owner] = directions[owner]
        kept = [direction.numel() for direction in directions] + [0] * (len(ranks) - len(batch))
        if rank >= len(batch):
            self._all_to_all(sent, [0] * len(ranks))
            return self._all_to_all([nothing] * len(ranks), kept)

        full = torch.empty(self.matrices[batch[rank]].shape, device=self.device)
        regions = [self.regions[other][batch[rank]] for other in ranks]
        sizes = [0] * len(ranks)
        for sender in self.senders[batch[rank]]:
            sizes[sender] = full[regions[sender]].numel()
        for region, part in zip(regions, self._all_to_all(sent, sizes).split(sizes), strict=True):
            if len(part):
                full[region] = part.view(full[region].shape)
        full = orthogonalise(full, self.dtype)
        return self._all_to_all([full[region] for region in regions], kept)

    def _direction(self, matrix: nn.Parameter) -> Tensor:
        """Advance the momentum, and return this rank's shard of the Nesterov direction."""
        momentum = local(self.state[matrix]["momentum"])
        if matrix.grad is None:
            return momentum.to(self.device)
        grad = torch.where(self.found_inf > 0, momentum, local(matrix.grad))  # a skip keeps the momentum
        momentum.lerp_(grad, 1 - self.config.momentum)
        return grad.lerp(momentum, self.config.momentum).to(self.device)

    def _choose_senders(self, index: int) -> set[int]:
        """Return the ranks that send a matrix's shards to its owner: for each shard, the nearest holder."""
        owner = index % self.group.size()
        nearest_last = sorted(range(self.group.size()), key=lambda rank: -abs(rank - owner))
        return set({str(self.regions[rank][index]): rank for rank in nearest_last}.values())

    def _all_to_all(self, parts: list[Tensor], sizes: list[int]) -> Tensor:
        """Send parts[r] to rank r, and receive sizes[r] numbers from it. Collective."""
        received = torch.empty(sum(sizes), device=self.device)
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_to_all_single(received, flat, sizes, [part.numel() for part in parts], self.group)
        return received
