"""What real runs tell of themselves: their status, their layers, and where their time went."""

import json
import math
import os
import signal
import time
from unittest import mock

import pytest
import torch

from launcher.config.hydra.compose import load_config
from launcher.modeling.build import build_spec
from launcher.storage import lock
from launcher.storage.results import read_wall_time
from launcher.storage.rundir import Result, RunDirectory, read_records
from launcher.tracking import clock, status
from launcher.tracking.diagnosis import find_blow_ups, read_layers
from launcher.train import loop
from launcher.train.callbacks import Callback
from launcher.train.run import run
from tests.forked import forked, run_forked
from tests.ranks import on_ranks
from tests.reference import plain_loss, plain_network, random_rows
from tests.support import QUICK, command, training_rows
from tests.tracking.support import make_run
from tests.train.runs import config_of, train

LAYERS = (
    "log.layers=2 train.steps=4 model.tie_embeddings=true model.init_std=0.1 data.packing=fit optim.eps=0.01 "
    "optim.lr=0.05 schedule=constant schedule.warmup=0"
)


def test_status_tells_each_kind_of_run(tmp_path):
    make_run(tmp_path / "a/done", Result("completed", 6, 1.25)).checkpoint(6).mkdir(parents=True)
    (tmp_path / "a/done/checkpoints/step_00000006/manifest.json").touch()
    os.utime(tmp_path / "a/done/checkpoints/step_00000006/manifest.json", (0, time.time() - 7300))
    (tmp_path / "a/best").symlink_to("done")
    make_run(tmp_path / "b", Result("failed", 3, reason="out of \x1b[2Jmemory"))
    make_run(tmp_path / "c", Result("stopped", 3, reason="SIGTERM"))
    make_run(tmp_path / "d").result_file.write_text("[")
    make_run(tmp_path / "e")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("a: 1")
    runs = json.loads(run_forked("status", tmp_path, "--json"))["runs"]
    assert [(one["status"], one["step"]) for one in runs] == [
        *(("completed", 6), ("failed", 3), ("stopped", 3), ("damaged", 6), ("failed", 6))
    ]
    assert "killed" in runs[-1]["reason"] and (runs[-1]["loss"], runs[-1]["tokens_per_s"]) == (1.5, 100)
    table = run_forked("status", cwd=tmp_path)
    assert "step 6, 2 h 1 min ago" in table and "out of  [2Jmemory" in table


def test_status_sees_a_live_run_and_then_its_death(corpus, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    with forked(command(*QUICK, *corpus, "train.steps=100000", f"run.dir={directory.path}")) as process:
        deadline = time.monotonic() + 120
        while not any(one.step > 1 for one in status.statuses(tmp_path)) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert [one.status for one in status.statuses(tmp_path)] == ["running"]
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate(60)
    time.sleep(0.5)
    (found,) = status.statuses(tmp_path)
    assert (found.status, found.steps) == ("failed", 100_000) and "killed" in found.reason
    assert " left" in directory.log_file.read_text()


def test_status_waits_for_a_lease_on_another_machine_to_be_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS", 3.0)
    lease, directory = lock.Lease(tmp_path), make_run(tmp_path)
    with mock.patch.object(lock, "_this_process", return_value={"machine": "another", "pid": 1}):
        lease.acquire(0)
    assert status.status_of(directory).status == "running"
    lease.released.set()  # it falls silent, as if it were killed
    time.sleep(0.4)
    assert status.status_of(directory).status == "failed"
    lease.release()


def _first_step(world, corpus, folder):
    config = config_of(corpus, f"{LAYERS} log.layers=1 train.steps=1 train.clip=0.01 run.dir={folder}")
    rows, after = random_rows(4, 32, 257), {}

    def replace_data(own):
        own.batches.data = mock.Mock(batch=lambda step, _: rows)

    def keep(own, result):
        after.update(
            {name: p.detach().full_tensor().clone() for name, p in own.train_step.model.trainable.items()}
        )

    run(config, [Callback(keep, on_start=replace_data)])
    network, outputs = plain_network(build_spec(config, 257)), []
    network.layers["1"].register_forward_hook(lambda module, args, output: outputs.append(output))
    plain_loss(network, rows).backward()
    own = {name: p for name, p in network.named_parameters() if name.startswith("layers.1.")}
    norm = torch.nn.utils.get_total_norm
    return {
        "grad_norm": norm([p.grad for p in own.values()]).item(),
        "update_ratio": (norm([after[name] - p for name, p in own.items()]) / norm(own.values())).item(),
        "activation_rms": outputs[0].square().mean().sqrt().item(),
    }


def test_a_layers_values_are_those_of_plain_torch(corpus, tmp_path):
    expected = on_ranks(1, _first_step, corpus, tmp_path, device="cpu")[0]
    (record,) = read_records(tmp_path / "layers.jsonl")
    assert {name: record[name]["layers.1"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert list(record["grad_norm"]) == ["embed_tokens", "layers.0", "layers.1", "norm"]
    assert math.hypot(*record["grad_norm"].values()) == pytest.approx(training_rows(tmp_path)[0]["grad_norm"])


@pytest.mark.slow
def test_layers_are_the_same_on_any_mesh_and_through_a_resume(corpus, tmp_path):
    meshes = [
        "mesh=fsdp_tp mesh.cp=2 recompute=full",
        "mesh=fsdp_pp",
        "mesh=hsdp mesh.replicate=2 mesh.shard=2 offload=cpu",
    ]
    train(corpus, f"{LAYERS} run.dir={tmp_path / 'one'}", f"{LAYERS} log.layers=0 run.dir={tmp_path / 'off'}")
    starts = [
        f"{LAYERS} {mesh} checkpointing.every=3 run.dir={tmp_path / str(n)}" for n, mesh in enumerate(meshes)
    ]
    branch = f"resume={RunDirectory(tmp_path / '0').checkpoint(3)} run.dir={tmp_path / 'branch'}"
    train(corpus, *starts, branch, ranks=4)
    expected = read_records(tmp_path / "one/layers.jsonl")
    for name in ("0", "1", "2", "branch"):
        for record, wanted in zip(read_records(tmp_path / name / "layers.jsonl"), expected, strict=True):
            assert record == {key: pytest.approx(value, rel=1e-4) for key, value in wanted.items()}, name
    assert [row["loss"] for row in training_rows(tmp_path / "off")] == [
        row["loss"] for row in training_rows(tmp_path / "one")
    ]
    assert [record["step"] for record in expected] == [2, 4] and not (tmp_path / "off/layers.jsonl").exists()


def _graphs_by_step(world, corpus, folder):
    from torch._dynamo.utils import counters

    graphs, line = (
        [],
        f"{LAYERS} log.layers=3 data.packing=concat train.compile=true run.device=cuda run.dir={folder}",
    )
    run(config_of(corpus, line), [Callback(lambda *_: graphs.append(counters["stats"]["unique_graphs"]))])
    return graphs


@pytest.mark.slow
def test_measuring_the_layers_compiles_nothing(corpus, tmp_path):
    graphs = on_ranks(1, _graphs_by_step, corpus, tmp_path, device="cuda")[0]
    assert len(set(graphs)) == 1 and graphs[0] and read_wall_time(RunDirectory(tmp_path))["compiling"] > 0
    assert len(read_records(tmp_path / "layers.jsonl")[0]["activation_rms"]) == 2


def test_the_layer_that_blows_up_is_named(corpus, tmp_path):
    train(
        corpus,
        "model.layers=4 log.layers=1 optim.groups=[{match:layers.2.mlp.*,lr_scale:3000}]"
        f" run.dir={tmp_path}",
    )
    assert find_blow_ups(read_layers(RunDirectory(tmp_path)))[0].layer == "layers.2"


def _with_slow_evaluations(world, corpus, folder):
    """The clock jumps by 1,000 seconds in each evaluation, and by 100 in each save."""
    skipped, real = [0], time.perf_counter

    def taking(seconds, function):
        def slow(*args):
            skipped[0] += seconds
            return function(*args)

        return slow

    with (
        mock.patch.object(clock, "time", mock.Mock(perf_counter=lambda: real() + skipped[0], time=time.time)),
        mock.patch.object(loop, "validate", taking(1000, loop.validate)),
        mock.patch.object(loop.Checkpoints, "save", taking(100, loop.Checkpoints.save)),
    ):
        run(load_config([*QUICK, *corpus, "eval.every=2", "checkpointing.every=2", f"run.dir={folder}"]))


def test_the_speed_leaves_out_evaluations_and_saves(corpus, tmp_path):
    on_ranks(1, _with_slow_evaluations, corpus, tmp_path, device="cpu")
    seconds = read_wall_time(RunDirectory(tmp_path))
    assert (seconds["evaluating"], seconds["saving"]) == pytest.approx((3000, 300), abs=60)
    rows = training_rows(tmp_path)
    assert (
        sum(128 / row["tokens_per_s"] for row in rows)
        <= seconds["training"] + seconds["waiting for data"] + 0.01
    )
    assert "evaluating 50 min" in (tmp_path / "train.log").read_text()
