"""The best step, patience, and exports of the best or the mean."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.common.errors import UsageError
from launcher.storage.results import read_scores
from launcher.storage.rundir import RunDirectory
from tests.forked import run_forked
from tests.train.runs import train

# The rate climbs until it does harm, so the best step lies in the middle.
CLIMB = "optim.lr=3 schedule=constant schedule.warmup=60 train.steps=60 eval.every=2 eval.patience=3"
KEPT = "checkpointing.keep=1 checkpointing.keep_best=2 checkpointing.every=5"


@pytest.fixture(scope="module")
def corpus(corpus):
    """With enough validation examples for a clear best step."""
    return [word.replace("eval.jsonl", "eval_large.jsonl") for word in corpus]


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("best")
    whole, lora = f"run.dir={root}/whole {CLIMB} {KEPT}", "lora.rank=2 optim.lr=1 checkpointing.every=2"
    first, again, *_ = train(corpus, whole, whole, f"run.dir={root}/lora {lora}")
    pieces = f"run.dir={root}/pieces {CLIMB} {KEPT}"
    *_, resumed = train(corpus, f"{pieces} train.stop_at={first.value.step - 2}", pieces, ranks=2)
    (root / "said.txt").write_text(first.output)
    return root, [first.value, again.value, resumed.value]


def weights(run_dir, folder, **form):
    launcher.export(run_dir, folder, **form)
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def test_a_run_ends_three_evaluations_after_its_best_however_it_was_started(runs):
    root, results = runs
    scores = read_scores(RunDirectory(root / "whole"))
    best, second = sorted(scores, key=scores.get)[:2]
    assert best + 6 < 60
    assert {(r.status, r.reason, r.best_step, r.step) for r in results} == {
        ("completed", "eval.patience", best, best + 6)
    }
    for name in ("whole", "pieces"):
        assert set(RunDirectory(root / name).checkpoints()) == {best, second, best + 6}


def test_the_end_tells_how_to_export_the_best_step(runs):
    said = (runs[0] / "said.txt").read_text()
    assert f"python -m launcher export {runs[0]}/whole OUT_DIR --best" in said and "may overfit" in said


def test_the_best_step_is_exported_and_its_loss_is_told(runs, tmp_path):
    root, (result, *_) = runs
    run = RunDirectory(shutil.copytree(root / "whole", tmp_path / "run"))
    expected = weights(run.checkpoint(result.best_step), tmp_path / "named")
    torch.testing.assert_close(weights(run.path, tmp_path / "best", best=True), expected, rtol=0, atol=0)
    shutil.rmtree(run.checkpoint(result.best_step))
    with pytest.raises(UsageError, match=r"keep_best.*the best that is left"):
        launcher.export(run.path, tmp_path / "gone", best=True)


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_an_average_is_the_mean_of_the_last_exports(runs, tmp_path, name):
    run = RunDirectory(runs[0] / name)
    a, b = (weights(path, tmp_path / path.name) for path in list(run.checkpoints().values())[-2:])
    mean = weights(run.path, tmp_path / "mean", average=2)
    torch.testing.assert_close(mean, {key: (a[key] + b[key]) / 2 for key in a})
    assert any(not torch.allclose(mean[key], b[key]) for key in b)
    with pytest.raises(UsageError, match="has 3 checkpoints"):
        launcher.export(run.path, tmp_path / "many", average=4)


def test_without_held_out_rows_the_keys_are_refused(tmp_path):
    (outcome,) = train([], f"run.dir={tmp_path} data.eval_fraction=0 checkpointing.keep_best=true")
    assert "no validation data" in str(outcome.value)


def test_an_export_scores_what_its_run_scored(runs, corpus, tmp_path):
    run_dir, folder = runs[0] / "whole", tmp_path / "my export"
    launcher.export(run_dir, folder, best=True)
    output = run_forked("eval", folder, *corpus, "train.seq_len=32", "precision=fp32", "run.device=cpu")
    best = min(read_scores(RunDirectory(run_dir)).values())
    assert json.loads(output.splitlines()[-1])["eval_loss"] == pytest.approx(best, rel=1e-5)
    assert "has no data" in run_forked("eval", folder, status=2)
