"""Turning the results of steps into records of metrics, and writing them."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.checkpoint.state import Progress
from launcher.common.errors import EXIT_FAILED, RankError, UsageError
from launcher.config.schema import Config
from launcher.storage.files import writing
from launcher.storage.journal import open_journal
from launcher.storage.rundir import RunDirectory
from launcher.tracking.console import Console
from launcher.tracking.metrics import Metrics, check_name
from launcher.tracking.performance import Meter
from launcher.tracking.sinks import Record, TensorBoard, Wandb

log = logging.getLogger(__name__)


class Tracker:
    """Writes metrics to metrics.jsonl, the console and the logger. Every rank calls it, and rank 0 writes."""

    def __init__(self, config: Config, directory: RunDirectory, meter: Meter, first_step: int) -> None:
        self.config, self.directory, self.meter, self.world = config, directory, meter, meter.world
        self.service: Wandb | TensorBoard | None = None
        self.logged = Metrics()  # by this rank's callbacks, since the last record
        self.may_have_logged = False  # on any rank
        if self.world.is_main:
            with self._surviving_service_errors():
                if config.logger.name == "wandb":
                    self.service = Wandb(config, directory)
                elif config.logger.name == "tensorboard":
                    self.service = TensorBoard(directory, first_step)
            self.file = open_journal(directory.metrics_file)
            self.console = Console(first_step, config.train.steps)
        meter.restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.world.is_main:
            self.file.close()
            self.console.close()
        if error:
            self.finish(getattr(error, "exit_status", EXIT_FAILED))

    def finish(self, exit_status: int) -> None:
        """Tell the service how the run ended. It may be slow, so the result is recorded first."""
        if self.service:
            with self._surviving_service_errors():
                self.service.close(exit_status)

    def record_step(self, result: Record, progress: Progress, *, leaving: bool) -> None:
        """Account for a training step, and write its record if one is due. Collective."""
        step = progress.step
        if self.world.is_main:
            self.console.advance()
        skipped, cause = result.pop("skipped"), result.pop("skipped_for")
        if skipped:
            log.warning("Step %d is skipped: %s.", step, cause or _what_is_not_finite(progress))
        note_worst(progress, result)
        if not (step == 1 or leaving or step % self.config.log.every == 0):
            self.record_logged(step)
            return
        metrics = result.pop("metrics")
        record = {**result, "tokens": progress.tokens, **self.meter.read(), **progress.worst}
        progress.worst = {}
        extras = {"epoch": progress.epoch, "skipped": skipped, "loss_scale": progress.loss_scale}
        record |= {key: value for key, value in extras.items() if value}
        self._emit(record | metrics | self._take_logged())

    def record_evaluation(self, record: Record) -> None:
        """Write the record of an evaluation. Collective."""
        self._emit(record | self._take_logged())

    def record_logged(self, step: int) -> None:
        """Write a record of what callbacks have logged, if they have. Collective."""
        logged = self._take_logged()
        if logged:
            self._emit({"step": step, **logged})

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Keep a callback's metrics for the next record. Each is a number, or a (sum, count)."""
        for name, value in metrics.items():
            try:
                check_name(name, "A callback")
                total, count = value if isinstance(value, tuple) else (value, 1)
                self.logged.add(name, _number(total), _number(count))
            except UsageError as error:  # perhaps no other rank logs it
                raise RankError(str(error)) from None
            except (TypeError, ValueError, RuntimeError):
                raise RankError(
                    f"A callback logs a {type(value).__name__} as {name}; log a number, or (sum, count)."
                ) from None

    def _take_logged(self) -> Record:
        if not self.may_have_logged:
            return {}
        logged, self.logged, self.may_have_logged = self.logged, Metrics(), False
        return logged.gathered(self.world).means()

    def _emit(self, record: Record) -> None:
        self.world.run_and_sync_errors(partial(self._write, record))

    def _write(self, record: Record) -> None:
        if not self.world.is_main:
            return
        record = record | {
            key: None for key, v in record.items() if isinstance(v, float) and not math.isfinite(v)
        }
        with writing(self.directory.metrics_file):
            self.file.write(json.dumps(record) + "\n")
        self.console.write(record)
        if self.service:
            with self._surviving_service_errors():
                self.service.write(record)

    @contextmanager
    def _surviving_service_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.service = None
            log.warning(
                "%s failed, and the run goes on with metrics.jsonl alone: %s", self.config.logger.name, error
            )


def _what_is_not_finite(progress: Progress) -> str:
    if progress.skipped_in_a_row:
        return "its loss or gradient is not finite"
    return f"fp16 overflowed, and the loss scale is now {progress.loss_scale:g}"


def _number(value: Any) -> float:
    if isinstance(value, DTensor):  # the norm of a sharded tensor is still in parts
        value = value.full_tensor()
    return float(value.detach() if isinstance(value, Tensor) else value)


def note_worst(progress: Progress, result: Record) -> None:
    """Update the highest loss and gradient norm since the last record, which checkpoints hold too.

    A value that is not finite is the worst of all, and is stored as None.
    """
    worst = progress.worst
    for name in ("loss", "grad_norm"):
        key, value = f"worst_{name}", result[name]
        so_far = worst.get(key, -math.inf)
        if so_far is not None and (not math.isfinite(value) or value > so_far):
            worst[key] = value if math.isfinite(value) else None
            worst[f"{key}_step"] = result["step"]
