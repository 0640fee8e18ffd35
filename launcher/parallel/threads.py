"""The CPU threads of a rank that torchrun or srun started."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import loky
import psutil
import torch

Cores = frozenset[int]


@contextmanager
def sharing_cores(gather_on_node: Callable[[Cores], list[Cores]]) -> Iterator[None]:
    """Give torch this rank's share of the node's cores, if its launcher left it one thread. Collective.

    One thread is too few for an offloaded optimizer, or for training on CPUs.
    """
    own = _allowed_cores()
    on_node = gather_on_node(own)
    if torch.get_num_threads() > 1 or not _launcher_chose_one_thread():
        yield
        return
    torch.set_num_threads(share_of_cores(own, on_node))
    try:
        yield
    finally:
        torch.set_num_threads(1)


def share_of_cores(own: Cores, on_node: list[Cores]) -> int:
    """Return a rank's number of threads, given the cores that it and each rank of its node may run on."""
    users = Counter(core for cores in on_node for core in cores)
    shares = [round(sum(1 / users[core] for core in own), 6)]
    if (quota := loky.cpu_count()) < len(own):  # a container's CPU limit, which all of its ranks share
        shares.append(quota / len(on_node))
    if allocated := os.environ.get("SLURM_CPUS_ON_NODE"):  # not every cluster binds tasks to their cores
        shares.append(int(allocated) / len(on_node))
    return max(1, int(min(shares)))


def _allowed_cores() -> Cores:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _launcher_chose_one_thread() -> bool:
    """Return True if OMP_NUM_THREADS=1 is a default of torchrun or of `adopt_tasks`, and not the user's.

    Both set it in a process that is already running. The system still shows the environment with which that
    process was started, and the variable is there only if the user set it.
    """
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if not is_launched or os.environ.get("OMP_NUM_THREADS") != "1" or "MKL_NUM_THREADS" in os.environ:
        return False
    process: psutil.Process | None = psutil.Process()
    try:
        while process and "TORCHELASTIC_RUN_ID" in process.environ():  # up to torchrun, past any wrapper
            process = process.parent()
        return process is not None and "OMP_NUM_THREADS" not in process.environ()
    except psutil.Error:
        return False
