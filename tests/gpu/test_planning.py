"""The planner on a machine that has GPUs."""

import pytest
import torch

from launcher.config.hydra.compose import load_config
from launcher.planner.auto import estimate_here
from tests.gpu.planned_memory import compare
from tests.ranks import on_ranks

LLAMA = ["model=llama3_1b", "train.seq_len=4096", "train.global_batch=64"]


def check_estimates(world):
    before = torch.distributed.get_pg_count()
    configs = [load_config([*LLAMA, *more]) for more in ([], ["train.micro_batch=64"])]
    usual, huge = map(estimate_here, configs)
    sharded = estimate_here(configs[0], ranks=4)
    assert torch.distributed.get_pg_count() == before
    assert (usual.strategy.micro_shape.rows, usual.fits) == (2, True)
    assert (huge.strategy.micro_shape.rows, huge.fits) == (64, False)
    assert usual.memory.optimizer == 8 * 1_235_814_400 == 4 * sharded.memory.optimizer
    assert 0 < usual.mfu < 1 and sharded.tokens_per_s > 3 * usual.tokens_per_s


def test_a_config_is_estimated_as_it_stands_on_the_gpus_at_hand():
    on_ranks(1, check_estimates, device="simulated", timeout=120)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_plan_of_a_compiled_llama_is_what_inductors_code_allocates():
    pytest.importorskip("triton")
    ((planned, allocated),) = compare(1, ["model.layers=8"])
    assert planned == pytest.approx(allocated, rel=0.02)
