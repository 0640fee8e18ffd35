"""Whole runs in combinations that nobody chose, and in some that have gone wrong."""

import pytest

from tests.gpu.combinations import Combination, check, check_cases
from tests.models.zoo import save_model

ON_TWO_RANKS = 1  # as a seed
SIZES = "train.seq_len=24 train.global_batch=3"
CHOSEN = {
    # Experts too narrow for a grouped product in 16 bits.
    "deepseek_v3": ("bf16", "mesh=fsdp train.compile=false", "mesh=ddp train.compile=false recompute=full"),
    # FlexAttention is compiled from inside an operator, which is itself in a compiled or recomputed block.
    "gemma2": (
        "bf16",
        "mesh=fsdp_cp recompute=selective",
        "offload=all recompute=selective train.compile=false",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v3", pytest.param("gemma2", marks=pytest.mark.slow)])
@pytest.mark.exhaustive
def test_a_chosen_run_equals_one_process(kind, tmp_path):
    precision, *where = CHOSEN[kind]
    what = f"model=hf model.path={save_model(tmp_path / kind, kind)} {SIZES}"
    assert not check_cases([Combination(ON_TWO_RANKS, what, precision, tuple(where), "H100")], tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_random_runs_equal_one_process(tmp_path):
    assert not check(range(2), tmp_path)
