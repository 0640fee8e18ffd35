"""The training loop."""

import gc
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

from launcher.batching.batch import BatchCounts
from launcher.batching.source import BatchSource
from launcher.checkpoint.state import TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.common.errors import BatchError, RunError, Unavailable
from launcher.config.schema import Config
from launcher.data.sequences import ValidationData
from launcher.parallel import host
from launcher.parallel.world import World
from launcher.storage.files import Location
from launcher.storage.results import Scores, best_steps, evaluations_since_best
from launcher.storage.rundir import Result
from launcher.tracking.clock import EVALUATING, SAVING, TRAINING, WAITING
from launcher.tracking.tracker import Tracker
from launcher.train.callbacks import Callback
from launcher.train.evaluation import PeriodicTasks, validate
from launcher.train.health import Stop, Watchdog
from launcher.train.step import StepResult, TrainStep

log = logging.getLogger(__name__)

_FIX = "Resume from an earlier checkpoint with a lower optim.lr, or with precision=bf16 or fp32."
FULL_EVERY = 1000  # steps between two full garbage collections
MAX_GROWTH = 2**28  # bytes by which a rank's memory may grow before the next full collection
_NEVER = 2**31 - 1


class _Stopped(Exception):
    """Ends the loop early. Every rank raises it at the same point, with the reason."""


@dataclass
class Loop:
    """Takes steps until the run ends or is stopped. Callbacks use its `config`, `state` and `log`."""

    config: Config
    state: TrainState
    train_step: TrainStep
    batches: BatchSource
    validation: ValidationData | None
    checkpoints: Checkpoints
    tracker: Tracker
    stop: Stop
    watchdog: Watchdog
    callbacks: Sequence[Callback] = ()
    scores: Scores = field(default_factory=dict)  # of the evaluations that compare with the next one
    ranked_after: int = 0  # the step after which those began
    tasks: PeriodicTasks | None = None
    _saving: Location | None = field(default=None, init=False)  # a checkpoint for which `after_save` is due
    _saved_step: int = field(default=0, init=False)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log numbers, or pairs of a sum and a count, at this step. Each is averaged over the ranks."""
        self.tracker.log({**(metrics or {}), **named})

    def run(self) -> Result:
        """Train to the last step or until a stop is requested, and return the result. Collective."""
        progress, interrupted = self.state.progress, None
        self._saved_step = progress.step
        self._restart_save_clock()
        self._call("on_start")
        self.tracker.clock.switch(TRAINING)
        self.tracker.record_logged(progress.step)
        try:
            self._evaluate_baseline()
            self._catch_up_on_evaluation()
            self._score_tasks()
            first = progress.step + 1
            collector = GarbageCollector(self.train_step.model.mesh.world)
            with collector.deferring_full_collections():
                for step in range(first, last_step(self.config) + 1):
                    if self._is_out_of_patience():
                        break
                    self._take_step(step, is_first=step == first)
                    collector.after_step(step)
        except _Stopped as reason:
            interrupted = str(reason)
            self._save()
        self._finish_save()
        return self._result(interrupted)

    def _take_step(self, step: int, *, is_first: bool) -> None:
        progress, is_last = self.state.progress, step == last_step(self.config)
        try:
            with self.tracker.clock.doing(TRAINING if self.config.objective.samples_rollouts else WAITING):
                batch = self.batches.batch(step)
        except Unavailable as outage:
            log.warning("%s", outage)
            raise _Stopped("an outage of the data's server") from None
        except BatchError:  # the fix may change the rollouts, so the steps so far could not be replayed
            self._save()
            self._finish_save()
            raise
        result = self.train_step(batch, progress, partial(self._call, "before_update", step=step))
        self._count_work(batch.counts)
        if self.train_step.layers:
            self.tracker.record_layers(self.train_step.layers)
        # Every rank must leave on the same step.
        interrupted = self.stop.agreed(self.checkpoints.has_failed())
        self._call("function", result, step=step)
        self.tracker.record_step(asdict(result), progress, leaving=is_last or interrupted is not None)
        self._check_divergence(result, finished=is_last)
        if is_first:
            with self.tracker.clock.doing(SAVING):
                self.checkpoints.check(self.state)
        if interrupted and not is_last:
            raise _Stopped(interrupted)
        stable = self.config.schedule.last_stable_step(self.config.train.steps)
        if (
            is_last
            or step == stable
            or _is_due(step, self.config.checkpointing.every)
            or self.stop.is_save_due
        ):
            self._save()  # first, so that an evaluation that hangs loses nothing
        if self._is_evaluated(step):
            self._evaluate()
            if step in self._best_steps() or self._is_out_of_patience():
                self._save()
        if self._saving and self.checkpoints.is_written():
            self._finish_save()
        self._score_tasks()

    def _count_work(self, counts: BatchCounts) -> None:
        progress, cost = self.state.progress, self.train_step.model.flops
        flops = counts.computed * cost.per_token + counts.attention_pairs * cost.per_pair
        self.tracker.meter.add(counts.tokens, flops)
        if not progress.flops:  # the earlier steps of a run that began without this count were like this one
            progress.flops = flops * (progress.tokens - counts.tokens) / max(1, counts.tokens)
        progress.flops += flops

    def _score_tasks(self) -> None:
        step = self.state.progress.step
        if self.tasks and 0 < step < self.config.train.steps and _is_due(step, self.config.eval.tasks_every):
            with self.tracker.clock.doing(EVALUATING):
                self.tasks.score(step, self._stop_if_requested)

    def _validate(self) -> dict[str, Any]:
        assert self.validation
        with self.tracker.clock.doing(EVALUATING):
            return validate(
                self.train_step.model, self.validation, self.state.progress.step, self._stop_if_requested
            )

    def _call(self, hook: str, *args: Any, step: int = 0) -> None:
        """Call the hook of that name on each callback that is due at this step."""
        for callback in self.callbacks:
            if (function := getattr(callback, hook)) and step % callback.every == 0:
                function(self, *args)
                self.tracker.may_have_logged = True

    def _is_evaluated(self, step: int) -> bool:
        return bool(self.validation) and (
            step == last_step(self.config) or _is_due(step, self.config.eval.every)
        )

    def _evaluate_baseline(self) -> None:
        """Evaluate a new run's initial weights, if the objective asks. They cannot be the best step."""
        model = self.train_step.model
        if self.validation and not self.state.progress.step and model.objective.is_validated_at_start:
            scores = self._validate()
            unranked = {name: value for name, value in scores.items() if not name.startswith("eval_loss")}
            self.tracker.record_evaluation({"step": 0, **unranked})

    def _catch_up_on_evaluation(self) -> None:
        """Evaluate the resumed step if the last launch saved it and ended before evaluating it."""
        progress = self.state.progress
        is_new = progress.step == self.ranked_after
        if is_new or progress.eval_loss is not None or not self._is_evaluated(progress.step):
            return
        progress.eval_loss = self.scores.get(progress.step)
        if progress.eval_loss is None:
            self._evaluate()

    def _evaluate(self) -> None:
        progress = self.state.progress
        scores = {"step": progress.step, **self._validate()}
        if math.isfinite(scores["eval_loss"]):
            progress.eval_loss = self.scores[progress.step] = scores["eval_loss"]
        self._call("after_eval", dict(scores))
        self.tracker.record_evaluation(scores)
        if progress.step == last_step(self.config) and progress.eval_loss is None:
            raise RunError(f"The run diverged: its validation loss is {scores['eval_loss']}. {_FIX}")

    def _best_steps(self) -> set[int]:
        return set(best_steps(self.scores)[: self.config.checkpointing.best_count])

    def _is_out_of_patience(self) -> bool:
        patience, every = self.config.eval.patience, self.config.eval.every
        if not patience or not _is_due(self.state.progress.step, every):
            return False
        return evaluations_since_best(self.scores, every) >= patience

    def _stop_if_requested(self) -> None:
        if reason := self.stop.agreed(self.checkpoints.has_failed()):
            raise _Stopped(reason)

    def _save(self) -> None:
        if self._saved_step != self.state.progress.step:
            self._finish_save()
            self.checkpoints.best = self._best_steps()
            with self.tracker.clock.doing(SAVING):
                self._saving, self._saved_step = self.checkpoints.save(self.state), self.state.progress.step
            self._restart_save_clock()

    def _restart_save_clock(self) -> None:
        if minutes := self.config.checkpointing.every_minutes:
            self.stop.save_by = time.monotonic() + 60 * minutes

    def _finish_save(self) -> None:
        with self.tracker.clock.doing(SAVING):
            self.checkpoints.wait()
        saved, self._saving = self._saving, None
        if saved:
            self._call("after_save", saved)
            self.tracker.record_logged(self.state.progress.step)

    def _check_divergence(self, result: StepResult, *, finished: bool) -> None:
        skipped = self.state.progress.skipped_in_a_row
        if skipped >= self.config.train.max_skipped or (finished and skipped > 1):
            raise RunError(
                f"The run diverged: the loss or gradient was not finite in {skipped} consecutive steps, "
                f"up to step {result.step}. {_FIX}"
            )

    def _result(self, interrupted: str | None) -> Result:
        progress = self.state.progress
        summary = (progress.step, progress.loss, progress.eval_loss, asdict(self.train_step.model.mesh.shape))
        best = next(iter(best_steps(self.scores)), None)
        if interrupted:
            return Result("stopped", *summary, interrupted, preempted=True, best_step=best)
        if progress.step >= self.config.train.steps:
            return Result("completed", *summary, best_step=best)
        if self._is_out_of_patience():
            return Result("completed", *summary, "eval.patience", best_step=best)
        return Result("stopped", *summary, "train.stop_at", best_step=best)


def last_step(config: Config) -> int:
    """Return the step at which this launch ends, unless it is stopped earlier."""
    return min(config.train.steps, config.train.stop_at or config.train.steps)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class GarbageCollector:
    """Makes all ranks run Python's full garbage collections at the same step.

    A full collection walks every object, and while one rank does that, all the others wait for it. Collecting
    the young generations is quick, and stays automatic.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.lowest = self._allocated()  # since the last full collection

    @contextmanager
    def deferring_full_collections(self) -> Iterator[None]:
        """Keep Python from starting a full collection by itself inside this block."""
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], _NEVER)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)

    def after_step(self, step: int) -> None:
        """Free this step's reference cycles, and all older ones if that is due on any rank. Collective.

        Python goes by the number of objects and not by their size, so it would let large tensors pile up.
        """
        gc.collect(1)
        allocated = self._allocated()
        self.lowest = min(self.lowest, allocated)
        if self.world.all_reduce_max(int(step % FULL_EVERY == 0 or allocated > self.lowest + MAX_GROWTH)):
            gc.collect()
            self.lowest = self._allocated()

    def _allocated(self) -> int:
        if self.world.device.type == "cuda":
            return torch.cuda.memory_allocated(self.world.device)
        return host.allocated_bytes()
