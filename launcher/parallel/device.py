"""Setting up a rank's hardware: its device, the CUDA allocator, and its share of the CPU cores."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import loky
import psutil
import torch

from launcher.common import compat
from launcher.common.errors import RankError, UsageError, first_line
from launcher.common.messages import warn
from launcher.common.scheduler import tasks_with_own_gpus
from launcher.parallel import host

log = logging.getLogger(__name__)

_USER_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",  # torch ignores this one when segments are expandable
)
_OFF = "expandable_segments:False"
_TEST_BYTES = 2**25  # more than any block that the allocator has cached so far


_DEVICE_FILES = Path("/dev")
Cores = frozenset[int]


def choose_device(wanted: str) -> torch.device:
    """Return this rank's device for `run.device`, and select it. Raise if a GPU is needed and unusable."""
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if wanted == "cuda":
            raise UsageError(
                f"run.device=cuda, but torch sees no GPU: {_why_no_gpu()}, or set run.device=cpu."
            )
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))
    if needed > present:
        needed = max(1, needed // tasks_with_own_gpus(present))
        index %= needed
    if needed > present:
        raise UsageError(
            f"{needed} ranks on this node need a GPU each and torch sees {present}; "
            "start fewer ranks, or set run.device=cpu."
        )
    if tasks_with_own_gpus(present) > 1 and _other_gpus_are_locked(present):
        _avoid_peer_access()
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise RankError(
            f"torch sees {device} and cannot compute on it ({first_line(error)}). "
            "Free the GPU if it is in use, install a build of torch that supports it, or set run.device=cpu."
        ) from error
    return device


def _other_gpus_are_locked(visible: int) -> bool:
    """Return True if a cgroup keeps this process from opening any NVIDIA GPU but those that it sees."""
    usable = sum(os.access(file, os.R_OK | os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
    return 0 < usable <= visible


def _avoid_peer_access() -> None:
    """Send NCCL's traffic through host memory. It would otherwise fail as it maps a locked GPU's memory."""
    if "NCCL_P2P_DISABLE" in os.environ:
        return
    os.environ["NCCL_P2P_DISABLE"] = "1"
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    warn(
        "Slurm denies each task access to the GPUs of the others, so traffic inside a node goes through host "
        "memory, which is slow. Ask for GPUs with --gpus-per-node, and not --gpus-per-task or --gpu-bind."
    )


def unused_gpu(wanted: str) -> str | None:
    """Return a warning if `run.device=auto` falls back to the CPU on a machine that has a GPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted != "auto" or hidden or torch.cuda.is_available() or not host.has_gpu_driver():
        return None
    return (
        "This machine has a GPU that torch cannot use, so the run is on the CPU: "
        f"{_why_no_gpu()}, or set run.device=cpu to mean it."
    )


def _why_no_gpu() -> str:
    """Return why torch sees no GPU, and what to do about it."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs only. Install a build for your GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # as for a driver that is too old
        return f"{first_line(error)}. Update the driver, install a build of torch that suits it"
    return "none is visible. Look at CUDA_VISIBLE_DEVICES"


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def tuned_allocator(device: torch.device) -> Iterator[None]:
    """Use expandable segments inside this block, which keep GPU memory from fragmenting.

    torch reads its environment variables only once, so this changes the live settings, which also works after
    CUDA has started. ROCm is left alone, since not every supported build has expandable segments there.

    Asynchronous TP is not affected, because its symmetric memory does not come from the caching allocator.
    """
    if device.type != "cuda" or torch.version.hip or _is_configured_by_user():
        yield
        return
    settings = "expandable_segments:True"
    if pins_exact_sizes():
        settings += ",pinned_max_round_threshold_mb:1"
    compat.set_allocator_settings(settings)
    try:
        _check_expandable_segments(device)
        yield
    finally:
        compat.set_allocator_settings(_OFF)


def pins_exact_sizes() -> bool:
    """Return True if torch can be told not to round large pinned allocations up to a power of two.

    torch 2.13 has the setting too, but with it can reuse a cached block that is smaller than the request.
    """
    return torch.__version__ >= "2.14.1"


def _is_configured_by_user() -> bool:
    return any(map(os.environ.get, _USER_SETTINGS)) or compat.allocator_settings() not in ("", _OFF)


def _check_expandable_segments(device: torch.device) -> None:
    """Turn them off again if they fail. Some virtual GPUs lack the driver's virtual memory API."""
    try:
        torch.empty(_TEST_BYTES, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        compat.set_allocator_settings(_OFF)
        log.info("Expandable segments do not work on this GPU, so they are off: %s", first_line(error))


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
