"""The commands of the manual, in a copy of the example's folder."""

import json
import shutil

import pytest

from tests.support import QUICK, ROOT, launch, training_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpus")]

GATED = "model.target=my.py:GatedDecoder"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "docs/examples/research", tmp_path / "research")


def test_a_sweep_runs_a_users_objective_and_callback_on_its_ranks(corpus, folder):
    words = "objective.args.gamma=0,2", "mesh=fsdp_tp", "run.nproc=2", "run.dir=sweep"
    launch("-m", "focal.yaml", *QUICK, *corpus, *words, cwd=folder)
    plain, focal = (training_rows(folder / f"sweep/gamma-{gamma}")[-1] for gamma in (0, 2))
    assert plain["loss"] == pytest.approx(plain["cross_entropy"])
    assert focal["loss"] < focal["cross_entropy"]
    assert focal["embedding_grad_norm"] > 0


def test_verify_passes_with_all_of_a_users_code(corpus, folder):
    assert "PASSED" in launch("verify", "focal.yaml", GATED, *QUICK, *corpus, "mesh=fsdp_pp", cwd=folder)


def test_plan_takes_a_subclass_with_a_term_through_a_dry_run(folder):
    words = "plan.world=4", "plan.device=h100", "plan.dry_run=true", "plan.json=plan.json", "mesh.pp=2"
    launch("plan", "focal.yaml", GATED, *words, cwd=folder)
    assert "mesh.pp=2" in json.dumps(json.loads((folder / "plan.json").read_text()))
