"""`logger=mlflow` against a real server on loopback, through an outage and a resume."""

import os
import shutil
import socket
import subprocess
import sysconfig
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.storage.rundir import read_records
from launcher.tracking import mlflow_sink
from launcher.tracking.tracker import check_loggers
from launcher.train.callbacks import Callback
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import ROOT, training_rows
from tests.train.runs import attempt, config_of

# The command of our own environment belongs to the client, which has no server.
OTHERS = [folder for folder in os.get_exec_path() if Path(folder) != Path(sysconfig.get_path("scripts"))]
SERVER = shutil.which("mlflow", path=os.pathsep.join([str(ROOT / ".mlflow/bin"), *OTHERS]))
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@contextmanager
def serving(folder, port):
    store = f"--backend-store-uri=sqlite:///{folder}/mlflow.db"
    words = [SERVER, "server", store, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = {"PATH": f"{Path(SERVER).parent}:/usr/bin:/bin", "HOME": str(folder), **QUIET}
    process = subprocess.Popen(
        words, cwd=folder, env=environment, stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        deadline = time.monotonic() + 180
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        yield
    finally:
        os.killpg(process.pid, 9)
        process.wait()


def _train(world, corpus, line, port, is_down_at):
    """The server cannot be reached from the end of the first step of `is_down_at` to that of the second."""
    os.environ.update(QUIET, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}")
    mlflow_sink.RETRY_SECONDS, mlflow_sink.CLOSING_SECONDS, is_down = 0.05, 5, [False]
    send = socket.socket.sendall

    def unless_down(connection, *args):
        if is_down[0]:
            raise ConnectionResetError
        return send(connection, *args)

    def pace(loop, result):
        time.sleep(0.5)
        is_down[0] ^= result.step in is_down_at
        loop.log({"odd/../<name>": result.step})

    with mock.patch.object(socket.socket, "sendall", unless_down):
        return attempt(run, config_of(corpus, line), [Callback(pace)])


def _on_server(world, port):
    os.environ.update(QUIET)
    import mlflow

    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    (found,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    histories = {key: client.get_metric_history(found.info.run_id, key) for key in found.data.metrics}
    points = {key: sorted((point.step, point.value) for point in own) for key, own in histories.items()}
    return found.info.run_name, found.info.status, found.data.params, found.data.tags, points


@pytest.mark.slow
@pytest.mark.skipif(not SERVER, reason="needs an MLflow server")
def test_the_server_gets_each_record_once_through_outages_and_resumes(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, folder = free.getsockname()[1], tmp_path / "run"
    start = "logger=[mlflow,tensorboard] logger.project=trial train.steps=12 eval.every=2"
    start += f" run.dir={folder} vars.api_key=hunter2hunter2"

    def launch(line, *is_down_at):
        return on_ranks(1, _train, corpus, line, port, is_down_at, device="cpu")[0]

    before = launch(f"{start} train.stop_at=2")  # with no server at all
    assert before.value.step == 2 and "MLflow fails" in (folder / "train.log").read_text()
    with serving(tmp_path, port):
        during = launch(f"resume={folder} train.stop_at=9", 4, 6, 8)
        assert during.value.step == 9
        assert launch(f"resume={folder} optim.lr=0.001").value.status == "completed"
        name, state, params, tags, points = on_ranks(1, _on_server, port, device="cpu")[0]
    assert points["loss"] == [(row["step"], row["loss"]) for row in training_rows(folder)]
    scores = [
        (row["step"], row["eval_loss"])
        for row in read_records(folder / "metrics.jsonl")
        if "eval_loss" in row
    ]
    assert points["eval_loss"] == scores and len(points["odd/_/_name_"]) == 12
    assert (name, state, params["train.steps"], tags["changed.optim.lr"]) == (
        "run",
        "FINISHED",
        "12",
        "0.001",
    )
    assert "hunter2" not in str(params) and any((folder / "tensorboard").iterdir())


def test_without_an_address_it_is_refused(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(UsageError, match="MLFLOW_TRACKING_URI"):
        check_loggers(load_config(["logger=mlflow"]))
