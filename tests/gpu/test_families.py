"""transformers' models in pipelines and with fused or latent projections, on CUDA devices."""

import pytest

from tests.models.families import save_family
from tests.models.family_cases import assert_exact, job, measure_all
from tests.ranks import on_ranks

CASES = [
    "gemma3 mesh.pp=2",
    "llama4 mesh.cp=2 mesh.ep=2",
    "phi3 mesh.tp=2 train.compile=true recompute=selective",
    "deepseek_v3 mesh.tp=2",
]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_step_equals_plain_transformers(tmp_path):
    folders = {kind: save_family(tmp_path / kind, kind) for kind, *_ in map(str.split, CASES)}
    ranks = on_ranks(2, measure_all, {case: job(case, folders) for case in CASES}, timeout=240, device="cuda")
    for case in CASES:
        assert_exact(ranks, case)
