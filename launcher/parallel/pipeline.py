"""Pipeline parallelism: cutting a model into stages, and running micro-batches through them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from launcher.common.errors import LauncherError, UsageError
from launcher.parallel.mesh import Mesh, local
from launcher.parallel.plan import ParallelPlan, find


def balance_stages(blocks: int, head_cost: float, stages: int) -> list[range]:
    """Return the blocks of each stage. The last gets fewer, as its head costs `head_cost` blocks."""
    last = min(max(0, round((blocks + head_cost) / stages - head_cost)), blocks - stages + 1)
    cuts = [(blocks - last) * stage // (stages - 1) for stage in range(stages)]
    return [range(a, b) for a, b in pairwise([*cuts, blocks])]


def stage_blocks(network: nn.Module, plan: ParallelPlan, pp: int, stages: int) -> list[range]:
    """Return the blocks of each stage of this model, or refuse a model that cannot be cut."""
    blocks, head = plan.blocks_of(network), find(network, plan.head)
    if plan.stage is None or head is None:
        obstacle = plan.stage_obstacle or "This model has a forward pass of its own"
        raise UsageError(f"{obstacle}, so it cannot be cut into pipeline stages; set mesh.pp=1.")
    if len(blocks) < stages:
        raise UsageError(
            f"mesh.pp={pp} makes {stages} stages of {len(blocks)} layers; "
            "lower mesh.pp or use mesh.pp_schedule=1f1b."
        )
    sizes = [sum(parameter.numel() for parameter in module.parameters()) for module in (head, blocks[0])]
    return balance_stages(len(blocks), sizes[0] / sizes[1], stages)


def split_stages(network: nn.Module, plan: ParallelPlan, mesh: Mesh, stages: int) -> dict[int, nn.Module]:
    """Return this rank's stages of the network, by their index."""
    spans = stage_blocks(network, plan, mesh.shape.pp, stages)
    assert plan.stage is not None
    own = range(mesh.pp.get_local_rank(), stages, mesh.shape.pp)
    return {index: plan.stage(network, spans[index], index == 0, index == stages - 1) for index in own}


class _Stage(PipelineStage):
    """A pipeline stage that gives each micro-batch its own keyword arguments. torch splits only tensors."""

    arguments: Sequence[dict[str, Any]] = ()

    def forward_one_chunk(self, chunk: int, args: Any, kwargs: Any = None, *rest: Any, **named: Any) -> Any:  # type: ignore[override]
        try:
            return super().forward_one_chunk(chunk, args, self.arguments[chunk], *rest, **named)
        except RuntimeError as error:  # torch wraps what the module raised
            if isinstance(error.__cause__, LauncherError):
                raise error.__cause__ from None
            raise


class Pipeline:
    """Runs micro-batches through the stages. The last stage returns the loss of its micro-batch."""

    def __init__(
        self, modules: dict[int, nn.Module], mesh: Mesh, hidden: Tensor, tied: Sequence[nn.Parameter]
    ) -> None:
        """`hidden` has the shape that stages pass for one sequence. `tied` weights are at both ends."""
        self.modules, self.mesh, self.hidden, self.tied = modules, mesh, hidden, tied
        self.stages: list[_Stage] = []
        self.shape: tuple[int, ...] = ()  # micro-batches, and the rows and columns of each
        self.has_trained = False

    def _connect(self, micro_batches: int, rows: int, columns: int) -> None:
        """Build torch's stages and schedule for batches of this shape."""
        self.shape, self.has_trained = (micro_batches, rows, columns), False
        count = len(self.modules) * self.mesh.shape.pp
        tokens = torch.empty(rows, columns, dtype=torch.int64, device="meta")
        hidden = self.hidden.new_empty(rows, *self.hidden.shape).requires_grad_()
        loss = torch.empty((), device="meta", requires_grad=True)
        self.stages = [
            _Stage(
                module,
                index,
                count,
                self.mesh.device,
                input_args=tokens if index == 0 else hidden,
                output_args=loss if index == count - 1 else hidden,
                group=self.mesh.pp.get_group(),
            )
            for index, module in self.modules.items()
        ]
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        self.schedule = (
            Schedule1F1B(self.stages[0], micro_batches, **options)
            if len(self.stages) == 1
            else ScheduleInterleaved1F1B(list(self.stages), micro_batches, **options)
        )

    def run(self, tokens: Sequence[Tensor], arguments: Sequence[dict[str, Any]]) -> None:
        """Run the forward pass, and the backward pass too if gradients are enabled. Collective."""
        training, shape = torch.is_grad_enabled(), (len(tokens), *tokens[0].shape)
        # In torch 2.11, stages whose first use was an evaluation never send gradients.
        if shape != self.shape or (training and not self.has_trained):
            self._connect(*shape)
        self.has_trained |= training
        for stage in self.stages:
            stage.arguments = arguments
        inputs = (torch.cat(list(tokens)),) if self.stages[0].is_first else ()
        step = self.schedule.step if training else self.schedule.eval
        step(*inputs, target=torch.empty(len(arguments)), return_outputs=False)
        for weight in self.tied:
            if training and weight.grad is not None and local(weight.grad).numel():
                self._add_tied_gradients(local(weight.grad))

    def _add_tied_gradients(self, grad: Tensor) -> None:
        """Add up the gradients of a tied weight between the first stage and the last."""
        group, other = self.mesh.pp.get_group(), self.mesh.shape.pp - 1 - self.mesh.pp.get_local_rank()
        own = grad.to(self.mesh.device).contiguous()
        received = torch.empty_like(own)
        transfers = [dist.P2POp(dist.isend, own, group=group, group_peer=other)]
        transfers.append(dist.P2POp(dist.irecv, received, group=group, group_peer=other))
        for transfer in dist.batch_isend_irecv(transfers):
            transfer.wait()
        grad += received.to(grad.device)
