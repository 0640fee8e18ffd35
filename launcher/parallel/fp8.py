"""fp8 products in the blocks' linear layers, through torchao. FSDP then gathers those weights in fp8."""

from torch import nn

from launcher.errors import UsageError


def convert_to_fp8(blocks: list[nn.Module], *, gather_in_fp8: bool, emulate: bool = False) -> None:
    """`emulate` does the same rounding with fp32 products, on any device."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UsageError("precision=fp8 needs torchao; install it with `pip install torchao`.") from error

    def fits(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and all(size % 16 == 0 for size in module.weight.shape)

    if not any(fits(module, name) for block in blocks for name, module in block.named_modules()):
        raise UsageError("precision=fp8 needs linear layers whose sides 16 divides; use precision=bf16.")
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=gather_in_fp8, emulate=emulate)
    for block in blocks:
        convert_to_float8_training(block, config=config, module_filter_fn=fits)
