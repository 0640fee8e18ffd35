"""The device of a rank, and why a GPU that is there may not be it."""

import os
from pathlib import Path

import torch

from launcher.errors import RankError, UsageError, first_line
from launcher.messages import say
from launcher.parallel import host
from launcher.srun import tasks_with_own_gpus

_DEVICE_FILES = Path("/dev")


def choose_device(wanted: str) -> torch.device:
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
    say(
        "Slurm denies each task access to the GPUs of the others, so traffic inside a node goes through host "
        "memory, which is slow. Ask for GPUs with --gpus-per-node, and not --gpus-per-task or --gpu-bind."
    )


def unused_gpu(wanted: str) -> str | None:
    """A warning, if `auto` comes to the CPU on a machine with a GPU that nobody has hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted != "auto" or hidden or torch.cuda.is_available() or not host.has_gpu_driver():
        return None
    return (
        "This machine has a GPU that torch cannot use, so the run is on the CPU: "
        f"{_why_no_gpu()}, or set run.device=cpu to mean it."
    )


def _why_no_gpu() -> str:
    """The cause, and a cure."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs only. Install a build for your GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # as for a driver that is too old
        return f"{first_line(error)}. Update the driver, install a build of torch that suits it"
    return "none is visible. Look at CUDA_VISIBLE_DEVICES"


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
