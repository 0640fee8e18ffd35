"""One training step: the gradient of a global batch, clipping, and the update."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash
from torch import Tensor

from launcher.batching.batch import Batch
from launcher.checkpoint.state import Checkpoint, Progress
from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.schema import Config, TrainConfig, with_learning_rate
from launcher.optim.optimizer import Optimizer
from launcher.optim.schedule import learning_rate
from launcher.parallel.mesh import local
from launcher.tracking.metrics import Metrics, Reducer
from launcher.train.layers import LayerProbe
from launcher.train.model import ShardedModel

_RECENT = 32  # gradient norms that are remembered
_FEWEST = 8  # of those that are needed to recognise a spike


_INITIAL_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000
_SQUARES = "grad_norm"  # the sum of the gradient's squares travels with the metrics


@dataclass(frozen=True)
class StepResult:
    """What one step did. Callbacks receive it after the update."""

    step: int
    loss: float  # the mean over the global batch, before the update
    grad_norm: float  # before clipping
    lr: float
    batch_id: str
    tokens: int
    skipped: bool  # the weights are as they were
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # of the objective and the model
    skipped_for: str | None = None  # why, if by choice and not for a value that is not finite


class TrainStep:
    """Takes training steps. Every rank reads the same loss and norm, so all scale, clip and skip alike."""

    def __init__(self, model: ShardedModel, config: Config) -> None:
        """Collective."""
        self.model, self.config = model, with_learning_rate(config, model.spec.width)
        self.optimizer = Optimizer(
            model.trainable, model.rates, self.config.optim, model.mesh, model.dtype, model.state_device
        )
        self.layers: dict[str, Any] | None = None  # the latest step's line of layers.jsonl, if it has one
        self.reducer = Reducer(model.mesh.world, ["loss", _SQUARES])
        self.by_copies: dict[int, list[Tensor]] = {}  # parameters, by the number of ranks that hold a shard
        for name, parameter in model.trainable.items():
            self.by_copies.setdefault(model.copies(name), []).append(parameter)

    def __call__(
        self, batch: Batch, progress: Progress, before_update: Callable[[], None] = lambda: None
    ) -> StepResult:
        """Take the step after `progress`, and advance it. Collective.

        A step of several updates reports their mean loss and metrics, and their largest gradient norm.
        """
        began, batch = time.perf_counter(), self.model.objective.prepare(batch)
        every, step = self.config.log.layers, progress.step + 1
        probe = LayerProbe(self.model) if every and step % every == 0 else None
        updates = [self._one_update(batch, progress, before_update, probe)]
        self.layers = probe.record(step) if probe else None
        updates += [
            self._one_update(batch, progress, before_update) for _ in range(1, self.config.objective.updates)
        ]
        result = _combine(updates)
        if batch.metrics:
            metrics = {**batch.metrics, **result.metrics, "training_seconds": time.perf_counter() - began}
            result = replace(result, metrics=metrics)
        progress.step = result.step
        progress.rows += self.config.train.batch_at(result.step)  # of the data; a batch source may make more
        progress.tokens += batch.counts.tokens
        progress.loss = result.loss if math.isfinite(result.loss) else None
        progress.eval_loss = None
        return result

    def _one_update(
        self,
        batch: Batch,
        progress: Progress,
        before_update: Callable[[], None],
        probe: LayerProbe | None = None,
    ) -> StepResult:
        step, scale = progress.step + 1, self._loss_scale(progress)
        lr = learning_rate(self.config, step, progress)
        is_listed = step in self.config.train.skip_steps
        limit = -math.inf if is_listed else norm_limit(self.config.train, progress)
        with probe.watching_activations() if probe else nullcontext():
            sums, read = self.reducer.start(self._forward_backward(batch, step, scale))
        if probe:
            probe.before_update()
        before_update()
        self._update(sums["loss"], sums[_SQUARES], lr, limit)
        # The one time in a step that the host waits, with the update under way.
        loss, norm, metrics = _unpack(read())
        finite = math.isfinite(loss) and math.isfinite(norm)

        cause = None
        if is_listed:  # whatever its batch holds is no sign of the run's health
            cause = "train.skip_steps lists it"
        else:
            self._count_failures(progress, scale, loss, finite)
            remember_norm(progress, norm)
            if finite and norm > limit:
                cause = f"its gradient's norm is {norm:.4g}, and train.skip_norm_ratio allows {limit:.4g}"
        skipped = not finite or cause is not None
        return StepResult(step, loss, norm, lr, batch.id, batch.counts.tokens, skipped, metrics, cause)

    def forward_backward(self, batch: Batch, step: int) -> tuple[float, float, dict[str, float]]:
        """Compute the gradient only. Return the loss, the gradient's norm and other metrics. Collective."""
        _, read = self.reducer.start(
            self._forward_backward(self.model.objective.prepare(batch), step, scale=1)
        )
        return _unpack(read())

    def _forward_backward(self, batch: Batch, step: int, scale: float) -> Metrics:
        """Compute the gradient, and return this rank's metrics, which are still on the device."""
        world = self.model.mesh.world
        # Dropout then needs no saved state to repeat itself after a resume.
        torch.manual_seed(xxhash.xxh64_intdigest(f"{self.config.seed}/{step}/{world.rank}".encode()))
        metrics = self.model.forward_backward(batch, scale)
        for copies, parameters in self.by_copies.items():
            gradients = _local_gradients(parameters)
            if gradients:
                if scale != 1:
                    compat.scale_in_place(gradients, gradients[0].new_full((), 1 / scale))
                metrics.add(_SQUARES, _sum_of_squares(gradients).to(world.device) / copies, 0)
        return metrics

    def _update(self, loss: Tensor, squares: Tensor, lr: float, limit: float = math.inf) -> None:
        """Clip the gradient and update the weights, unless the step must be skipped.

        The built-in optimizers decide that on the device, so the host does not wait.
        """
        optimizer, clip = self.optimizer, self.config.train.clip
        totals = torch.stack([loss, squares]).to(optimizer.device)  # under offload the host, which must wait
        if clip:
            factor = (clip / (totals[1].sqrt() + 1e-6)).clamp(max=1)
            compat.scale_in_place(_local_gradients(list(self.model.trainable.values())), factor.float())
        is_taken = totals.isfinite().all()
        if limit < math.inf:
            is_taken &= totals[1].sqrt() <= limit  # in float64, as the host compares them
        if not optimizer.is_custom:
            optimizer.skip_if(~is_taken)
            optimizer.step(lr)
        elif is_taken:
            optimizer.step(lr)
        optimizer.zero_grad()
        if self.model.balancer:
            self.model.balancer.update_biases(is_taken)

    def _count_failures(self, progress: Progress, scale: float, loss: float, finite: bool) -> None:
        """Adjust fp16's loss scale, and count the consecutive steps that were not finite."""
        if self.model.dtype == torch.float16:
            _adjust_loss_scale(progress, scale, finite)
        # A scaled gradient that overflows is how the scaler finds its level, and no sign of trouble.
        overflowed = scale > 1 and math.isfinite(loss)
        if finite:
            progress.skipped_in_a_row = 0
        elif not overflowed:
            progress.skipped_in_a_row += 1

    def _loss_scale(self, progress: Progress) -> float:
        if self.model.dtype != torch.float16:
            return 1.0
        return progress.loss_scale or _INITIAL_LOSS_SCALE


def _combine(updates: list[StepResult]) -> StepResult:
    if len(updates) == 1:
        return updates[0]
    return replace(
        next((update for update in updates if update.skipped), updates[0]),
        loss=sum(update.loss for update in updates) / len(updates),
        grad_norm=max(update.grad_norm for update in updates),
        metrics={
            name: sum(one.metrics[name] for one in updates) / len(updates) for name in updates[0].metrics
        },
    )


def _unpack(metrics: Metrics) -> tuple[float, float, dict[str, float]]:
    means = dict(sorted(metrics.means().items()))
    return means.pop("loss", 0.0), math.sqrt(means.pop(_SQUARES, 0.0)), means


def _adjust_loss_scale(progress: Progress, scale: float, finite: bool) -> None:
    if not finite:
        progress.loss_scale, progress.steps_at_scale = max(1.0, scale / 2), 0
    elif progress.steps_at_scale + 1 >= _STEPS_TO_DOUBLE:
        progress.loss_scale, progress.steps_at_scale = scale * 2, 0
    else:
        progress.loss_scale, progress.steps_at_scale = scale, progress.steps_at_scale + 1


def _local_gradients(parameters: list[Tensor]) -> list[Tensor]:
    parts = (local(parameter.grad) for parameter in parameters if parameter.grad is not None)
    return [part for part in parts if part.numel()]


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu:  # where one long fp32 sum drifts by enough to tell meshes apart
        row_norms = torch.cat([torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors])
        return row_norms.double().square().sum()
    return torch.nn.utils.get_total_norm(tensors).double().square()


def norm_limit(train: TrainConfig, progress: Progress) -> float:
    """Return the gradient norm above which the next step is skipped as a spike.

    It depends only on earlier steps, so the device can apply it without the host.
    """
    if train.skip_norm_ratio is None or len(progress.recent_norms) < _FEWEST:
        return math.inf
    return train.skip_norm_ratio * statistics.median(progress.recent_norms)


def remember_norm(progress: Progress, norm: float) -> None:
    """Add a gradient norm to the recent ones.

    A spike counts too: one barely moves the median, and a lasting rise must become the new level.
    """
    if 0 < norm < math.inf:  # a batch with no label has no gradient
        progress.recent_norms = [*progress.recent_norms, norm][-_RECENT:]


def check_past_skips(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse to record as skipped a step that has been trained on."""
    added = set(config.train.skip_steps) - set(checkpoint.config["train"].get("skip_steps", ()))
    if added and (first := min(added)) <= checkpoint.progress.step:
        raise UsageError(
            f"train.skip_steps lists step {first}, and {checkpoint.path} is past it. "
            "To skip it, resume from an earlier checkpoint."
        )
