"""Whole runs, stopped on one mesh and resumed on another, against one process that never stops."""

import math
import shutil

import pytest

from launcher.checkpoint.tensors import Reader
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.storage.rundir import read_records
from launcher.train.commands import evaluate
from tests.preferences.support import pairs, write
from tests.ranks import has_fp8, on_ranks
from tests.support import result, training_rows
from tests.train.runs import train

COMMON = (
    "model.init_std=0.1 train.seq_len=131 train.global_batch=5 train.micro_batch=2 train.steps=3 "
    "schedule=constant schedule.warmup=0 optim.eps=0.01 optim.lr=0.02 train.compile=false"
)
LORA = "objective=dpo objective.loss=ipo lora.rank=4 lora.modules_to_save=[norm]"
RECIPES = {
    "full": "objective=dpo model.layers=4",
    "lora": LORA + " train.init_from={first}",
    "simpo": "objective=dpo objective.loss=simpo objective.beta=2 data.packing=none",
    "experts": "objective=dpo model.experts=4 model.active_experts=2 moe.balance=bias moe.weight=0.05",
}
# The recipe, the mesh of its first two steps, and that of the last.
CASES = [
    ("full", "mesh=fsdp_cp fsdp.reshard_after_forward=2", "mesh=fsdp_tp mesh.cp=2 mesh.cp_method=ulysses"),
    (
        "full",
        "mesh=fsdp_pp mesh.pp_schedule=interleaved",
        "mesh=hsdp mesh.replicate=2 mesh.shard=auto offload=cpu recompute=full",
    ),
    ("lora", "mesh=hsdp_cp mesh.replicate=2 mesh.shard=auto mesh.cp=2", "mesh=fsdp"),
    ("simpo", "mesh=fsdp_pp mesh.cp=2", "mesh=fsdp_tp"),
    ("experts", "mesh=fsdp_ep mesh.ep=4", "mesh=fsdp_pp mesh.ep=2"),
]
METRICS = ("loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    files = write(folder / "train.jsonl", pairs(60)), write(folder / "eval.jsonl", pairs(15, seed=1))
    return ["data=files", f"data.path={files[0]}", f"data.eval_path={files[1]}", *COMMON.split()]


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    """The folder of each recipe's run in one process. `first` has adapters that are not zero."""
    root = tmp_path_factory.mktemp("alone")
    recipes = {"first": LORA, **RECIPES}
    lines = [f"{line.format(first=root / 'first')} run.dir={root / name}" for name, line in recipes.items()]
    for outcome in train(data, *lines):
        assert getattr(outcome.value, "status", outcome.value) == "completed"
    return root


def assert_same(run, expected):
    for row, wanted in zip(training_rows(run), training_rows(expected), strict=True):
        assert row["batch_id"] == wanted["batch_id"]
        for name in (*METRICS, "grad_norm"):
            assert row[name] == pytest.approx(wanted[name], rel=2e-5, abs=1e-5), (run.name, row["step"], name)
    last, wanted = (read_records(folder / "metrics.jsonl")[-1] for folder in (run, expected))
    for name in (f"eval_{name}" for name in METRICS):
        assert last[name] == pytest.approx(wanted[name], rel=2e-5, abs=1e-5), (run.name, name)


def _stopped_and_resumed(data, alone, folder, cases, **launch):
    first = shutil.copytree(alone / "first", folder / "first")
    runs = [folder / f"{number} {case[0]}".replace(" ", "-") for number, case in enumerate(cases)]
    starts = [
        f"{RECIPES[recipe].format(first=first)} {mesh} train.stop_at=2 run.dir={run}"
        for (recipe, mesh, _), run in zip(cases, runs, strict=True)
    ]
    assert [getattr(o.value, "step", o.value) for o in train(data, *starts, **launch)] == [2] * len(cases)
    shutil.rmtree(first)
    resumes = [f"resume={run} {mesh}" for (_, _, mesh), run in zip(cases, runs, strict=True)]
    assert [getattr(o.value, "step", o.value) for o in train(data, *resumes, **launch)] == [3] * len(cases)
    for (recipe, *_), run in zip(cases, runs, strict=True):
        assert_same(run, alone / recipe)


@pytest.mark.slow
def test_any_mesh_and_a_resume_equal_one_process(data, alone, tmp_path):
    _stopped_and_resumed(data, alone, tmp_path, CASES, ranks=4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_so_do_gpus(data, alone, tmp_path):
    cases = [
        ("full", "mesh=fsdp_cp offload=cpu", "mesh=fsdp_pp offload=none"),
        ("lora", "mesh=fsdp", "mesh=ddp"),
    ]
    _stopped_and_resumed(data, alone, tmp_path, cases, ranks=2, device="cuda")


@pytest.mark.slow
def test_it_trains_in_fp8(data, tmp_path):
    if not has_fp8():
        pytest.skip("needs fp8")
    line = f"objective=dpo precision=fp8 train.steps=2 run.dir={tmp_path}"
    assert train(data, line, ranks=2, device="cuda")[0].value.status == "completed"
    first, second = training_rows(tmp_path)
    assert first["reward_margin"] == 0 != second["reward_margin"]


def test_the_reference_is_the_first_weights(alone):
    for recipe, first_loss in {"full": math.log(2), "experts": math.log(2), "lora": 25}.items():
        first, *_, last = training_rows(alone / recipe)
        assert (first["loss"], first["reward_margin"]) == pytest.approx((first_loss, 0), abs=1e-9)
        assert abs(last["reward_margin"]) > 1e-4


def test_a_checkpoint_holds_a_reference_of_what_trains(alone):
    def names(recipe, part):
        keys = Reader(alone / recipe / "checkpoints/step_00000003").tensors
        return {key.removeprefix(part) for key in keys if key.startswith(part)}

    assert names("lora", "reference.") == names("lora", "model.")
    assert all("lora_" in name or name == "norm.weight" for name in names("lora", "reference."))
    assert not names("simpo", "reference.")


def _evaluate(world, run):
    return evaluate(load_config([f"resume={run}"]))


def test_eval_uses_the_stored_reference(alone):
    scores = on_ranks(1, _evaluate, alone / "full")[0]
    assert scores["eval_loss"] == pytest.approx(result(alone / "full")["eval_loss"], rel=1e-6)


def test_a_run_with_no_reference_cannot_take_one_on_a_resume(data, alone, tmp_path):
    run = shutil.copytree(alone / "simpo", tmp_path / "run")
    (outcome,) = train(data, f"resume={run} objective.loss=sigmoid train.steps=4")
    assert isinstance(outcome.value, UsageError) and "train.init_from" in str(outcome.value)
