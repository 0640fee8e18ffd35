"""Whole runs: resuming on another mesh, a run as the teacher, on-policy sampling, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.common.errors import UsageError
from launcher.storage.rundir import RunDirectory, read_records
from tests.forked import run_forked
from tests.models.zoo import save_model
from tests.rl.support import HERE, prompts, saved, write
from tests.support import QUICK, training_rows
from tests.train.runs import train

STEPS = "train.steps=3 schedule=constant schedule.warmup=0 optim.eps=0.01 optim.lr=0.02 train.compile=false"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), "gemma2")


@pytest.fixture(scope="module")
def recipes(teacher, tmp_path_factory):
    folder, common = tmp_path_factory.mktemp("prompts"), f"objective=distill teacher.path={teacher} {STEPS}"
    files = write(folder / "train.jsonl", prompts(40)), write(folder / "eval.jsonl", prompts(7, seed=1))
    return {
        "text": f"{common} objective.ce_weight=0.3",
        "on_policy": f"{common} data.path={files[0]} data.eval_path={files[1]} objective.on_policy=true "
        "objective.divergence=reverse_kl rollout.max_tokens=12 rollout.stop=[a,e,i,o,u] train.seq_len=61 "
        f"rollout.target={HERE}:with_a_tool train.global_batch=5 lora.rank=4 lora.quantize=nf4",
    }


@pytest.fixture(scope="module")
def alone(corpus, recipes, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    for outcome in train(corpus, *(f"run.dir={root / name} {line}" for name, line in recipes.items())):
        assert getattr(outcome.value, "status", outcome.value) == "completed"
        assert "Teacher: " in outcome.output
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), [(4, "cpu"), (2, "cuda")])
def test_a_run_that_resumes_on_another_mesh_equals_one_process(
    corpus, recipes, alone, tmp_path, ranks, device
):
    meshes = {"text": ("mesh=fsdp_tp", "mesh=fsdp mesh.pp=2"), "on_policy": ("mesh=fsdp_cp", "mesh=ddp")}
    starts = [
        f"run.dir={tmp_path / name} {recipes[name]} {meshes[name][0]} train.stop_at=2" for name in meshes
    ]
    resumes = [
        f"resume={tmp_path / name} {meshes[name][1]} teacher.offload=true run.trust_code=true"
        for name in meshes
    ]
    outcomes = train(corpus, *starts, *resumes, ranks=ranks, device=device)
    assert [getattr(outcome.value, "step", outcome.value) for outcome in outcomes] == [2, 2, 3, 3]
    for name in meshes:
        found, expected = (read_records(root / name / "metrics.jsonl") for root in (tmp_path, alone))
        assert found[-1] == pytest.approx(expected[-1], rel=1e-4) and found[-1]["eval_loss"] > 0
        for row, wanted in zip(training_rows(tmp_path / name), training_rows(alone / name), strict=True):
            assert row["batch_id"] == wanted["batch_id"]
            assert (row["loss"], row["grad_norm"]) == pytest.approx(
                (wanted["loss"], wanted["grad_norm"]), rel=5e-5
            )


def test_the_metrics_add_up_and_no_checkpoint_holds_the_teacher(alone):
    row, last = training_rows(alone / "text")[0], read_records(alone / "text" / "metrics.jsonl")[-1]
    assert row["loss"] == pytest.approx(row["divergence"] + 0.3 * row["cross_entropy"])
    assert launcher.evaluate(alone / "text")["eval_loss"] == pytest.approx(last["eval_loss"])
    assert b"teacher" not in (RunDirectory(alone / "text").checkpoint(3) / ".metadata").read_bytes()


def test_a_resume_replays_the_students_samples(corpus, recipes, alone, tmp_path):
    run = RunDirectory(tmp_path)
    train(corpus, f"run.dir={tmp_path} {recipes['on_policy']} train.stop_at=2")
    train(corpus, f"resume={tmp_path} run.trust_code=true")
    shutil.rmtree(run.checkpoint(3))
    run.result_file.unlink()
    (outcome,) = train(corpus, f"resume={tmp_path} run.trust_code=true")
    assert "Step 3 replays" in outcome.output and saved(tmp_path, 3) == saved(alone / "on_policy", 3)
    assert len(saved(tmp_path, 3)) == 5 and "reward" not in training_rows(tmp_path)[-1]


@pytest.mark.slow
def test_a_run_teaches_what_its_export_does(corpus, teacher, tmp_path):
    lora = f"model=hf model.path={teacher} lora.rank=2 lora.quantize=nf4 lora.targets=[q_proj,lm_head]"
    words = [*corpus, *lora.split(), *STEPS.split(), "train.seq_len=32", f"run.dir={tmp_path / 'run'}"]
    run_forked(*words, "run.device=cpu")
    launcher.export(tmp_path / "run", tmp_path / "export")
    paths = {"a": tmp_path / "run", "b": tmp_path / "export", "c": teacher}
    train(
        corpus,
        *(
            f"run.dir={tmp_path / name} objective=distill teacher.path={path} {STEPS}"
            for name, path in paths.items()
        ),
    )
    of_run, of_export, of_base = (training_rows(tmp_path / name)[0]["grad_norm"] for name in paths)
    assert of_run == pytest.approx(of_export, rel=1e-5) and of_run != pytest.approx(of_base, rel=1e-4)


def test_a_copy_of_the_teacher_has_nothing_to_learn(corpus, tmp_path):
    source = f"run.dir={tmp_path / 'a'} {STEPS} model.experts=4 moe.balance=bias moe.weight=0.1"
    student = f"run.dir={tmp_path / 'b'} train.init_from={tmp_path / 'a'} moe.balance=none moe.weight=null"
    train(corpus, source, f"{student} objective=distill teacher.path={tmp_path / 'a'} model.experts=4")
    assert abs(training_rows(tmp_path / "b")[0]["loss"]) < 1e-6


def test_a_resume_takes_a_teacher_that_has_moved_and_no_other(corpus, teacher, alone, tmp_path):
    run = shutil.copytree(alone / "text", tmp_path / "run")
    moved, other = (
        shutil.copytree(teacher, tmp_path / "moved"),
        save_model(tmp_path / "other", "gemma2", seed=1),
    )
    refused, taken = train(
        corpus, *(f"resume={run} train.steps=4 teacher.path={path}" for path in (other, moved))
    )
    assert f"{other} is not the teacher" in str(refused.value) and teacher in str(refused.value)
    assert taken.value.step == 4


def test_a_teacher_that_cannot_teach_is_refused_before_training(corpus, teacher, tmp_path):
    swapped = Path(shutil.copytree(teacher, tmp_path / "swapped"))
    content = json.loads((swapped / "tokenizer.json").read_text())
    content["model"]["vocab"] |= {"a": 98, "b": 97}
    (swapped / "tokenizer.json").write_text(json.dumps(content))
    cases = {
        f"teacher.path={swapped}": "The token id 97 is 'b' in its tokenizer, and 'a' in the student's",
        f"teacher.path={teacher} data.chat_template=chatml": "It lacks the student's token '<|im_",
        f"teacher.path={tmp_path / 'typo'}": f"The teacher {tmp_path / 'typo'} cannot be used",
        f"teacher.path={save_model(tmp_path / 'gpt2', 'gpt2')} mesh.tp=2": "used. This model has no plan",
    }
    lines = [f"run.dir={tmp_path / 'run'} objective=distill {line}" for line in cases]
    for outcome, message in zip(train(corpus, *lines, ranks=2), cases.values(), strict=True):
        assert isinstance(outcome.value, UsageError) and message in str(outcome.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("objective=distill", "needs teacher.path"),
        ("teacher.path=a/b", "teacher.path is for objective=distill"),
        ("objective.temperature=2", "objective.temperature is for objective=distill"),
        ("recipe=distill objective.teacher_share=0.1", "is for objective.divergence=jsd"),
        ("recipe=distill objective.on_policy=true objective.ce_weight=1", "set objective.ce_weight=0"),
        ("recipe=distill objective.on_policy=true mesh.pp=2", "objective.on_policy does not combine"),
        ("recipe=distill rollout.max_tokens=9", "objective.on_policy"),
        ("recipe=distill teacher.quantize=nf4 mesh.tp=2", "teacher.quantize does not combine"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(corpus, line, message):
    with pytest.raises(UsageError, match=message):
        launcher.load_config([*corpus[1:], "data=files", *line.split()])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("text", "mesh=fsdp_tp"), ("on_policy", "mesh=fsdp_cp")])
def test_verify_and_plan(corpus, recipes, tmp_path, name, mesh):
    words = [*QUICK, *corpus, *recipes[name].split(), "run.device=cpu"]
    assert "PASSED" in run_forked("verify", *words, mesh, "run.nproc=2", cwd=tmp_path)
    assert "Teacher:" in run_forked("plan", *words, "plan.world=2", "plan.dry_run=true", cwd=tmp_path)
