"""The training loop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from launcher.checkpoint.state import TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.config.schema import Config
from launcher.data.rows import EvalRows
from launcher.errors import RunError
from launcher.storage.files import Location
from launcher.storage.rundir import Result
from launcher.tracking.tracker import Tracker
from launcher.train.batches import Loader
from launcher.train.callbacks import Callback
from launcher.train.evaluation import evaluate_rows
from launcher.train.step import StepResult, TrainStep
from launcher.train.stop import Stop
from launcher.train.watchdog import Watchdog

_CURE = "Resume from an earlier checkpoint with a lower optim.lr, or with precision=bf16 or fp32."


@dataclass
class Loop:
    """Takes steps until the run ends or is stopped. Callbacks use its `config`, `state` and `log`."""

    config: Config
    state: TrainState
    train_step: TrainStep
    loader: Loader
    held_out: EvalRows | None
    checkpoints: Checkpoints
    tracker: Tracker
    stop: Stop
    watchdog: Watchdog
    callbacks: Sequence[Callback] = ()
    _saving: Location | None = field(
        default=None, init=False
    )  # the checkpoint that callbacks have yet to hear of

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log numbers, or pairs of a sum and a count, at this step: the mean of the ranks that log each."""
        self.tracker.log({**(metrics or {}), **named})

    def run(self) -> Result:
        """Collective."""
        progress, last = self.state.progress, last_step(self.config)
        first, interrupted = progress.step + 1, None
        self._call("on_start")
        self.tracker.record_logged(progress.step)
        for step in range(first, last + 1):
            batch = self.loader.batch(step)
            result = self.train_step(batch, progress, partial(self._call, "before_update", step=step))
            self.tracker.meter.add(batch.totals.tokens, batch.totals.scores)
            # Every rank must leave on the same step.
            interrupted = self.stop.agreed(self.checkpoints.has_failed())
            leaving = step == last or interrupted is not None
            self._call("function", result, step=step)
            self.tracker.record_step(asdict(result), progress, leaving=leaving)
            self._check_health(result, finished=step == last)
            if step == first:
                self.checkpoints.check(self.state)
            if step == last or (_due(step, self.config.eval.every) and not interrupted):
                self._evaluate(finished=step == last)
            if leaving or _due(step, self.config.checkpointing.every):
                self._finish_save()
                self._saving = self.checkpoints.save(self.state)
            if self._saving and self.checkpoints.is_written():
                self._finish_save()
            self.watchdog.tick()
            if leaving:
                break
        self._finish_save()
        return self._result(interrupted)

    def _call(self, hook: str, *args: Any, step: int = 0) -> None:
        for callback in self.callbacks:
            if (function := getattr(callback, hook)) and step % callback.every == 0:
                function(self, *args)
                self.tracker.may_have_logged = True

    def _evaluate(self, *, finished: bool) -> None:
        if not self.held_out:
            return
        progress = self.state.progress
        scores = {
            "step": progress.step,
            **evaluate_rows(self.train_step.model, self.held_out, self.watchdog.tick),
        }
        if math.isfinite(scores["eval_loss"]):
            progress.eval_loss = scores["eval_loss"]
        self._call("after_eval", dict(scores))
        self.tracker.record_evaluation(scores)
        if finished and progress.eval_loss is None:
            raise RunError(f"The run diverged: its held-out loss is {scores['eval_loss']}. {_CURE}")

    def _finish_save(self) -> None:
        self.checkpoints.wait()
        saved, self._saving = self._saving, None
        if saved:
            self._call("after_save", saved)
            self.tracker.record_logged(self.state.progress.step)

    def _check_health(self, result: StepResult, *, finished: bool) -> None:
        skipped = self.state.progress.skipped_in_a_row
        if skipped >= self.config.train.max_skipped or (finished and skipped > 1):
            raise RunError(
                f"The run diverged: the loss or gradient was not finite in {skipped} steps in a row, "
                f"up to step {result.step}. {_CURE}"
            )

    def _result(self, interrupted: str | None) -> Result:
        progress = self.state.progress
        summary = (progress.step, progress.loss, progress.eval_loss, asdict(self.train_step.model.mesh.shape))
        if progress.step >= self.config.train.steps:
            return Result("completed", *summary)
        if progress.step < last_step(self.config):
            return Result("stopped", *summary, interrupted, preempted=True)
        return Result("stopped", *summary, "train.stop_at")


def last_step(config: Config) -> int:
    return min(config.train.steps, config.train.stop_at or config.train.steps)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
