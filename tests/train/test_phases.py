"""Batch ramps and phases in whole runs: on any mesh, and however often they are started."""

from pathlib import Path

import pytest

from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.storage.results import phase_starts
from launcher.storage.rundir import RunDirectory, read_records, read_stored_config
from tests.data.support import write_jsonl
from tests.data.test_preview import command, id_of  # noqa: F401
from tests.released import observe
from tests.released.support import copy_stored, expected, inside
from tests.train.runs import train
from tests.train.test_resume import column

pytestmark = pytest.mark.slow

RAMP = "train.global_batch=1 train.batch_ramp=[{step:3,rows:5},{step:5,rows:3}] train.micro_batch=2"
FIRST = f"{RAMP} model.tie_embeddings=true schedule=constant eval.every=2 checkpointing.keep=1"
PHASE = "train.new_phase=true"


@pytest.fixture(scope="module")
def stages(corpus, tmp_path_factory):
    """The commands that follow the first: another mixture and batch, and then longer rows."""
    digits = tmp_path_factory.mktemp("digits") / "digits.jsonl"
    write_jsonl(digits, [{"text": str(7**n)} for n in range(200)])
    words = corpus[1].removeprefix("data.path=")
    mix = f"data.mix=[{{path:{digits},name:digits}},{{path:{words},name:words,weight:2}}]"
    return (
        f"{PHASE} {mix} data.eval_fraction=0.05 train.global_batch=6 train.steps=9",
        f"{PHASE} train.seq_len=64 model.rope_theta=50000 train.steps=12",
    )


@pytest.fixture(scope="module")
def runs(corpus, stages, tmp_path_factory):
    root = tmp_path_factory.mktemp("phases")
    second, third = stages

    def story(name, *commands):
        return [
            f"run.dir={root}/{name} {FIRST} {commands[0]}",
            *(f"resume={root}/{name} {c}" for c in commands[1:]),
        ]

    plain = train(
        corpus,
        *story("one", "", second.replace(PHASE, ""), f"{PHASE} train.seq_len=64", f"{PHASE} model.dim=16"),
        *(f"resume={root}/one {line}" for line in (second, third, third)),
        f"run.dir={root}/new {PHASE}",
        f"run.dir={root}/tuned train.init_from={root}/one train.steps=1",
    )
    pp, cp, tp = "mesh=fsdp mesh.pp=2", "mesh=hsdp_cp", "mesh=fsdp mesh.tp=2"
    stopped = [f"{cp} train.stop_at=3", pp, f"{second} {tp} train.stop_at=7", f"{second} {cp}"]
    many = train(
        corpus,
        *story("pipeline", pp),
        *story("many", *stopped, f"{third} {cp} train.stop_at=10", pp),
        ranks=4,
    )
    assert not [outcome.value for outcome in many if isinstance(outcome.value, Exception)]
    return root, plain


def evaluations(run_dir, key):
    return {row["step"]: row[key] for row in read_records(run_dir / "metrics.jsonl") if key in row}


@pytest.mark.parametrize(("name", "steps"), [("pipeline", 6), ("many", 12)])
def test_meshes_and_stops_change_nothing(runs, name, steps):
    root, _ = runs
    for key in ("batch_id", "tokens", "epoch", "lr"):
        assert column(root / name, key) == column(root / "one", key)[:steps]
    for key in ("loss", "grad_norm"):
        assert column(root / name, key) == pytest.approx(column(root / "one", key)[:steps], rel=2e-5)
    for key in ("eval_loss", "eval_loss/digits"):
        now, plain = evaluations(root / name, key), evaluations(root / "one", key)
        common = {step: loss for step, loss in plain.items() if step <= steps}
        assert {step: now[step] for step in common} == pytest.approx(common, rel=2e-5)


def test_the_optimizer_and_the_counts_go_on_and_each_boundary_is_kept(runs):
    root, outcomes = runs
    run = RunDirectory(root / "one")
    assert phase_starts(run) == [6, 9] and set(run.checkpoints()) == {6, 9, 10, 12}  # 10 is the best
    progress = Checkpoint.read(run.checkpoint(12)).progress
    assert [(phase.rows, phase.tokens) for phase in progress.phases] == [(18, 18 * 32), (36, 36 * 32)]
    assert progress.rows == 54
    assert "from step 3, 5 sequences" in outcomes[0].output
    assert "train.jsonl resumes after 18 sequences" in outcomes[4].output
    assert "Phase 3: steps 10 to 12, 1,152 tokens" in outcomes[5].output
    assert list(evaluations(run.path, "eval_loss/digits")) == [8, 9, 10, 12]


def test_a_run_from_the_weights_keeps_their_rope(runs):
    assert read_stored_config(runs[0] / "tuned")["model"]["rope_theta"] == 50000


def test_refusals_name_a_cure(runs):
    _, outcomes = runs
    causes = {1: "train.new_phase=true", 2: "leaves the new phase no step", 3: "model.dim", 7: "Add resume="}
    for number, cause in causes.items():
        assert isinstance(outcomes[number].value, UsageError) and cause in str(outcomes[number].value)


def test_a_preview_shows_the_steps_of_every_phase_and_of_one_to_come(runs, stages, command):  # noqa: F811
    run = runs[0] / "one"
    trained = column(run, "batch_id")
    assert [id_of(command(run, "--step", step, "--json")) for step in range(1, 13)] == trained
    coming = command(run / "checkpoints/step_00000006", *stages[0].split(), "--step", 8, "--json")
    assert id_of(coming) == trained[7]


def _begin_phases(names):
    write_jsonl(Path("new.jsonl"), [{"text": f"a new source, line {n}"} for n in range(300)])
    mix = "data.mix=[{path:new.jsonl,weight:0.0001},{path:train.jsonl}]"
    for name in names:
        observe.resumed(name, mix, "data.path=null", PHASE)


def test_a_source_of_a_released_run_keeps_its_place(tmp_path_factory):
    folder, names = copy_stored(tmp_path_factory), ["adamw", "stream"]
    inside(folder, _begin_phases, names)
    for name in names:
        trained = [row["batch_id"] for row in expected(name)["resumed"]["metrics"] if "batch_id" in row]
        assert column(folder / name, "batch_id") == trained
        assert phase_starts(RunDirectory(folder / name))
