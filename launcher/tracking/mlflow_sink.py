"""Sending a run to an MLflow server, from a thread that outlasts outages.

metrics.jsonl is the record. Whatever the server lacks of it is sent first, so a resume makes up for an
outage.
"""

import logging
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from launcher.common import progress
from launcher.common.errors import EXIT_PREEMPTED, first_line
from launcher.config.parse import flatten
from launcher.config.schema import Config, LoggerConfig
from launcher.storage import journal
from launcher.storage.files import write_atomically
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import storable
from launcher.tracking.sinks import Record

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
CLOSING_SECONDS = 20.0  # for which a run that has ended waits, while nothing gets through
_ID_TAG = "meshlaunch.run"
_LOSSES = ("loss", "eval_loss")  # by which a record is recognised on the server
_METRICS_AT_ONCE, _PARAMS_AT_ONCE, _LONGEST_NAME, _LONGEST_VALUE = 1000, 100, 250, 500  # MLflow's limits
_CLIENT_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the thread retries
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Mlflow:
    def __init__(self, config: Config, directory: RunDirectory) -> None:
        for name, value in _CLIENT_SETTINGS.items():
            os.environ.setdefault(name, value)
        import mlflow

        self.client, self.entities = mlflow.MlflowClient(), mlflow.entities
        self.config, self.directory = config, directory
        file = directory.path / "mlflow_id"
        if not file.exists():
            write_atomically(file, uuid.uuid4().hex)
        self.tag = re.sub(r"\W", "", file.read_text())
        self.earlier_lines = sum(1 for _ in journal.lines(directory.metrics_file))
        self.waiting: deque[Record] = deque()
        self.final_status: str | None = None
        self.wake, self.last_sent = threading.Event(), time.monotonic()
        self.thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)
        self.thread.start()

    def write(self, record: Record) -> None:
        self.waiting.append(record)

    def close(self, exit_status: int = 0) -> None:
        self.final_status = {0: "FINISHED", EXIT_PREEMPTED: "KILLED"}.get(exit_status, "FAILED")
        self.last_sent = time.monotonic()
        self.wake.set()
        while self.thread.is_alive() and time.monotonic() < self.last_sent + CLOSING_SECONDS:
            progress.tick()
            self.thread.join(0.25)
        if self.thread.is_alive():
            log.warning("MLflow lacks a part of the run. Once it is back, resume the run to send the rest.")

    def _keep_sending(self) -> None:
        progress.ignore_this_thread()
        is_connected = is_failing = False
        while True:
            final_status = self.final_status
            try:
                if not is_connected:
                    self._connect()
                    is_connected = True
                while self.waiting:
                    records = [self.waiting[index] for index in range(min(len(self.waiting), 50))]
                    self._send(records)
                    for _ in records:
                        self.waiting.popleft()
                if final_status:
                    self.client.set_terminated(self.run_id, final_status)
                    return
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log.warning(
                        "MLflow fails (%s). Training continues, and it is sent later.",
                        first_line(error)[:200],
                    )
                is_failing = True
            self.wake.wait(RETRY_SECONDS)
            self.wake.clear()

    def _connect(self) -> None:
        """Find or create the run on the server, and send its settings and the records that it lacks."""
        client, logger = self.client, self.config.logger
        name = logger.project
        if name == LoggerConfig.project:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or name
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        run = next(iter(client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{self.tag}'")), None)
        if run is None:
            tags = dict.fromkeys(map(_allowed_name, logger.tags), "true") | {_ID_TAG: self.tag}
            tags |= {"group": logger.group} if logger.group else {}
            run_name = logger.run_name or self.directory.path.resolve().name
            run = client.create_run(experiment_id, tags=tags, run_name=run_name)
        self.run_id = run.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        self._send_settings(run.data.params)
        histories = ((key, client.get_metric_history(self.run_id, key)) for key in _LOSSES)
        self.known = {(key, point.step, point.value) for key, history in histories for point in history}
        self.last_known = max((step for _, step, _ in self.known), default=-1)
        self._send(islice(journal.records(self.directory.metrics_file), self.earlier_lines))

    def _send_settings(self, sent: dict[str, str]) -> None:
        """Send the config. MLflow cannot change a parameter, so a key that a resume changes becomes a tag."""
        settings = flatten(storable(self.config))
        texts = {_allowed_name(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        new = (self.entities.Param(key, text) for key, text in texts.items() if key not in sent)
        while params := list(islice(new, _PARAMS_AT_ONCE)):
            self.client.log_batch(self.run_id, params=params)
        for key, text in texts.items():
            if sent.get(key, text) != text:
                self.client.set_tag(self.run_id, f"changed.{key}"[:_LONGEST_NAME], text)

    def _send(self, records: Iterable[Record]) -> None:
        metrics = chain.from_iterable(map(self._metrics, records))
        while batch := list(islice(metrics, _METRICS_AT_ONCE)):
            self.client.log_batch(self.run_id, batch)
            self.last_sent = time.monotonic()

    def _metrics(self, record: Record) -> Iterator[Any]:
        """Yield a record's numbers, unless the server has them, as after a resume that repeats steps."""
        step, losses = record.get("step", 0), [key for key in _LOSSES if record.get(key) is not None]
        if (losses[0], step, record[losses[0]]) in self.known if losses else step < self.last_known:
            return
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                yield self.entities.Metric(_allowed_name(key), float(value), int(1000 * time.time()), step)


def _allowed_name(name: str) -> str:
    """Return a name that MLflow accepts, which must also be a plain relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join("_" if not part or part.startswith(".") else part for part in parts)[:_LONGEST_NAME]
