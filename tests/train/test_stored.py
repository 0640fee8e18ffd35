"""What a release stored still opens.

stored/fp8 is a checkpoint of commit 8a287a3, from two ranks after two of four steps, and its data. Its
weights are inside torchao's tensor subclass.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from tests.ranks import has_fp8
from tests.support import ROOT, launch, training_rows
from tests.train.runs import train

CHECKPOINT = ROOT / "tests/stored/fp8/step_00000002"
DATA = f"data.path={CHECKPOINT.parent}/rows.jsonl"


def test_a_released_fp8_checkpoint_exports_without_torchao(tmp_path):
    (tmp_path / "torchao.py").write_text("raise ModuleNotFoundError('No module named torchao')")
    launch("export", CHECKPOINT, tmp_path / "export", cwd=tmp_path)
    (file,) = tmp_path.glob("export/*.safetensors")
    exported = load_file(file)["model.layers.0.mlp.up_proj.weight"]

    import torchao.float8  # noqa: F401  With its own classes, torch's own reader opens the file.

    expected = {"model.layers.0.mlp.up_proj.weight": torch.empty(16, 16)}
    dcp.load(expected, checkpoint_id=CHECKPOINT, no_dist=True)
    assert torch.equal(exported, *expected.values())


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "bf16"), pytest.param("cuda", "fp8", marks=pytest.mark.gpu)]
)
def test_a_released_fp8_checkpoint_resumes(corpus, tmp_path, device, precision):
    if precision == "fp8" and not has_fp8():
        pytest.skip("this GPU has no fp8")
    (outcome,) = train(
        corpus,
        f"resume={CHECKPOINT} {DATA} precision={precision} run.nproc=null run.dir={tmp_path}",
        device=device,
    )
    assert outcome.value.status == "completed", outcome
    rows = training_rows(tmp_path)
    assert [row["batch_id"] for row in rows] == [
        "b9b7de243b553613",
        "74a173ee9179fb48",
    ]  # as the release went on
    assert [row["grad_norm"] for row in rows] == pytest.approx([1.2534, 1.3709], rel=0.05)
