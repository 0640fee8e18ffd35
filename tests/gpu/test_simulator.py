"""The simulated GPUs refuse what real ones do. Without that, the other tests here would prove nothing."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from launcher.common import compat
from tests.ranks import on_ranks, simulation
from tests.support import ROOT


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype, device="cuda")


def use_freed_storage(world, group):
    x = ones(4)
    x.untyped_storage().resize_(0)
    x + 1


def flash_in_fp32(world, group):
    x = ones(1, 4, 1, 8)
    compat.cuda_flash(x, x, x, None, None, 4, 4, 0.0, True, False)


def odd_fp8_product(world, group):
    x = ones(16, 24).to(torch.float8_e4m3fn)
    torch._scaled_mm(x, x.T, ones(()), ones(()), out_dtype=torch.bfloat16)


def swap(group, rank):
    moves = [dist.P2POp(move, ones(1), group=group, group_peer=1 - rank) for move in (dist.isend, dist.irecv)]
    dist.batch_isend_irecv(moves)[0].wait()


def first_call_by_two_of_three(world, group):
    os.environ["SIMULATED_GPU_PATIENCE"] = "1"
    if world.rank < 2:
        swap(group, world.rank)


FAULTS = {
    "found cuda and cpu": lambda world, group: ones(2) + torch.ones(2),
    "found cuda:0 and cuda:5": lambda world, group: ones(2) + torch.ones(2, device="cuda:5"),
    "illegal memory access": use_freed_storage,
    "FlashAttention does not take": flash_in_fp32,
    "divisible by 16": odd_fp8_product,
    "must be contiguous": lambda world, group: dist.all_reduce(ones(2, 2).T, group=group),
    "ranks disagree": lambda world, group: dist.all_reduce(ones(1 + world.rank), group=group),
    "2 of the 3 ranks": first_call_by_two_of_three,
}


def provoke(world):
    from tests.simulated_gpu.device import tracing

    seen = {"new memory": torch.empty(3, device="cuda").cpu()}
    with tracing() as seen["trace"]:
        x = ones(8)
        (x.view(2, 4).T + 1).sum().item()
        x.copy_(torch.ones(8).pin_memory(), non_blocking=True)
        x.copy_(torch.ones(8), non_blocking=True)
    seen["trace"] = vars(seen["trace"])
    for message, fault in FAULTS.items():
        try:
            fault(world, dist.new_group())
        except RuntimeError as error:
            seen[message] = str(error)
    return seen


@pytest.fixture(scope="module")
def seen():
    return on_ranks(3, provoke, device="simulated")[0]


@pytest.mark.parametrize("message", FAULTS)
def test_what_cuda_or_nccl_would_not_take_is_refused(seen, message):
    assert message in seen[message]


def test_memory_that_was_never_written_is_nan(seen):
    assert seen["new memory"].isnan().all()


def test_launches_and_waits_are_counted(seen):
    assert seen["trace"]["launches"] == 6
    assert seen["trace"]["events"] == ["wait: aten::_local_scalar_dense", "wait: copy to the device"]


def simulated(*args, **environment):
    argv = [ROOT / "scripts/simulated-gpu", sys.executable, *args]
    return subprocess.run(argv, env=os.environ | environment, capture_output=True, text=True, timeout=200)


def test_the_script_gives_any_python_eight_gpus():
    simulation()
    done = simulated("-c", "import torch; print(torch.cuda.device_count(), torch.ones(1).cuda().device)")
    assert done.stdout == "8 cuda:0\n", done.stderr


FORK_AFTER = """
import os, sys, torch

def fork():
    if os.fork() == 0:
        try:
            torch.cuda.set_device(0)
            print("works")
        except RuntimeError as error:
            print(str(error).partition(".")[0])
        sys.stdout.flush()
        os._exit(0)
    os.wait()

from launcher.launch import processes
import launcher.cli.main, launcher.sweep.run
processes.preload()
torch.cuda.device_count()
fork()
torch.cuda.is_available()
fork()
"""


@pytest.mark.slow
def test_the_launcher_forks_before_the_driver_starts_and_a_later_fork_has_no_gpu():
    simulation()
    done = simulated("-c", FORK_AFTER)
    assert done.stdout == "works\nCannot re-initialize CUDA in forked subprocess\n", done.stderr


def test_the_script_says_why_it_cannot_build(tmp_path):
    simulation()
    done = simulated("-c", "pass", CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path))
    assert done.returncode == 2
    assert "need the C++ compiler no-such-compiler" in done.stderr
