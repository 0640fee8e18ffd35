"""From the results of steps to rows of metrics."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from launcher.checkpoint.state import Progress
from launcher.config.schema import Config
from launcher.storage.rundir import RunDirectory, writing
from launcher.tracking.console import Console
from launcher.tracking.meters import Meter
from launcher.tracking.sinks import JsonLines, Row, Sink, TensorBoard, Wandb

log = logging.getLogger(__name__)


class Tracker:
    """Every rank calls it alike, and rank 0 writes."""

    def __init__(self, config: Config, directory: RunDirectory, meter: Meter, first_step: int) -> None:
        self.config, self.directory, self.meter, self.world = config, directory, meter, meter.world
        self.service: Sink | None = None
        if self.world.is_main:
            if config.logger.name != "none":
                with self._forgiving():
                    kind = Wandb if config.logger.name == "wandb" else TensorBoard
                    self.service = kind(config, directory, first_step)
            self.file, self.console = JsonLines(directory), Console(first_step, config.train.steps)
        meter.restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.world.is_main:
            self.file.close()
            self.console.close()
        if self.service:
            with self._forgiving():
                self.service.close()

    def record_step(self, result: Row, progress: Progress, *, leaving: bool) -> None:
        """Collective."""
        step = progress.step
        if self.world.is_main:
            self.console.advance()
        if skipped := result.pop("skipped"):
            cause = "its loss or gradient is not finite"
            if not progress.skipped_in_a_row:
                cause = f"fp16 overflowed, and the loss scale is now {progress.loss_scale:g}"
            log.warning("Step %d is skipped: %s.", step, cause)
        if step == 1 or leaving or step % self.config.log.every == 0:
            row = {**result, "tokens": progress.tokens, **self.meter.read()}
            extras = {"skipped": skipped, "loss_scale": progress.loss_scale}
            self._emit(row | {key: value for key, value in extras.items() if value})

    def record_evaluation(self, row: Row) -> None:
        """Collective."""
        self._emit(row)

    def _emit(self, row: Row) -> None:
        self.world.together(partial(self._write, row) if self.world.is_main else lambda: None)

    def _write(self, row: Row) -> None:
        row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with writing(self.directory.metrics_file):
            self.file.write(row)
        self.console.write(row)
        if self.service:
            with self._forgiving():
                self.service.write(row)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.service = None
            log.warning(
                "%s failed, and the run goes on with metrics.jsonl alone: %s", self.config.logger.name, error
            )
