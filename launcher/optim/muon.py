"""Muon, with the orthogonalisation shared out: a matrix goes whole to one rank, and comes back in parts.

That happens within one replica, which then broadcasts the parts to the others.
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
    """Five Newton-Schulz steps on each matrix, with the coefficients of Jordan et al. (2024)."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT, dtype).mT
    x = (matrix / matrix.square().sum((-2, -1), keepdim=True).sqrt().clamp(min=1e-7)).to(dtype)
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    for _ in range(5):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def _is_cut(matrix: Tensor) -> bool:
    """Whether a rank holds less than whole matrices of it. The same on every rank."""
    return matrix.ndim == 2 or local(matrix).shape[1:] != matrix.shape[1:]


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so that one learning rate serves both."""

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
        self.matrices = sorted(filter(_is_cut, matrices), key=lambda matrix: matrix.numel())
        self.whole_experts = [matrix for matrix in matrices if not _is_cut(matrix)]  # these need not travel
        own = [compat.local_region(matrix) for matrix in self.matrices]
        self.regions = mesh.world.gather(own, self.group)
        self.senders = [self._choose_senders(index) for index in range(len(self.matrices))]
        for matrix in matrices:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        indices, ranks, replicas = range(len(self.matrices)), self.group.size(), self.copies.size()
        turns = [indices[first : first + ranks] for first in indices[::ranks]]  # rank r takes turn[r]
        for first in range(0, len(turns), replicas):
            self._take_turns(turns[first : first + replicas])
        for stack in self.whole_experts:
            self._apply(stack, orthogonalise(self._direction(stack), self.dtype))

    def _take_turns(self, turns: list[range]) -> None:
        """Replica r takes turns[r]. A rank holds the parts of its own turn, and of one more at a time."""
        own = self.copies.rank()
        if own < len(turns):
            found = self._updates(turns[own])
        for replica, turn in enumerate(turns):
            matrices = [self.matrices[index] for index in turn]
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

    def _updates(self, turn: range) -> Tensor:
        """This rank's part of each matrix's update, end to end."""
        rank, ranks = self.group.rank(), range(self.group.size())
        nothing = torch.empty(0, device=self.device)
        directions = [self._direction(self.matrices[index]) for index in turn]
        sent = [nothing] * len(ranks)
        for owner, index in enumerate(turn):
            if rank in self.senders[index]:
                sent[owner] = directions[owner]
        kept = [direction.numel() for direction in directions] + [0] * (len(ranks) - len(turn))
        if rank >= len(turn):
            self._all_to_all(sent, [0] * len(ranks))
            return self._all_to_all([nothing] * len(ranks), kept)

        whole = torch.empty(self.matrices[turn[rank]].shape, device=self.device)
        regions = [self.regions[other][turn[rank]] for other in ranks]
        sizes = [0] * len(ranks)
        for sender in self.senders[turn[rank]]:
            sizes[sender] = whole[regions[sender]].numel()
        for region, part in zip(regions, self._all_to_all(sent, sizes).split(sizes), strict=True):
            if len(part):
                whole[region] = part.view(whole[region].shape)
        whole = orthogonalise(whole, self.dtype)
        return self._all_to_all([whole[region] for region in regions], kept)

    def _direction(self, matrix: nn.Parameter) -> Tensor:
        """This rank's part of the Nesterov direction."""
        momentum = local(self.state[matrix]["momentum"])
        if matrix.grad is None:
            return momentum.to(self.device)
        grad = torch.where(self.found_inf > 0, momentum, local(matrix.grad))  # a skip keeps the momentum
        momentum.lerp_(grad, 1 - self.config.momentum)
        return grad.lerp(momentum, self.config.momentum).to(self.device)

    def _choose_senders(self, index: int) -> set[int]:
        """Of the ranks that hold the same part of a matrix, the one nearest to its owner sends it."""
        owner = index % self.group.size()
        nearest_last = sorted(range(self.group.size()), key=lambda rank: -abs(rank - owner))
        return set({str(self.regions[rank][index]): rank for rank in nearest_last}.values())

    def _all_to_all(self, parts: list[Tensor], sizes: list[int]) -> Tensor:
        """Send parts[r] to rank r, and receive sizes[r] numbers from it. Collective."""
        received = torch.empty(sum(sizes), device=self.device)
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_to_all_single(received, flat, sizes, [part.numel() for part in parts], self.group)
        return received
