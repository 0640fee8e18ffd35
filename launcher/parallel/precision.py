"""The dtype that a run computes in, and fp8 matmuls through torchao."""

from collections.abc import Container

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.common.compat import replace_forward
from launcher.common.errors import UsageError
from launcher.config.schema import PrecisionConfig

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# An AMD GPU's compute capability only repeats the digits of its architecture: the MI250, gfx90a, reports 9.0.
_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")
_FP8_MULTIPLE = 16  # of every side of an fp8 matmul


def compute_dtype(config: PrecisionConfig, device: torch.device) -> torch.dtype:
    """Return the dtype of the forward pass on this device, or refuse a precision that it lacks."""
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
    """Return the compute dtype for a device that need not be present. A CPU has no `capability`."""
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


def check_fp8(blocks: list[nn.Module]) -> None:
    """Refuse a model with no layer that can use fp8. `blocks` are those of the whole model."""
    if not any(_takes_fp8(module) for block in blocks for module in block.modules()):
        raise UsageError("precision=fp8 needs linear layers whose sides 16 divides; use precision=bf16.")


def convert_to_fp8(blocks: list[nn.Module], gathered_in_fp8: Container[nn.Parameter]) -> None:
    """Convert the blocks' Linear layers. Weights outside `gathered_in_fp8` are gathered in bf16."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UsageError("precision=fp8 needs torchao; install it with `pip install torchao`.") from error

    for block in blocks:
        for name, layer in list(block.named_modules()):
            if name and _takes_fp8(layer):
                config = Float8LinearConfig(enable_fsdp_float8_all_gather=layer.weight in gathered_in_fp8)
                converted = convert_to_float8_training(layer, config=config)
                replace_forward(converted, _on_padded_tokens)
                block.set_submodule(name, converted)


def compute_weight_scales(stages: list[nn.Module]) -> None:
    """Compute the scales of all fp8 weights in one all-reduce, instead of one for each. Collective.

    Call it before each batch, so that no change to the weights can leave their scales behind.
    """
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(nn.ModuleList(stages))


def _takes_fp8(module: nn.Module) -> bool:
    """Return True for a plain Linear of a suitable shape. A subclass would lose its own `forward`."""
    return type(module) is nn.Linear and all(side % _FP8_MULTIPLE == 0 for side in module.weight.shape)


def _on_padded_tokens(layer: nn.Module, x: Tensor) -> Tensor:
    """Run an fp8 layer with its tokens padded to a multiple of 16, as the weight's gradient needs.

    Rows of zeros change neither that gradient nor the scales.
    """
    forward, rows = type(layer).forward, x.reshape(-1, x.shape[-1])
    if missing := -rows.shape[0] % _FP8_MULTIPLE:
        return forward(layer, F.pad(rows, (0, 0, 0, missing)))[:-missing].reshape(*x.shape[:-1], -1)
    return forward(layer, x)
