"""A checkpoint is whole and true, or it is not used."""

import json
import os
import pickle
import resource
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from launcher.checkpoint import manifest, tensors
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.common.errors import RunError, UsageError
from launcher.train.loop import Callback
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import result, training_rows
from tests.train.runs import attempt, config_of, train


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run"
    train(corpus, f"run.dir={path} checkpointing=sync checkpointing.every=2", ranks=2)
    return path


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def flip(path, place=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * place)] ^= 1
    path.write_bytes(data)


def stock_load(checkpoint, scratch):
    dcp_to_torch_save(checkpoint, scratch / "whole.pt")
    return torch.load(scratch / "whole.pt")


def reseal(folder):
    files = [path for path in folder.iterdir() if path.name != manifest.NAME]
    manifest.write(folder, manifest.read(folder)[0], manifest.measure(files))


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": lambda path: path.unlink(),
    "stale": lambda path: shutil.copy(path.parent.with_name("step_00000002") / path.name, path),
}


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "state.json", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damage_to_any_file_is_found(copy, caplog, name, damage):
    DAMAGE[damage](copy / "checkpoints/step_00000006" / name)
    assert find_checkpoint(copy).progress.step == 4
    assert "step_00000006" in caplog.text


def test_a_run_passes_over_damage_and_stops_when_nothing_is_whole(corpus, finished, copy, tmp_path):
    hopeless = shutil.copytree(copy, tmp_path / "hopeless")
    for path in [copy / "checkpoints/step_00000006", *(hopeless / "checkpoints").iterdir()]:
        flip(path / "__1_0.distcp")
    (copy / "checkpoints/.partial-8-killed").mkdir()
    healed, stopped = train(corpus, f"resume={copy}", f"run.dir={hopeless}", ranks=2)

    assert "step_00000006: __1_0.distcp does not match its checksum" in healed.output
    assert [row["loss"] for row in training_rows(copy)] == [row["loss"] for row in training_rows(finished)]
    assert len(list((copy / "checkpoints").iterdir())) == 3
    assert "No whole checkpoint" in str(stopped.value)
    assert training_rows(hopeless) == training_rows(finished)


def test_stock_tools_read_a_checkpoint(finished, tmp_path):
    state = stock_load(finished / "checkpoints/step_00000006", tmp_path)
    assert state["model"]["layers.1.mlp.up_proj.weight"].shape == (64, 32)
    assert state["optimizer"]["norm.weight"]["step"] == 6


def test_metadata_that_would_run_code_is_not_opened(corpus, copy, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    newest = copy / "checkpoints/step_00000006"
    (newest / ".metadata").write_bytes(pickle.dumps(Planted()))
    reseal(newest)
    (outcome,) = train(corpus, f"resume={copy}")
    assert "is not opened" in str(outcome.value)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_rather_than_passed_over(copy):
    with mock.patch.object(manifest, "FORMAT_VERSION", 2):
        manifest.write(copy / "checkpoints/step_00000006", 6, {})
    with pytest.raises(UsageError, match="format version 2"):
        find_checkpoint(copy)


def test_another_dtype_is_not_converted(finished):
    with pytest.raises(UsageError, match="bfloat16"):
        Reader(find_checkpoint(finished).path).load(
            {"model": {"norm.weight": torch.empty(32, dtype=torch.bfloat16)}}
        )


def train_with_a_slow_disk(world, config):
    write, steps = tensors.write, []

    def late(*args):
        while len(steps) < 3:  # the save of step 2 sees step 3 change the weights
            time.sleep(0.01)
        write(*args)

    with mock.patch.object(tensors, "write", late):
        run(config, [Callback(lambda loop, result: steps.append(result.step))])


def test_an_async_save_holds_its_own_step(corpus, finished, tmp_path):
    on_ranks(2, train_with_a_slow_disk, config_of(corpus, f"run.dir={tmp_path}/run checkpointing.every=2"))
    found, expected = (path / "checkpoints/step_00000002" for path in (tmp_path / "run", finished))
    torch.testing.assert_close(stock_load(found, tmp_path), stock_load(expected, tmp_path), rtol=0, atol=0)
    assert (found / "state.json").read_text() == (expected / "state.json").read_text()


def train_until_one_disk_fills(world, config):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(loop, result):
        loop.checkpoints.wait()
        if world.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))

    return attempt(run, config, [Callback(fill, every=3)]).value


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_full_disk_ends_every_rank_and_leaves_earlier_checkpoints(corpus, tmp_path, mode):
    config = config_of(
        corpus, f"run.dir={tmp_path} checkpointing={mode} checkpointing.every=2 checkpointing.keep=1"
    )
    for error in on_ranks(2, train_until_one_disk_fills, config):
        assert isinstance(error, RunError)
        assert "step_00000004" in str(error)
        assert "disk space" in str(error)
    assert result(tmp_path)["status"] == "failed"
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000002"]
    assert find_checkpoint(tmp_path).progress.step == 2


def test_a_diverging_run_stops_with_only_finite_checkpoints(corpus, tmp_path):
    settings = "train.steps=50 train.max_skipped=3 checkpointing.every=1 checkpointing.keep=0"
    outcomes = train(
        corpus, *(f"run.dir={tmp_path}/{lr} optim.lr={lr} {settings}" for lr in ("1e20", "1e39"))
    )
    assert all("diverged" in str(outcome.value) for outcome in outcomes)
    assert training_rows(tmp_path / "1e20")[-1]["skipped"]
    assert "NaN" not in (tmp_path / "1e20/metrics.jsonl").read_text()
    for checkpoint in tmp_path.glob("*/checkpoints/*"):
        assert all(
            tensor.isfinite().all() for tensor in tensors.flatten(stock_load(checkpoint, tmp_path)).values()
        )
    assert json.loads((tmp_path / "1e39/result.json").read_text())["status"] == "failed"
