"""`Trainer` on a `datasets.Dataset`."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

import launcher
from tests.ranks import on_ranks
from tests.support import QUICK, training_rows
from tests.train.runs import attempt


def train_both_ways(world, corpus, folder):
    def trainer(*words, **datasets):
        return launcher.Trainer(launcher.load_config([*QUICK, "run.device=cpu", *words]), **datasets).run

    files = [Path(word.partition("=")[2]) for word in corpus[1:]]
    train, held_out = (Dataset.from_list([*map(json.loads, file.read_text().splitlines())]) for file in files)
    given = {"dataset": train, "eval_dataset": held_out}
    calls = {
        "files": trainer(*corpus, f"run.dir={folder}/files"),
        "first": trainer(f"run.dir={folder}/given", "train.stop_at=3", **given),
        "without": trainer(f"run.dir={folder}/given"),
        "resumed": trainer(f"run.dir={folder}/given", "mesh=fsdp_cp", **given),
        "scored": lambda: launcher.evaluate(folder / "given", eval_dataset=held_out),
        "scored without": lambda: launcher.evaluate(folder / "given"),
    }
    return {name: attempt(call).value for name, call in calls.items()}


def test_it_trains_resumes_and_scores_as_on_the_same_rows_in_files(corpus, tmp_path):
    found = on_ranks(2, train_both_ways, corpus, tmp_path, device="cpu")[0]
    given, files = (
        [row["batch_id"] for row in training_rows(tmp_path / name)] for name in ("given", "files")
    )
    assert given == files
    expected = pytest.approx(found["files"].eval_loss, rel=1e-5)
    assert [found["resumed"].eval_loss, found["scored"]["eval_loss"]] == [expected, expected]
    for name in ("without", "scored without"):
        assert "a Dataset, which a run directory does not store" in str(found[name])
