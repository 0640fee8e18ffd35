"""The walk of docs/phases.md, as it is written."""

import pytest
import transformers

from launcher.storage.rundir import RunDirectory, read_records
from tests.pages import run_page
from tests.support import ROOT


@pytest.mark.slow
def test_from_pretraining_to_an_export_each_stage_on_another_mesh(tmp_path):
    run_page(
        ROOT / "docs/phases.md",
        tmp_path,
        edit=lambda line: line.replace("run.nproc", "run.device=cpu run.nproc"),
    )
    runs = [RunDirectory(tmp_path / "runs" / name) for name in ("base", "sft", "dpo")]
    assert len({str(start["mesh"]) for run in runs for start in read_records(run.starts_file)}) == 5
    assert read_records(runs[2].metrics_file)[-1]["eval_reward_margin"] > 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert model.config.rope_parameters["rope_theta"] == 50000
