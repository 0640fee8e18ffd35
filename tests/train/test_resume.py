import json
import shutil
from pathlib import Path

import pytest

from launcher.common.errors import UsageError
from launcher.train.commands import evaluate
from tests.ranks import on_ranks
from tests.support import result, training_rows
from tests.train.runs import config_of, train


def column(run_dir, key):
    return [row[key] for row in training_rows(run_dir)]


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in (run_dir / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run"
    train(corpus, f"run.dir={path} checkpointing.every=2")
    return path


@pytest.fixture
def copy(finished, tmp_path):
    """Which also shows that a run directory can be moved."""
    return shutil.copytree(finished, tmp_path / "moved")


def test_a_resume_on_the_same_mesh_is_bit_identical(corpus, tmp_path):
    cases = ["mesh=hsdp_cp", "precision=fp16 checkpointing=sync", "optim=muon mesh=fsdp_pp precision=bf16"]
    commands = []
    for index, case in enumerate(cases):
        commands += [f"{case} run.dir={tmp_path}/whole{index}"]
        commands += [f"{case} run.dir={tmp_path}/cut{index} train.stop_at=3", f"resume={tmp_path}/cut{index}"]
    outcomes = train(corpus, *commands, ranks=2)
    assert [outcome.value.status for outcome in outcomes] == ["completed", "stopped", "completed"] * 3
    for index in range(len(cases)):
        for key in ("step", "loss", "grad_norm", "lr", "tokens", "batch_id"):
            assert column(tmp_path / f"cut{index}", key) == column(tmp_path / f"whole{index}", key)
        assert result(tmp_path / f"cut{index}") == result(tmp_path / f"whole{index}")


@pytest.mark.slow
def test_a_run_goes_on_from_any_mesh_on_any_other(corpus, tmp_path):
    for optim in ("adamw", "muon"):
        recipe = f"optim={optim} train.steps=10 model.vocab_size=262 model.ffn_dim=62 schedule.warmup=2"
        whole, cut = tmp_path / f"{optim}-whole", tmp_path / f"{optim}-cut"
        train(corpus, f"{recipe} run.dir={whole}", f"{recipe} run.dir={cut} train.stop_at=1")
        legs = {
            8: ["mesh.cp=2 mesh.tp=2"],
            4: ["mesh=fsdp_pp mesh.cp=2", "mesh=fsdp_pp mesh.tp=2"],
            3: ["mesh=fsdp offload=all recompute=full train.micro_batch=1"],
            2: ["mesh=fsdp fsdp.shard_dim=largest", "mesh=ddp fsdp.wrap=root"],
        }
        if optim == "muon":
            del legs[8], legs[4]
        step = 1
        for ranks, meshes in legs.items():
            train(
                corpus,
                *(f"resume={cut} {mesh} train.stop_at={(step := step + 1)}" for mesh in meshes),
                ranks=ranks,
            )
        train(corpus, f"resume={cut} mesh=fsdp")

        assert len((cut / "starts.jsonl").read_text().splitlines()) == step + 1
        assert column(cut, "batch_id") == column(whole, "batch_id")
        for key in ("loss", "grad_norm"):
            assert column(cut, key) == pytest.approx(column(whole, key), rel=1e-4)
        assert result(cut)["eval_loss"] == pytest.approx(result(whole)["eval_loss"], rel=1e-5)


def scores(world, configs):
    return [evaluate(config) for config in configs]


@pytest.mark.slow
def test_evaluation_counts_each_held_out_token_once_on_any_mesh(corpus, finished):
    texts = [json.loads(line)["text"] for line in Path(corpus[2].partition("=")[2]).read_text().splitlines()]
    meshes = ["mesh=fsdp train.global_batch=7", "mesh=hsdp_cp", "mesh=fsdp_pp", "mesh=fsdp_tp"]
    for score in on_ranks(4, scores, [config_of(corpus, f"resume={finished} {mesh}") for mesh in meshes])[0]:
        assert score["eval_tokens"] == sum(map(len, texts))  # each byte but the first, and the end
        assert score["eval_loss"] == pytest.approx(result(finished)["eval_loss"], rel=1e-6)


def test_a_new_learning_rate_and_more_steps_take_effect(corpus, copy):
    (outcome,) = train(
        corpus, f"resume={copy} optim.lr=0.5 schedule=constant schedule.warmup=0 train.steps=8"
    )
    assert column(copy, "step") == list(range(1, 9))
    assert column(copy, "lr")[6:] == [0.5, 0.5]
    assert "optim.lr: 0.003 -> 0.5" in outcome.output
    assert "train.steps: 6 -> 8" in outcome.output


def test_a_change_that_makes_another_run_is_refused_and_touches_nothing(corpus, copy, tmp_path):
    (tmp_path / "other.txt").write_text("other words " * 200)
    refused = {
        "model.dim=64": "model.dim is 64 now and was 32",
        "seed=1": "seed is 1 now and was 0",
        "train.global_batch=8": "train.global_batch is 8 now and was 4",
        "optim=muon": "optim.name is muon now and was adamw",
        "train.steps=3": "is at step 6",
        f"data.path={tmp_path}/other.txt": "other.txt",
        "data.packing=fit": "data.packing",
    }
    kept = ("config.yaml", "metrics.jsonl", "result.json")
    before = [(copy / name).read_bytes() for name in kept]
    commands = [*(f"resume={copy} {change}" for change in refused), f"run.dir={copy} resume=never"]
    for outcome, words in zip(train(corpus, *commands), [*refused.values(), "holds a run"], strict=True):
        assert isinstance(outcome.value, UsageError)
        assert words in str(outcome.value)
    assert [(copy / name).read_bytes() for name in kept] == before
    assert saved_steps(copy) == [2, 4, 6]


def test_resuming_an_older_checkpoint_sets_the_later_ones_aside(corpus, finished, copy):
    train(corpus, f"resume={copy}/checkpoints/step_00000002 optim.lr=0.1 train.stop_at=3")
    (aside,) = (copy / "superseded").iterdir()
    assert (saved_steps(copy), saved_steps(aside)) == ([2, 3], [4, 6])
    assert column(copy, "step") == [1, 2, 3]
    assert training_rows(aside) == training_rows(finished)


def test_a_branch_leaves_its_origin_alone_and_a_finished_run_stays_finished(corpus, finished, copy, tmp_path):
    branch = tmp_path / "branch"
    with (copy / "metrics.jsonl").open("a") as metrics:
        metrics.write('\0\0\n{"step": 7, "lo')  # as a crash can leave it
    train(corpus, f"resume={copy}/checkpoints/step_00000004 run.dir={branch}", f"resume={copy}")
    assert column(branch, "loss") == column(finished, "loss")
    assert (saved_steps(copy), result(copy)) == ([2, 4, 6], result(finished))
    assert training_rows(copy) == training_rows(finished)


def test_a_new_run_can_start_from_old_weights(corpus, finished, tmp_path):
    train(corpus, f"run.dir={tmp_path} train.init_from={finished} train.seq_len=48 seed=1 optim.lr=0")
    assert column(tmp_path, "step") == list(range(1, 7))
    assert result(tmp_path)["eval_loss"] == pytest.approx(result(finished)["eval_loss"], abs=0.01)
    assert abs(column(finished, "loss")[0] - result(finished)["eval_loss"]) > 0.03


def test_a_run_killed_before_its_first_save_starts_over_as_it_began(corpus, finished, tmp_path):
    train(corpus, f"run.dir={tmp_path} train.init_from={finished}")
    losses = column(tmp_path, "loss")
    shutil.rmtree(tmp_path / "checkpoints")
    (lost,) = train(corpus, f"resume={tmp_path}")
    assert "holds no checkpoint" in str(lost.value)  # it had completed, so its checkpoints are missing
    (tmp_path / "result.json").unlink()
    train(corpus, f"resume={tmp_path}")
    assert column(tmp_path, "loss") == losses


def test_retention_keeps_the_newest_and_the_milestones(corpus, tmp_path):
    train(
        corpus,
        f"run.dir={tmp_path} train.steps=9 checkpointing.every=1 "
        "checkpointing.keep=2 checkpointing.milestone=3",
    )
    assert saved_steps(tmp_path) == [3, 6, 8, 9]
