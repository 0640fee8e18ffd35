"""Rows of metrics to wandb. A key of the config wins over wandb's own variable, and that over our default."""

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
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import storable
from launcher.tracking.sinks import Row

log = logging.getLogger(__name__)

CONNECTING_SECONDS = 120  # at most: for the server, and then for a start without it
_SERVER_SECONDS = 30
_UPLOAD_SECONDS = 600


class Wandb:
    def __init__(self, config: Config, directory: RunDirectory, first_step: int) -> None:
        import wandb

        words = " ".join(sys.argv)  # which wandb records with the machine's facts
        settings = {"console": "off", "quiet": True, "x_disable_meta": redact(words) != words}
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
        # wandb drops a row whose own step goes backwards, as after a resume; ours is a metric instead.
        self.run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self.run.log({key: value for key, value in row.items() if value is not None})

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
    """For None, wandb reads its variable itself."""
    project = logger.project
    if project == LoggerConfig.project:
        project = os.environ.get("WANDB_PROJECT") or project
    name = logger.run_name or os.environ.get("WANDB_NAME") or directory.path.resolve().name
    own = {"entity": logger.entity, "group": logger.group, "tags": logger.tags or None}
    return {"project": project, "name": name, **own}


def _run_id(directory: RunDirectory) -> str:
    """A resume keeps it."""
    file, stated = directory.path / "wandb_id", os.environ.get("WANDB_RUN_ID")
    if stated or not file.exists():
        write_atomically(file, stated or uuid.uuid4().hex[:12])
    return file.read_text().strip()
