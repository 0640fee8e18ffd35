"""A run directory never lies, and never loses anything."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import launcher
from launcher.common.errors import UsageError
from launcher.storage.rundir import RunDirectory, read_stored_config
from tests.forked import run_forked
from tests.ranks import on_ranks
from tests.stages import support
from tests.stages.support import read_json
from tests.support import QUICK, result, training_rows


@pytest.fixture(autouse=True)
def train(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: support.train(*QUICK, *corpus, *words)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def saved(folder):
    return list(RunDirectory(folder).checkpoints())


def test_a_finished_run_refuses_other_settings_and_keeps_its_record(train, corpus):
    train("run.dir=run")
    before = contents("run")
    for outcome in (
        train("optim.lr=0.01 run.dir=run"),
        train("optim.lr=0.01 train.steps=9 run.dir=run"),
        train("seed=1 run.dir=run"),
        train(corpus[1].replace("data.path", "data.eval_path"), "run.dir=run"),
        support.train("resume=run optim.weight_decay=0"),
    ):
        assert isinstance(outcome.value, UsageError), outcome.output
    assert contents("run") == before

    assert train("mesh=ddp log.every=3 run.dir=run").value.status == "completed"
    assert all(
        before[Path("run", name)] == Path("run", name).read_bytes() for name in ("config.yaml", "result.json")
    )
    assert support.train("resume=run optim.lr=0.01 train.steps=9").value.step == 9


def test_a_repeated_command_keeps_the_keys_that_it_omits(train):
    words = "recipe=tinyshakespeare checkpointing.every=1 run.dir=run"
    train(words, "checkpointing.keep=0 optim.lr=0.01 eval.every=2 train.stop_at=5")
    train(words)
    stored = read_stored_config("run")
    assert saved("run") == [1, 2, 3, 4, 5, 6]
    assert (stored["optim"]["lr"], stored["eval"]["every"]) == (0.01, 2)  # the recipe has other values
    assert launcher.load_config(["run.dir=run", "~checkpointing.keep"]).checkpointing.keep == 3

    support.train("resume=run checkpointing.keep=7 train.steps=7 train.stop_at=7")
    assert launcher.load_config(["resume=run/checkpoints/step_00000002"]).checkpointing.keep == 7


def test_a_phase_that_was_killed_before_its_first_save_changes_no_checkpoint(train):
    train("run.dir=run")
    scores, config = launcher.evaluate("run"), read_json(launcher.export("run", "before") / "config.json")
    phase = "train.new_phase=true model.rope_theta=7 train.seq_len=64 train.steps=8"
    shutil.copytree("run", "whole")
    support.train("resume=whole", phase)
    with (
        mock.patch("launcher.train.loop.Loop.run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        support.train("resume=run", phase)

    assert launcher.evaluate("run") == launcher.evaluate("run", best=True) == scores
    assert read_json(launcher.export("run", "after") / "config.json") == config
    assert launcher.load_config(["train.init_from=run"]).model.rope_theta is None
    support.train("resume=run")
    assert training_rows("run")[-1]["loss"] == training_rows("whole")[-1]["loss"]

    Path("run/checkpoints/step_00000008/state.json").write_text("damaged")
    with pytest.raises(UsageError, match=r"another model\.rope_theta.*step_00000006"):
        launcher.export("run", "mixed")


@pytest.mark.parametrize(
    "name", ["config.yaml", "result.json", "metrics.jsonl", "checkpoints/step_00000006/a"]
)
def test_a_folder_with_the_users_own_file_is_refused(train, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text('{"status": "mine"}\n')
    before = contents(".")
    assert "which no run wrote" in str(train("run.dir=.").value)
    assert contents(".") == before


def test_other_files_may_share_the_folder_and_a_refused_command_leaves_nothing(train):
    for words in ("run.dir=deep/run", ""):
        assert isinstance(train("train.freeze=[nothing]", words).value, UsageError)
    run_forked(*QUICK, "train.freeze=[nothing]", "run.nproc=2", "run.device=cpu", status=2)
    assert not list(Path().iterdir())
    Path("notes.txt").write_text("mine")
    assert train("run.dir=.").value.status == "completed"


def test_the_best_and_each_final_checkpoint_are_kept(train):
    Path("other.jsonl").write_text('{"text": "0123456789"}\n')  # which training makes less and less likely
    train(
        "data.eval_path=other.jsonl schedule=constant schedule.warmup=0",
        "eval.every=1 checkpointing.keep=1 run.dir=run",
    )
    assert saved("run") == [result("run")["best_step"], 6]
    support.train("resume=run train.steps=8")
    support.train("resume=run train.steps=10 checkpointing.every=1")
    assert set(saved("run")) == {result("run")["best_step"], 6, 8, 10}


def test_the_ranking_starts_again_with_other_validation_data_or_another_objective(train):
    Path("digits.jsonl").write_text('{"text": "0123456789"}\n' * 4)
    Path("own.py").write_text("def tenfold(tokens):\n    return -10 * tokens.logprob\n")
    train("schedule=constant schedule.warmup=0 eval.every=2 eval.patience=2 run.dir=run")
    shutil.copytree("run", "objective")
    support.train("resume=run data.eval_path=digits.jsonl train.steps=10")
    support.train("resume=objective objective=custom objective.target=own.py:tenfold train.steps=12")
    assert result("run")["best_step"] > 6 and 6 in saved("run")
    assert (result("objective")["step"], result("objective")["best_step"]) == (12, 12)


def test_an_export_of_an_unfinished_run_names_its_step(train, capsys):
    train("train.stop_at=2 run.dir=run")
    launcher.export("run", "out")
    assert "step 2 of 6" in (said := capsys.readouterr().err) and "has not finished" in said


class Average:
    """Keeps a sharded average of the weights, and some plain state."""

    def __init__(self):
        self.state = {"weights": {}, "losses": [], "total": torch.zeros(2)}

    def after_step(self, loop, result):
        for name, weight in loop.state.weights.items():
            self.state["weights"][name] = weight.detach() + 0.5 * self.state["weights"].get(name, 0)
        self.state["losses"].append(result.loss)
        self.state["total"] += result.grad_norm

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class ByRank(Average):
    def state_dict(self):
        return {"rank": torch.distributed.get_rank()}


def _with_callbacks(world, commands):
    def run(kind, words):
        callback = kind()
        outcome = support.attempt(launcher.Trainer(launcher.load_config(words), [callback]).run)
        weights = {name: x.full_tensor() for name, x in callback.state["weights"].items()}
        return outcome.value, weights, callback.state["losses"], callback.state["total"]

    return [run(kind, words) for kind, words in commands]


@pytest.mark.slow
def test_a_callbacks_state_is_restored_on_another_mesh_and_a_slow_run_saves_by_the_clock(corpus, tmp_path):
    words = [*QUICK, *corpus, "checkpointing.keep=0", "run.device=cpu"]
    first = [*words, f"run.dir={tmp_path}/run"]
    whole, _, _, refused = on_ranks(
        2,
        _with_callbacks,
        [
            (Average, [*words, f"run.dir={tmp_path}/whole", "checkpointing.every_minutes=1e-9"]),
            (Average, [*first, "mesh=fsdp_tp", "train.stop_at=2"]),
            (Average, [*first, "mesh=fsdp_pp", "train.stop_at=4"]),
            (ByRank, [*words, f"run.dir={tmp_path}/by_rank"]),
        ],
        device="cpu",
    )[0]
    ((_, weights, losses, total),) = on_ranks(
        3, _with_callbacks, [(Average, [*first, "mesh=fsdp"])], device="cpu"
    )[0]
    assert losses == pytest.approx(whole[2], rel=1e-5) and total.allclose(whole[3], rtol=1e-4)
    assert weights.keys() == whole[1].keys()
    assert all(weights[name].allclose(whole[1][name], atol=1e-4) for name in weights)
    assert "ByRank.rank differs between ranks" in str(refused[0])
    assert saved(tmp_path / "whole") == [1, 2, 3, 4, 5, 6] and saved(tmp_path / "run") == [2, 4, 6]
