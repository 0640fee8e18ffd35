"""The settings of torch's CUDA allocator, for a user who has chosen none."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from launcher.errors import first_line
from launcher.parallel import compat

log = logging.getLogger(__name__)

_USER_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",  # torch ignores this one when segments are expandable
)
_OFF = "expandable_segments:False"
_TEST_BYTES = 2**25  # more than any block that the allocator has cached so far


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
