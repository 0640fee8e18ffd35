"""The training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from launcher.checkpoint.state import TrainState
from launcher.checkpoint.store import Checkpoints
from launcher.config.schema import Config
from launcher.data.rows import EvalRows
from launcher.errors import RunError
from launcher.storage.rundir import Result
from launcher.tracking.tracker import Tracker
from launcher.train.batches import Loader
from launcher.train.evaluation import evaluate_rows
from launcher.train.step import StepResult, TrainStep
from launcher.train.stop import Stop
from launcher.train.watchdog import Watchdog


@dataclass(frozen=True)
class Callback:
    """Called on every rank, after the update of each step that `every` divides."""

    function: Callable[["Loop", StepResult], None]
    every: int = 1
    on_start: Callable[["Loop"], None] = lambda loop: None  # once, with the state loaded


@dataclass
class Loop:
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

    def run(self) -> Result:
        """Collective."""
        progress, last = self.state.progress, last_step(self.config)
        interrupted = None
        for callback in self.callbacks:
            callback.on_start(self)
        for step in range(progress.step + 1, last + 1):
            batch = self.loader.batch(step)
            result = self.train_step(batch, progress)
            self.tracker.meter.add(batch.tokens, batch.scores)
            # Every rank must leave on the same step.
            interrupted = self.stop.agreed(self.checkpoints.has_failed())
            leaving = step == last or interrupted is not None
            self.tracker.record_step(asdict(result), progress, leaving=leaving)
            self._check_health(result, finished=step == last)
            for callback in self.callbacks:
                if step % callback.every == 0:
                    callback.function(self, result)
            if step == last or (_due(step, self.config.eval.every) and not interrupted):
                self._evaluate(finished=step == last)
            if leaving or _due(step, self.config.checkpointing.every):
                self.checkpoints.save(self.state)
            self.watchdog.tick()
            if leaving:
                break
        self.checkpoints.wait()

        summary = (progress.step, progress.loss, progress.eval_loss, asdict(self.train_step.model.mesh.shape))
        if progress.step >= self.config.train.steps:
            return Result("completed", *summary)
        preempted = progress.step < last
        return Result("stopped", *summary, interrupted if preempted else "train.stop_at", preempted)

    def _evaluate(self, *, finished: bool) -> None:
        if not self.held_out:
            return
        progress = self.state.progress
        evaluation = evaluate_rows(self.train_step.model, self.held_out, self.watchdog.tick)
        self.tracker.record_evaluation({"step": progress.step, **asdict(evaluation)})
        if math.isfinite(evaluation.eval_loss):
            progress.eval_loss = evaluation.eval_loss
        elif finished:
            raise RunError(f"The run diverged: its held-out loss is {evaluation.eval_loss}. {_CURE}")

    def _check_health(self, result: StepResult, *, finished: bool) -> None:
        skipped = self.state.progress.skipped_in_a_row
        if skipped >= self.config.train.max_skipped or (finished and skipped > 1):
            raise RunError(
                f"The run diverged: the loss or gradient was not finite in {skipped} steps in a row, "
                f"up to step {result.step}. {_CURE}"
            )


_CURE = "Resume from an earlier checkpoint with a lower optim.lr, or with precision=bf16 or fp32."


def last_step(config: Config) -> int:
    return min(config.train.steps, config.train.stop_at or config.train.steps)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
