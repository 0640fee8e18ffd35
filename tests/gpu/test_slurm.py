"""Simulated ranks that see only their own GPU, as under `srun --gpus-per-task`."""

import os
from unittest import mock

from launcher.parallel.compiler import async_tp_works
from tests.parallel.cases import build, configure
from tests.ranks import on_ranks

STEP = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_GPUS_ON_NODE": "2"}


def overlaps_with_all_gpus_and_with_one(world):
    mesh, found = build(world, configure("mesh=fsdp_tp train.compile=false")).mesh, []
    for visible in ("0,1", str(world.rank)):
        with mock.patch.dict(os.environ, STEP, CUDA_VISIBLE_DEVICES=visible):
            found.append(async_tp_works(mesh))
    return found


def test_tp_overlaps_only_if_each_task_sees_the_gpus_of_the_others():
    assert on_ranks(2, overlaps_with_all_gpus_and_with_one, device="simulated") == [[True, False]] * 2
