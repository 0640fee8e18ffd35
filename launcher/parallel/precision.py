"""The dtype that a run computes in, and the one that its device multiplies in."""

from functools import cache

import torch

from launcher.config.schema import PrecisionConfig
from launcher.errors import UsageError
from launcher.parallel import compat

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# An AMD GPU's compute capability only repeats the digits of its architecture: the MI250, gfx90a, reports 9.0.
_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")


def compute_dtype(config: PrecisionConfig, device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return dtype_on(config, None, "a CPU")
    name = torch.cuda.get_device_name(device)
    if config.fp8 and torch.version.hip:
        architecture = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if not architecture.startswith(_AMD_WITH_FP8):
            raise UsageError(
                "On AMD, precision=fp8 needs an MI300 or later, or a Radeon of RDNA 4, and this is "
                f"{name} ({architecture}); use precision=bf16."
            )
    return dtype_on(config, torch.cuda.get_device_capability(device), name)


def dtype_on(config: PrecisionConfig, capability: tuple[int, int] | None, name: str) -> torch.dtype:
    """For a device that need not be present. A CPU has no `capability`."""
    if config.fp8 and (capability is None or capability < (8, 9)):
        raise UsageError(
            f"precision=fp8 needs a GPU of compute capability 8.9 or more (L4, H100), and this is {name}; "
            "use precision=bf16."
        )
    if config.param_dtype == "auto":
        return torch.bfloat16 if capability and capability >= (8, 0) else torch.float32
    if config.param_dtype == "bf16" and capability and capability < (8, 0):
        raise UsageError(f"{name} has no bf16; use precision=fp16.")
    return DTYPES[config.param_dtype]


@cache
def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without 16-bit products is 15 to 35 times quicker to multiply in fp32 and round the result."""
    if device.type == "cpu" and dtype != torch.float32 and not compat.cpu_multiplies_natively(dtype):
        return torch.float32
    return dtype
