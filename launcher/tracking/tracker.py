"""Turning the results of steps into records of metrics, and writing them."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.checkpoint.state import Progress
from launcher.common.errors import EXIT_FAILED, LauncherError, RankError, UsageError
from launcher.config.schema import Config
from launcher.storage.files import writing
from launcher.storage.journal import Journal, open_journal
from launcher.storage.results import write_wall_time
from launcher.storage.rundir import RunDirectory
from launcher.tracking.console import Console
from launcher.tracking.metrics import Metrics, check_name
from launcher.tracking.mlflow_sink import Mlflow
from launcher.tracking.performance import Meter
from launcher.tracking.sinks import Record, TensorBoard, Wandb

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_TIMES = 60


class Tracker:
    """Writes metrics to metrics.jsonl, the console and loggers. Every rank calls it, and rank 0 writes."""

    def __init__(self, config: Config, directory: RunDirectory, meter: Meter, first_step: int) -> None:
        self.config, self.directory, self.meter, self.world = config, directory, meter, meter.world
        self.clock, self.time_saved = meter.clock, time.monotonic()
        self.services: dict[str, Any] = {}  # by their names in logger.name
        self.layers: Journal | None = None
        self.logged = Metrics()  # by this rank's callbacks, since the last record
        self.may_have_logged = False  # on any rank
        if self.world.is_main:
            for name in config.logger.names:
                with self._surviving_errors_of(name):
                    self.services[name] = _open_service(name, config, directory, first_step)
            self.file = open_journal(directory.metrics_file)
            self.layers = open_journal(directory.layers_file) if config.log.layers else None
            self.console = Console(first_step, config.train.steps, config.train.stop_at)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.world.is_main:
            self.file.close()
            self.console.close()
            if self.layers:
                self.layers.close()
            self._save_wall_time()
        if error:
            self.finish(getattr(error, "exit_status", EXIT_FAILED))

    def finish(self, exit_status: int) -> None:
        """Tell the services how the run ended. They may be slow, so the result is recorded first."""
        for name, service in list(self.services.items()):
            with self._surviving_errors_of(name):
                service.close(exit_status)

    def record_layers(self, record: Record) -> None:
        """Write a line of layers.jsonl. Collective."""

        def write() -> None:
            if self.layers:
                with writing(self.directory.layers_file):
                    self.layers.write(json.dumps(record) + "\n")

        self.world.run_and_sync_errors(write)

    def _save_wall_time(self) -> None:
        self.time_saved = time.monotonic()
        with suppress(OSError, LauncherError):  # the next record of metrics reports it
            write_wall_time(self.directory, self.clock.began, self.clock.seconds())

    def record_step(self, result: Record, progress: Progress, *, leaving: bool) -> None:
        """Account for a training step, and write its record if one is due. Collective."""
        step = progress.step
        if self.world.is_main:
            self.console.advance()
        skipped, cause = result.pop("skipped"), result.pop("skipped_for")
        if skipped:
            is_overflow = not cause and not progress.skipped_in_a_row  # of fp16's loss scale, which is normal
            level = logging.INFO if is_overflow or step in self.config.train.skip_steps else logging.WARNING
            log.log(level, "Step %d is skipped: %s.", step, cause or _what_is_not_finite(progress))
        note_worst(progress, result)
        if not (step == 1 or leaving or step % self.config.log.every == 0):
            self.record_logged(step)
            return
        metrics = result.pop("metrics")
        record = {**result, "tokens": progress.tokens, "total_flops": progress.flops}
        record |= self.meter.read() | progress.worst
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
        for name, service in list(self.services.items()):
            with self._surviving_errors_of(name):
                service.write(record)
        if time.monotonic() > self.time_saved + _SECONDS_BETWEEN_TIMES:  # for a run that is killed
            self._save_wall_time()

    @contextmanager
    def _surviving_errors_of(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.services.pop(name, None)
            log.warning("%s failed, and the run continues without it; metrics.jsonl has all: %s", name, error)


def check_loggers(config: Config) -> None:
    """Refuse a logger that could not work here."""
    for name in config.logger.names:
        package = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny"}.get(name)
        if package and find_spec(name) is None:
            raise UsageError(f"logger={name} needs its package; install it with `pip install {package}`.")
    if "mlflow" in config.logger.names and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise UsageError(
            "logger=mlflow needs the server's address in MLFLOW_TRACKING_URI, such as http://127.0.0.1:5000. "
            "Export that, or add logger=none."
        )


def _open_service(name: str, config: Config, directory: RunDirectory, first_step: int) -> Any:
    if name == "tensorboard":
        return TensorBoard(directory, first_step)
    return Wandb(config, directory) if name == "wandb" else Mlflow(config, directory)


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
