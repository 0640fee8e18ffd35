"""The services that receive records of metrics: TensorBoard and wandb."""

import logging
import os
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from typing import Any

from launcher.common import progress
from launcher.common.errors import EXIT_PREEMPTED, first_line
from launcher.common.redaction import redact
from launcher.config.schema import Config, LoggerConfig
from launcher.storage.files import on_disk, write_atomically
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import storable

log = logging.getLogger(__name__)


Record = dict[str, Any]  # one line of metrics.jsonl

# The trainer's own fields in a record. Any other is a metric of the objective, the model or a callback.
FIELDS = (
    *("step", "loss", "grad_norm", "lr", "batch_id", "tokens", "skipped", "loss_scale"),
    *("tokens_per_s", "mfu", "peak_memory_bytes", "eval_loss", "eval_tokens", "epoch", "total_flops"),
    *("worst_loss", "worst_loss_step", "worst_grad_norm", "worst_grad_norm_step"),
)

_EVENT_FILE_SECONDS = 300  # at a URL, an event file is then closed and uploaded, and another begins
CONNECTING_SECONDS = 120  # the longest that wandb takes to try its server and then start offline
_SERVER_SECONDS = 30
_UPLOAD_SECONDS = 600


class TensorBoard:
    def __init__(self, directory: RunDirectory, first_step: int) -> None:
        self.folder = directory.path / "tensorboard"
        self._open(purge_step=first_step + 1)

    def write(self, record: Record) -> None:
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                self.writer.add_scalar(key, value, record["step"])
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


class Wandb:
    """A run in wandb. A key of the config wins over wandb's own variable, and that over our default."""

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        import wandb

        command = " ".join(sys.argv)  # which wandb records with the machine's facts
        settings = {"console": "off", "quiet": True, "x_disable_meta": redact(command) != command}
        self.files = ExitStack()
        options: dict[str, Any] = {
            **_labels(config.logger, directory),
            "id": _run_id(directory),
            "resume": "allow",
            "dir": self.files.enter_context(on_disk(directory.path)),
            "config": storable(config),
            "allow_val_change": True,
            "settings": {**settings, "init_timeout": _SERVER_SECONDS},
        }
        try:
            self.run = wandb.init(**options)
        except (wandb.errors.CommError, wandb.errors.UsageError) as error:  # no network, or no key
            log.warning("wandb is offline (%s); `wandb sync` uploads the run later.", first_line(error))
            wandb.teardown()
            self.run = wandb.init(**options, mode="offline")
        # wandb drops a record whose own step goes backwards, as after a resume; ours is a metric instead.
        self.run.define_metric("*", step_metric="step")

    def write(self, record: Record) -> None:
        self.run.log({key: value for key, value in record.items() if value is not None})

    def close(self, exit_status: int = 0) -> None:
        if exit_status == EXIT_PREEMPTED:
            self.run.mark_preempting()
        upload = threading.Thread(target=self.run.finish, args=(exit_status,), daemon=True)
        deadline = time.monotonic() + _UPLOAD_SECONDS
        with self.files:
            upload.start()
            while upload.is_alive() and time.monotonic() < deadline:
                progress.tick()
                upload.join(0.25)
        if upload.is_alive():
            log.warning("wandb has not got all of the run; `wandb sync` uploads the rest.")


def _labels(logger: LoggerConfig, directory: RunDirectory) -> dict[str, Any]:
    """Return the run's project, name, entity, group and tags. For None, wandb reads its own variable."""
    project = logger.project
    if project == LoggerConfig.project:
        project = os.environ.get("WANDB_PROJECT") or project
    name = logger.run_name or os.environ.get("WANDB_NAME") or directory.path.resolve().name
    own = {"entity": logger.entity, "group": logger.group, "tags": logger.tags or None}
    return {"project": project, "name": name, **own}


def _run_id(directory: RunDirectory) -> str:
    """Return the run's id in wandb, which is stored in its directory so that a resume keeps it."""
    file, stated = directory.path / "wandb_id", os.environ.get("WANDB_RUN_ID")
    if stated or not file.exists():
        write_atomically(file, stated or uuid.uuid4().hex[:12])
    return file.read_text().strip()
