"""What a sweep ranks, what it runs again, and what it keeps. A stand-in for training makes the results."""

import json
from pathlib import Path

import optuna
import pytest
import yaml

from launcher.common.errors import UsageError
from launcher.config.hydra.layers import Composer
from launcher.data.tokenize.tokenizer import ByteTokenizer
from launcher.storage.rundir import Result
from launcher.sweep import run as sweeps
from launcher.sweep.pool import LocalPool
from launcher.sweep.proposals import Proposals
from tests.cli.support import summary, write
from tests.support import result

COMPOSER = Composer()
FILES = ["data=files", "data.path=a.jsonl"]
VALIDATED = [*FILES, "data.eval_path=valid.jsonl"]
PAIRS = ["data=files", "data.path=more_pairs.jsonl", "data.eval_path=pairs.jsonl"]
CUSTOM = ["objective=custom", "objective.target=mine.py:loss"]
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=1"]


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a sweep in `sweep/`, and returns the configs of the jobs that it trained."""
    monkeypatch.chdir(tmp_path)
    files = {f"{name}.jsonl": f'{{"text": "{name}"}}' for name in ("a", "b", "valid")}
    write(tmp_path, files | {"mine.py": "import helper\nloss = helper.loss", "helper.py": "loss = 1"})
    write(tmp_path, {"pairs.jsonl": json.dumps({"prompt": "Say it", "completion": "a long answer " * 2})})
    write(tmp_path, {"more_pairs.jsonl": json.dumps({"prompt": "Again", "completion": "another"})})
    for name in ("one", "copy", "other"):
        ByteTokenizer().save_pretrained(tmp_path / name)
    (tmp_path / "other/chat_template.jinja").write_text("{{ messages[0].content }}")
    trained = []

    def train(_, jobs):
        """Each job is better than the last by its loss per token, and worse by every other metric."""
        for job in jobs:
            config, number = job.config, len(list(Path("sweep").glob("*/result.json"))) + 1
            step = min(config.train.steps, config.train.stop_at or config.train.steps)
            record = {"step": step, "eval_loss": 1 / number, "eval_tokens": config.vars.get("tokens", 9)}
            record |= {"eval_bits_per_byte": number, "eval_cross_entropy": number}
            job.run.path.mkdir(exist_ok=True)
            job.run.write_config(config)
            job.run.metrics_file.write_text(json.dumps(record | {"eval_reward_accuracy": 0.5**number}) + "\n")
            status = "completed" if step == config.train.steps else "stopped"
            job.run.write_result(Result(status, step, 1.0, record["eval_loss"]))
            trained.append(config)
        return True

    def run(*arguments, status=0):
        trained.clear()
        assert sweeps.sweep(Proposals(COMPOSER, ["run.dir=sweep", *arguments])) == status
        return list(trained)

    monkeypatch.setattr(LocalPool, "run", train)
    return run


def ranks():
    return {row["job"]: row["rank"] for row in summary("sweep")}


@pytest.mark.parametrize(
    ("arguments", "metric", "first_job_wins"),
    [
        ([*VALIDATED, "data.path=a.jsonl,b.jsonl"], "eval_loss", False),
        ([*PAIRS, "train.seq_len=64,128"], "eval_loss", False),
        ([*FILES, "data.tokenizer=one,copy"], "eval_loss", False),
        ([*VALIDATED, "data.tokenizer=one,other"], "eval_bits_per_byte", True),
        ([*VALIDATED, "objective=dpo", "objective.beta=0.1,0.5"], "eval_reward_accuracy", True),
        ([*VALIDATED, *CUSTOM, "objective.args.gamma=1,2"], "eval_cross_entropy", True),
    ],
    ids=[
        "other training data",
        "lengths that cut nothing",
        "copies of a tokenizer",
        "tokenizers",
        "beta",
        "a custom loss",
    ],
)
def test_jobs_are_ranked_by_a_metric_that_compares(sweep, arguments, metric, first_job_wins):
    first, _ = sweep(*arguments)
    best = summary("sweep")[0]
    assert list(best)[1] == metric
    assert (best["job"] == Path(first.run.dir).name) == first_job_wins


@pytest.mark.parametrize(
    ("arguments", "cause", "cure"),
    [
        ([*FILES, "data.path=a.jsonl,b.jsonl"], "data.path", "data.eval_path"),
        ([*FILES, "data.tokenizer=one,other"], "data.tokenizer", "data.eval_path"),
        ([*FILES, "data.eval_path=valid.jsonl,b.jsonl"], "data.eval_path", "sweep.objective=none"),
        ([*VALIDATED, "objective=lm,dpo"], "objective.name", "sweep.objective=none"),
        ([*PAIRS, "train.seq_len=16,64"], "different tokens", "the same train.seq_len"),
        (["train.stop_at=2,4"], "different steps", "the same train.stop_at"),
        ([*VALIDATED, "data.tokenizer=one,other", "sweep.objective=eval_loss"], "tokenizer", "bits_per_byte"),
        ([*FILES, *OPTUNA, "data.eval_fraction=interval(0.1,0.2)"], "data.eval_fraction", "data.eval_path"),
    ],
)
def test_jobs_that_nothing_can_rank_are_refused_before_training(sweep, arguments, cause, cure):
    with pytest.raises(UsageError, match=f"{cause}.*{cure}"):
        sweep(*arguments)
    assert not Path("sweep").exists()


def test_such_jobs_run_unranked_if_asked_and_so_do_those_that_turn_out_to_differ(sweep):
    assert len(sweep(*FILES, "data.path=a.jsonl,b.jsonl", "sweep.objective=none")) == 2
    assert not sweep(*FILES, "data.path=a.jsonl,b.jsonl")
    assert set(ranks().values()) == {""}
    sweep(*FILES, "vars.tokens=8,9", "sweep.objective=auto")
    assert set(ranks().values()) == {""}
    assert not Path("sweep/best").is_symlink()


def test_a_job_that_was_cut_short_is_not_ranked_against_one_that_went_further(sweep):
    sweep("seed=1,2", "train.stop_at=2")
    assert ranks() == {"seed-1": "2", "seed-2": "1"}
    sweep("seed=1")
    assert ranks() == {"seed-1": "1", "seed-2": ""}


def test_optuna_is_told_the_metric_that_compares(sweep):
    sweep(*VALIDATED, *OPTUNA, "objective=dpo", "objective.beta=interval(0.1,0.5)")
    found, best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text()), summary("sweep")[0]
    assert found["best_value"] == 1 - float(best["eval_reward_accuracy"]) == 0.5
    assert found["best_params"]["objective.beta"] == float(best["objective.beta"])


def test_after_an_edit_the_jobs_run_anew_and_the_old_results_have_no_rank(sweep):
    command = [*VALIDATED, *CUSTOM, "seed=1"]
    sweep(*command, "train.stop_at=2")
    Path("helper.py").write_text("loss = 1  # a lone run that has not finished resumes after an edit")
    assert [Path(config.run.dir).name for config in sweep(*command)] == ["run"]
    Path("a.jsonl").touch()
    assert not sweep(*command)
    for number, file in enumerate(map(Path, ("a.jsonl", "valid.jsonl", "mine.py", "helper.py")), 2):
        file.write_text(file.read_text() + "\n")
        assert len(sweep(*command)) == 1
        assert {job: rank for job, rank in ranks().items() if rank} == {f"run_{number}": "1"}


def test_a_key_that_a_repeated_command_omits_keeps_its_value(sweep):
    once = [*FILES, "train.steps=7", "checkpointing.keep=0", "model.overrides={}", "optim=muon"]
    sweep("model.dim=32,64", "model.ffn_dim=${model.dim}", "sweep.max_jobs=3", "train.stop_at=2", *once)
    configs = sweep("model.dim=32,64,1024")
    assert [config.optim.lr for config in configs] == [3e-3, 3e-3, 1.2e-3]  # each derives its own
    assert [config.model.ffn_dim for config in configs] == [32, 64, 32]
    assert {(c.train.steps, c.checkpointing.keep, c.optim.name) for c in configs} == {(7, 0, "muon")}
    assert sorted(ranks()) == ["dim-1024", "dim-32", "dim-64"]
    with pytest.raises(UsageError, match="max_jobs is 3"):
        sweep("model.dim=16,32,64,128")
    (reset,) = sweep("model.dim=range(32,33)", "~train.steps")
    assert (reset.train.steps, reset.checkpointing.keep) == (200, 0)


def test_a_job_keeps_what_it_last_ran_with_and_nothing_of_another_option(sweep):
    sweep("seed=1,2", "train.stop_at=2", "mesh=ddp", "model=tiny", "train.seq_len=16")
    sweep("seed=range(2,3)", "train.steps=9", "train.stop_at=3", "checkpointing.keep=0")
    assert [config.checkpointing.keep for config in sweep("seed=1,2", "train.steps=9")] == [3, 0]
    (other,) = sweep("seed=range(1,2)", "model=hf", "model.path=one")
    assert (other.model.dim, other.train.seq_len, other.mesh.shard) == (None, 16, 1)


def test_a_stored_sweep_runs_no_code_and_writes_nothing_outside_its_folder(sweep, tmp_path):
    sweep("seed=1,2")
    manifest = Path("sweep/sweep.json")
    stored = manifest.read_text()
    manifest.write_text(stored.replace('"callbacks": []', '"callbacks": ["mine.py:loss"]'))
    with pytest.raises(UsageError, match=r"run\.trust_code"):
        sweep("seed=3,4")
    for name in ("../outside", "", str(tmp_path)):
        manifest.write_text(stored.replace('"name": "seed-2"', f'"name": "{name}"'))
        with pytest.raises(UsageError, match="outside the folder"):
            sweep("seed=1,2")
    manifest.write_text(stored)
    for name in ("multirun.yaml", "seed-1/console.log", ".submitit"):
        Path("sweep", name).symlink_to(tmp_path / "mine.py")
        with pytest.raises(UsageError, match="is a link"):
            sweep("seed=1,2")
        Path("sweep", name).unlink()
    manifest.unlink()
    with pytest.raises(UsageError, match=r"would overwrite sweep/summary\.csv"):
        sweep("seed=1,2")


def test_a_stored_study_gets_new_trials_from_each_command(sweep, tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    stored = [f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=lr", "hydra.sweeper.n_trials=1"]
    for _ in range(2):
        assert len(sweep(*VALIDATED, *OPTUNA, *stored, "optim.lr=interval(1e-4,1e-2)")) == 1
    losses = [float(row["eval_loss"]) for row in summary("sweep")]
    assert sorted(trial.value for trial in optuna.load_study("lr", storage).trials) == losses
    assert result("sweep/best")["eval_loss"] == losses[0]


def test_a_repeated_search_runs_no_trial_again(sweep):
    study = [*VALIDATED, *OPTUNA, "hydra.sweeper.n_trials=4", "optim.lr=interval(1e-4,1e-2)", "mesh.cp=1,3"]
    assert sweep(*study, status=1)
    rows = summary("sweep")
    assert {row["status"] for row in rows} == {"completed", "failed"}
    assert not sweep(*study, status=1)
    assert summary("sweep") == rows
