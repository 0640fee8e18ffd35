import json
import os
import time
from unittest import mock

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from launcher.tracking import performance, sinks
from launcher.tracking.clock import Clock
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import result, training_rows
from tests.train.runs import attempt, config_of, train


def wandb_records(path):
    """wandb's log is LevelDB's: blocks of 32 KiB holding fragments, each with a header of 7 bytes."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_holds_the_metrics_under_one_id_and_no_secret_is_stored(corpus, tmp_path):
    secret = "0123456789abcdef0123456789abcdef01234567"
    with mock.patch.dict(os.environ, WANDB_API_KEY=secret, HF_TOKEN=secret):
        train(corpus, f"run.dir={tmp_path} logger=wandb train.stop_at=3", f"resume={tmp_path}")
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.stem for path in logs} == {f"run-{(tmp_path / 'wandb_id').read_text()}"}
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for path in logs
        for record in wandb_records(path)
    ]
    found = [(row["step"], row["loss"], row["batch_id"]) for row in history if "loss" in row]
    assert found == [(row["step"], row["loss"], row["batch_id"]) for row in training_rows(tmp_path)]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


def test_tensorboard_and_the_profiler_write_what_their_viewers_read(corpus, tmp_path):
    train(
        corpus, f"run.dir={tmp_path} logger=tensorboard profile.start=2 profile.steps=1 profile.memory=true"
    )
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in scalars] == pytest.approx(
        [row["loss"] for row in training_rows(tmp_path)]
    )
    events = json.loads((tmp_path / "profile/step2_rank0.trace.json").read_text())["traceEvents"]
    names = [event.get("name", "") for event in events]
    assert names.count("Optimizer.step#AdamW.step") == 1
    assert "[memory]" in names


def test_tokens_and_mfu_count_a_real_token_0_and_only_the_pairs_inside_documents(tmp_path):
    documents = [[5, 6, 0], [4, 0], [7, 0, 8, 9, 0], [0, 0]]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    data = ["data=files", f"data.path={tmp_path}/rows.jsonl", "data.eval_fraction=0", "data.packing=none"]
    config = config_of(data, f"run.dir={tmp_path}/run train.steps=1 model.vocab_size=10 mesh=fsdp_cp")
    on_ranks(2, train_with_a_known_peak, config, device="cpu")
    (row,) = training_rows(tmp_path / "run")
    assert row["tokens"] == 12
    layers, dim, kv_dim, ffn_dim, pairs = 2, 32, 16, 64, 6 + 3 + 15 + 3
    weights = layers * dim * (2 * dim + 2 * kv_dim + 3 * ffn_dim) + 10 * dim
    flops = 6 * weights * 12 + 12 * layers * dim * pairs
    assert row["mfu"] * 2e9 / row["tokens_per_s"] == pytest.approx(flops / 12)


def read_after_a_slow_start(world):
    with mock.patch.object(performance, "peak_flops", side_effect=[1e9, 4e9]):
        meter = performance.Meter(world, torch.float32, Clock())
        meter.add(20, 20 * 10**9)
        meter.since -= 10
        return meter.read()["mfu"]


def test_a_peak_that_was_measured_on_a_busy_cpu_is_raised():
    assert on_ranks(1, read_after_a_slow_start, device="cpu") == [pytest.approx(0.5, rel=0.1)]


def train_with_a_known_peak(world, config):
    with mock.patch.object(performance, "peak_flops", return_value=1e9):
        run(config)


def train_with_a_broken_tracker(world, config):
    with mock.patch.object(sinks.TensorBoard, "write", side_effect=ConnectionError("gone")):
        return attempt(run, config)


def test_a_failing_tracker_does_not_end_the_run(corpus, tmp_path):
    config = config_of(corpus, f"run.dir={tmp_path} logger=tensorboard log.every=4")
    (outcome,) = on_ranks(1, train_with_a_broken_tracker, config)
    assert outcome.value.status == "completed"
    assert outcome.output.count("tensorboard failed") == 1
    rows = training_rows(tmp_path)
    assert [row["step"] for row in rows] == [1, 4, 6]
    assert all(
        row["tokens_per_s"] > 0 and 0 < row["mfu"] < 1 and row["peak_memory_bytes"] > 1e8 for row in rows
    )


def wandb_summary(run_dir):
    """Of the newest start: what wandb recorded of the run, and its exit code."""
    records = list(wandb_records(max(run_dir.glob("wandb/offline-run-*/*.wandb"))))
    run = next(record.run for record in records if record.HasField("run"))
    code = next(record.exit.exit_code for record in records if record.HasField("exit"))
    return run.project, run.display_name, run.run_id, list(run.tags), code


def test_wandb_heeds_its_variables_after_our_keys_and_learns_how_a_run_ended(corpus, tmp_path):
    keys = "logger.project=ours logger.run_name=named logger.tags=[a,b]"
    with mock.patch.dict(os.environ, WANDB_PROJECT="theirs", WANDB_NAME="name", WANDB_RUN_ID="id7"):
        train(
            corpus,
            f"run.dir={tmp_path}/good logger=wandb",
            f"run.dir={tmp_path}/bad logger=wandb {keys} optim.lr=1e30 train.max_skipped=1",
            f"run.dir={tmp_path}/stopped logger=wandb train.steps=1000000 run.time_limit=0.1",
        )
    assert wandb_summary(tmp_path / "good") == ("theirs", "name", "id7", [], 0)
    assert wandb_summary(tmp_path / "bad") == ("ours", "named", "id7", ["a", "b"], 1)
    assert wandb_summary(tmp_path / "stopped")[-1] == 75


def _with_a_bad_server(world, corpus, run_dir):
    init, finish, seen = wandb.init, wandb.Run.finish, []

    def connect(**options):
        if options.get("mode") != "offline":
            raise wandb.errors.CommError("Run initialization has timed out")
        return init(**options)

    def upload(run, code):
        seen.append(result(run_dir)["status"])
        time.sleep(4)  # past run.timeout
        finish(run, code)

    with mock.patch.object(wandb, "init", connect), mock.patch.object(wandb.Run, "finish", upload):
        return attempt(run, config_of(corpus, f"run.dir={run_dir} logger=wandb run.timeout=3")), seen


def test_wandb_goes_offline_without_a_network_and_a_slow_finish_harms_nothing(corpus, tmp_path):
    ((outcome, seen),) = on_ranks(1, _with_a_bad_server, corpus, tmp_path)
    assert "wandb is offline" in outcome.output
    assert (outcome.value.status, seen, wandb_summary(tmp_path)[-1]) == ("completed", ["completed"], 0)
