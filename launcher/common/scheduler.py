"""Running under a job scheduler: the signals that ask a run to save and stop, and Slurm's variables."""

import os
import re
import signal
import stat
import zlib
from pathlib import Path

from launcher.common.errors import UsageError

_PORTS = range(20000, 30000)  # below the range that Linux hands out by itself

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a run outlives its terminal
    STOP_SIGNALS += (signal.SIGHUP,)


def acknowledge(number: int) -> None:
    """On SIGHUP, send stdout and stderr to /dev/null unless they are files. Signal handlers call this.

    After a hang-up, a write to the terminal, or to a pipe on it, would fail.
    """
    if number != signal.SIGHUP:
        return
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


def adopt_tasks() -> None:
    """Set torchrun's variables in each task of an `srun`, so that the tasks are the ranks of one run.

    It does nothing in a batch script, in a step of one task, or in a rank that another launcher started.
    """
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "WORLD_SIZE" in os.environ:
        return
    per_node = _tasks_per_node()
    node, local = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])
    place = {
        "WORLD_SIZE": tasks,
        "RANK": node * per_node + local,  # a node's ranks are neighbours, whatever --distribution says
        "LOCAL_WORLD_SIZE": per_node,
        "LOCAL_RANK": local,
        "GROUP_RANK": node,
    }
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
    os.environ.setdefault("MASTER_PORT", str(port_for(os.environ["SLURM_JOB_ID"])))
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def port_for(job: str) -> int:
    """Return a port that is the same in every task of this Slurm step, and changes with each requeue."""
    attempt = f"{job}/{os.environ.get('SLURM_STEP_ID', 0)}/{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    return _PORTS[zlib.crc32(attempt.encode()) % len(_PORTS)]


def tasks_with_own_gpus(visible: int) -> int:
    """Return the number of tasks among which Slurm has split this node's GPUs, or 1 if each sees them all."""
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return 1
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    per_task = os.environ.get("SLURM_GPUS_PER_TASK")
    if per_task:
        on_node = max(on_node, count_gpus(per_task) * _tasks_per_node())
    return _tasks_per_node() if on_node > visible else 1


def count_gpus(request: str) -> int:
    """Return the number of GPUs in the value of one of Slurm's options, such as `8` or `h100:4,a100:2`."""
    return sum(int(part.rpartition(":")[2]) for part in request.split(","))


def _tasks_per_node() -> int:
    stated = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 8(x2)
    counts = {int(part.partition("(")[0]) for part in stated.split(",")}
    if len(counts) > 1:
        raise UsageError(
            f"srun put {stated} tasks on the nodes, and each needs as many; use --ntasks-per-node."
        )
    return counts.pop()
