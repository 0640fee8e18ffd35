"""Where rows of metrics go, besides the console."""

import json
import time
from contextlib import ExitStack
from typing import Any, Protocol

from launcher.config.schema import Config
from launcher.storage.files import on_disk
from launcher.storage.journal import open_journal
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory

Row = dict[str, Any]

_EVENT_FILE_SECONDS = 300  # at a URL, an event file is then closed and uploaded, and another begins

# The trainer's own fields in a row. Any other is a metric of the objective, the model or a callback.
FIELDS = (
    *("step", "loss", "grad_norm", "lr", "batch_id", "tokens", "skipped", "loss_scale"),
    *("tokens_per_s", "mfu", "peak_memory_bytes", "eval_loss", "eval_tokens", "epoch"),
    *("worst_loss", "worst_loss_step", "worst_grad_norm", "worst_grad_norm_step"),
)


class Sink(Protocol):
    def write(self, row: Row) -> None: ...

    def close(self, exit_status: int = 0) -> None: ...


class JsonLines:
    def __init__(self, directory: RunDirectory) -> None:
        self.file = open_journal(directory.metrics_file)

    def write(self, row: Row) -> None:
        self.file.write(json.dumps(row) + "\n")

    def close(self) -> None:
        self.file.close()


class TensorBoard:
    def __init__(self, config: Config, directory: RunDirectory, first_step: int) -> None:
        self.folder = directory.path / "tensorboard"
        self._open(purge_step=first_step + 1)

    def write(self, row: Row) -> None:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float):
                self.writer.add_scalar(key, value, row["step"])
        if isinstance(self.folder, RemotePath) and time.monotonic() - self.opened > _EVENT_FILE_SECONDS:
            self.close()
            self._open(purge_step=None)

    def close(self, exit_status: int = 0) -> None:
        with self.files:
            self.writer.close()

    def _open(self, purge_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.files, self.opened = ExitStack(), time.monotonic()
        folder = self.files.enter_context(on_disk(self.folder))
        self.writer = SummaryWriter(folder, purge_step=purge_step, flush_secs=10)
