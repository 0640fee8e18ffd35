"""fp8 products in the blocks' linear layers, through torchao. FSDP gathers those weights in fp8 if it can."""

from collections.abc import Container

import torch.nn.functional as F
from torch import Tensor, nn

from launcher.errors import UsageError
from launcher.parallel.plan import replace_forward

_MULTIPLE = 16  # of every side of an fp8 product


def check_fp8(blocks: list[nn.Module]) -> None:
    """`blocks` are the whole model's: a pipeline stage may have none."""
    if not any(_fits(module) for block in blocks for module in block.modules()):
        raise UsageError("precision=fp8 needs linear layers whose sides 16 divides; use precision=bf16.")


def convert_to_fp8(blocks: list[nn.Module], gathered_in_fp8: Container[nn.Parameter]) -> None:
    """Other weights are gathered in bf16, and cast where they are used."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UsageError("precision=fp8 needs torchao; install it with `pip install torchao`.") from error

    for block in blocks:
        for name, layer in list(block.named_modules()):
            if name and _fits(layer):
                config = Float8LinearConfig(enable_fsdp_float8_all_gather=layer.weight in gathered_in_fp8)
                converted = convert_to_float8_training(layer, config=config)
                replace_forward(converted, _on_padded_tokens)
                block.set_submodule(name, converted)


def compute_weight_scales(stages: list[nn.Module]) -> None:
    """One all-reduce for all the weights, where each gather would make its own. Collective.

    Call it before each batch, so that no change to the weights can leave their scales behind.
    """
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(nn.ModuleList(stages))


def _fits(module: nn.Module) -> bool:
    """Not a subclass, such as a router, whose own `forward` would be lost."""
    return type(module) is nn.Linear and all(side % _MULTIPLE == 0 for side in module.weight.shape)


def _on_padded_tokens(layer: nn.Module, x: Tensor) -> Tensor:
    """The tokens are a side of the weight's gradient. Rows of zeros change neither that nor the scales."""
    forward, rows = type(layer).forward, x.reshape(-1, x.shape[-1])
    if missing := -rows.shape[0] % _MULTIPLE:
        return forward(layer, F.pad(rows, (0, 0, 0, missing)))[:-missing].reshape(*x.shape[:-1], -1)
    return forward(layer, x)
