"""What a rank does on its host: its number of threads, and garbage collection."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch

import launcher
from launcher.parallel.device import share_of_cores
from launcher.train import loop
from tests.ranks import on_ranks
from tests.support import QUICK, environment

# A rank on a node of 16 cores, of which a container may use all.
PRINT_THREADS = """
import os
from launcher.common.scheduler import adopt_tasks
adopt_tasks()
import loky, torch
from launcher.parallel.device import sharing_cores
os.sched_getaffinity, loky.cpu_count = lambda pid: range(16), lambda: 16
with sharing_cores(lambda cores: [cores, cores]):
    inside = torch.get_num_threads()
print(f"threads {inside}, then {torch.get_num_threads()};", flush=True)
"""
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
    "--no-python",
    sys.executable,
]
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NODELIST": "localhost"}
SRUN |= {"SLURM_NODEID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "variables", "threads"),
    [(TORCHRUN, {}, 8), ([], SRUN, 8), ([], SRUN | {"OMP_NUM_THREADS": "1"}, 1)],
    ids=["torchrun", "srun", "chosen by the user"],
)
def test_a_rank_gets_its_share_of_the_cores_where_its_launcher_gave_it_one(runner, variables, threads):
    inherited = {name: value for name, value in environment({}).items() if "_NUM_THREADS" not in name}
    argv = [sys.executable, *runner, "-c", PRINT_THREADS]
    output = subprocess.run(
        argv, env=inherited | variables, capture_output=True, text=True, check=True
    ).stdout
    assert f"threads {threads}, then 1;" in output


def test_the_share_follows_binding_quotas_and_the_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setattr("loky.cpu_count", lambda: 96)
    node, first, second = (frozenset(cores) for cores in (range(96), range(48), range(48, 96)))
    assert share_of_cores(node, [node] * 6) == 16
    assert share_of_cores(first, [first] * 3 + [second]) == 16
    assert share_of_cores(second, [first] * 3 + [second]) == 48
    assert share_of_cores(node, [node] * 200) == 1
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "32")
    assert share_of_cores(node, [node] * 8) == 4
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    assert share_of_cores(node, [node] * 8) == 2


class Cycle:
    def __init__(self, values):
        self.tensor, self.itself = torch.empty(values), self


def _full_collections(world, command):
    """Return the steps after which full collections ran. Only rank 1 makes garbage."""
    loop.FULL_EVERY, steps, kept, reached = 5, [], [], [0]
    gc.freeze()
    gc.collect()  # Python's own next full collection is now due as soon as a few objects grow old
    thresholds = gc.get_threshold()

    def note(phase, info):
        if phase == "start" and info["generation"] == 2 and 0 < reached[0] < 6:
            steps.append(reached[0])

    def litter(_, result):
        reached[0] = result.step
        if world.rank == 1 and result.step == 1:
            kept.append([[] for _ in range(300_000)])
            kept.append(Cycle(1))
        if world.rank == 1 and result.step == 3:
            kept[1].tensor = torch.empty(loop.MAX_GROWTH // 2)
            kept[1] = weakref.ref(kept[1])
        if world.rank == 1 and result.step == 4:
            assert kept[1]() is None

    gc.callbacks.append(note)
    launcher.Trainer(launcher.load_config(command), callbacks=[launcher.Callback(litter)]).run()
    assert gc.get_threshold() == thresholds and gc.isenabled()
    return steps


def test_all_ranks_collect_garbage_after_the_same_steps(corpus, tmp_path):
    command = [*QUICK, *corpus, f"run.dir={tmp_path}"]
    assert on_ranks(2, _full_collections, command, device="cpu") == [[3, 5], [3, 5]]
