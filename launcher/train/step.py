"""One step: the gradient of a global batch, and the update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from launcher.checkpoint.state import Progress
from launcher.config.schema import Config
from launcher.parallel import compat
from launcher.parallel.mesh import local
from launcher.train.batches import Batch
from launcher.train.model import ShardedModel
from launcher.train.optim import Optimizer
from launcher.train.schedule import learning_rate

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000


@dataclass(frozen=True)
class StepResult:
    step: int
    loss: float  # the mean over the labelled tokens of the global batch, before the update
    grad_norm: float  # before clipping
    lr: float
    batch_id: str
    tokens: int
    skipped: bool  # something was not finite, and the weights are as they were


class TrainStep:
    """Every rank reads the same loss and norm, so all scale, clip and skip alike."""

    def __init__(self, model: ShardedModel, config: Config) -> None:
        """Collective."""
        self.model, self.config = model, config
        self.optimizer = Optimizer(model, config.optim)
        self.by_copies: dict[int, list[Tensor]] = {}
        for name, parameter in model.trainable.items():
            self.by_copies.setdefault(model.copies(name), []).append(parameter)

    def __call__(self, batch: Batch, progress: Progress) -> StepResult:
        """Take the step after `progress`, and advance it. Collective."""
        step, scale = progress.step + 1, self._loss_scale(progress)
        lr = learning_rate(self.config, step)
        totals = self._forward_backward(batch, step, scale)
        read_totals = _start_reading(totals)
        self._update(totals, scale, lr)
        loss, norm = read_totals()  # the one time in a step that the host waits, with the update under way
        finite = math.isfinite(loss) and math.isfinite(norm)

        if self.model.dtype == torch.float16:
            _adjust_loss_scale(progress, scale, finite)
        # A scaled gradient that overflows is how the scaler finds its level, and no sign of trouble.
        if finite or not (scale > 1 and math.isfinite(loss)):
            progress.skipped_in_a_row = 0 if finite else progress.skipped_in_a_row + 1
        progress.step, progress.tokens = step, progress.tokens + batch.tokens
        progress.loss, progress.eval_loss = loss if math.isfinite(loss) else None, None
        return StepResult(step, loss, norm, lr, batch.id, batch.tokens, skipped=not finite)

    def forward_backward(self, batch: Batch, step: int, scale: float = 1.0) -> tuple[float, float]:
        """The loss and the gradient's norm, leaving `scale` × the gradient on the parameters. Collective."""
        loss, norm = self._forward_backward(batch, step, scale).tolist()
        return loss, norm

    def _forward_backward(self, batch: Batch, step: int, scale: float) -> Tensor:
        """As `forward_backward`, with the two numbers left on the device."""
        # Dropout then needs no saved state to repeat itself after a resume.
        torch.manual_seed(
            xxhash.xxh64_intdigest(f"{self.config.seed}/{step}/{self.model.mesh.world.rank}".encode())
        )
        loss = self.model.forward_backward(batch, scale / max(1, batch.labelled))
        squares = torch.zeros_like(loss)
        for copies, parameters in self.by_copies.items():
            if gradients := _local_gradients(parameters):
                squares += _sum_of_squares(gradients).to(loss.device) / copies
        totals = torch.stack([loss, squares])
        dist.all_reduce(totals)
        totals[1].sqrt_()
        return totals / scale

    def _update(self, totals: Tensor, scale: float, lr: float) -> None:
        """Unscale, clip, and step or skip, all without asking the device for a number."""
        totals = totals.to(self.optimizer.device)  # under offload that is the host, which must wait
        norm, clip = totals[1], self.config.train.clip
        if clip or scale != 1:
            factor = (clip / (norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(norm)
            gradients = _local_gradients(list(self.model.trainable.values()))
            compat.scale_in_place(gradients, (factor / scale).float())
        self.optimizer.skip_if(~totals.isfinite().all())
        self.optimizer.step(lr)
        self.optimizer.zero_grad()

    def _loss_scale(self, progress: Progress) -> float:
        return (progress.loss_scale or _FIRST_LOSS_SCALE) if self.model.dtype == torch.float16 else 1.0


def _start_reading(tensor: Tensor) -> Callable[[], list[float]]:
    """The result waits for the work that is queued now, and not for what comes after it."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read


def _adjust_loss_scale(progress: Progress, scale: float, finite: bool) -> None:
    progress.steps_at_scale += 1
    progress.loss_scale = scale
    if not finite or progress.steps_at_scale >= _STEPS_TO_DOUBLE:
        progress.loss_scale, progress.steps_at_scale = scale * 2 if finite else max(1.0, scale / 2), 0


def _local_gradients(parameters: list[Tensor]) -> list[Tensor]:
    parts = (local(parameter.grad) for parameter in parameters if parameter.grad is not None)
    return [part for part in parts if part.numel()]


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu:  # where one long fp32 sum drifts by enough to tell meshes apart
        row_norms = torch.cat([torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors])
        return row_norms.double().square().sum()
    return torch.nn.utils.get_total_norm(tensors).double().square()
