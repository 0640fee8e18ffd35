"""Weights in bitsandbytes' 4-bit NF4 format, and a linear layer that multiplies by them.

A packed matrix has a row of nine 32-bit words for each block of 64 values: eight of 4-bit codes, and then the
block's scale. No block depends on another, so FSDP can shard the rows and the values do not depend on the
mesh. The words are typed as fp32, because FSDP in torch 2.11 takes no integer parameter.
"""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.kernels.grouped_matmul import grouped_linear
from launcher.kernels.matmul import linear, matmul_dtype

PACKED = "_nf4"  # a packed parameter has the name of the weight that it replaces, plus this
_BLOCK, _WORDS = 64, 9
BYTES_PER_VALUE = 4 * _WORDS / _BLOCK
_BLOCKS_AT_ONCE = 2**16  # that are quantised

Read = Callable[[tuple[slice, ...]], Tensor]  # gives a region of a tensor


@cache
def bitsandbytes_operators() -> Any:
    """Import bitsandbytes, and return its operators.

    On some processors, that import would download code from the hub through the `kernels` package, for an
    inference kernel that we never call. So that package is hidden meanwhile, and the warning about it too.
    """
    kernels, logger = sys.modules.pop("kernels", None), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        logger.disabled = False
        if kernels:
            sys.modules["kernels"] = kernels
    return torch.ops.bitsandbytes


def _quantize(blocks: Tensor) -> Tensor:
    codes, scales = bitsandbytes_operators().quantize_4bit(blocks, _BLOCK, "nf4", torch.uint8)
    return torch.cat([codes.view(len(blocks), -1).view(torch.float32), scales[:, None]], dim=1)


def _dequantize(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of (..., blocks, 9) words as (..., blocks × 64)."""
    codes, scales = packed[..., :-1].reshape(-1, 1).contiguous(), packed[..., -1].flatten().contiguous()
    shape = (len(scales), _BLOCK)
    values = bitsandbytes_operators().dequantize_4bit(
        codes.view(torch.uint8), scales, _BLOCK, "nf4", shape, dtype
    )
    return values.view(*packed.shape[:-2], -1)


@torch.library.custom_op("meshlaunch::nf4_matrices", mutates_args=())
def _matrices(packed: Tensor, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    """Dequantise a matrix, or one for each expert, as (..., outputs, inputs)."""
    # The CUDA kernel counts its values in 32 bits, and a layer's experts may have more.
    if packed.ndim == 3 and len(packed) > 1 and packed.numel() // _WORDS * _BLOCK >= 2**31:
        return torch.cat([_matrices(half, outputs, inputs, dtype) for half in packed.chunk(2)])
    return _dequantize(packed, dtype)[..., : outputs * inputs].unflatten(-1, (outputs, inputs)).contiguous()


_matrices.register_fake(
    lambda packed, outputs, inputs, dtype: packed.new_empty(*packed.shape[:-2], outputs, inputs, dtype=dtype)
)


@dataclass(frozen=True)
class Form:
    """The shape of a weight that is held packed: a matrix, or one for each expert."""

    shape: tuple[int, ...]
    is_transposed: bool = False  # whether it is (in, out). It is quantised as (out, in), as in transformers

    @property
    def matrix(self) -> tuple[int, int]:
        """Its outputs and its inputs."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        outputs, inputs = self.matrix
        return *self.shape[:-2], -(-outputs * inputs // _BLOCK), _WORDS

    def pack(self, read_weight: Read, region: tuple[slice, ...]) -> Tensor:
        """Return a region of the packed tensor. Only the rows of the weight that it covers are read."""
        (*experts, blocks, words), (outputs, inputs) = region, self.matrix
        first, last = blocks.start * _BLOCK, min(blocks.stop * _BLOCK, outputs * inputs)
        rows, columns = slice(first // inputs, -(-last // inputs)), slice(0, inputs)
        weight = self._oriented(read_weight((*experts, *self._ordered(rows, columns))))
        values = weight.flatten(-2).narrow(-1, first % inputs, last - first).float()
        values = F.pad(values, (0, (first - last) % _BLOCK)).reshape(-1, _BLOCK)
        packed = torch.cat([_quantize(part) for part in values.split(_BLOCKS_AT_ONCE)])
        return packed.view(*weight.shape[:-2], -1, _WORDS)[..., words]

    def read(self, read_packed: Read, region: tuple[slice, ...]) -> Tensor:
        """Return a region of the dequantised weight, in fp32."""
        (rows, columns), inputs = self._ordered(*region[-2:]), self.matrix[1]
        first, last = rows.start * inputs, rows.stop * inputs
        packed = read_packed((*region[:-2], slice(first // _BLOCK, -(-last // _BLOCK)), slice(0, _WORDS)))
        values = _dequantize(packed, torch.float32).narrow(-1, first % _BLOCK, last - first)
        return self._oriented(values.unflatten(-1, (-1, inputs))[..., columns]).contiguous()

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the whole dequantised weight, on the device of `packed`."""
        return self._oriented(_matrices(packed, *self.matrix, dtype))

    def multiply(self, x: Tensor, packed: Tensor, ends: Tensor | None = None) -> Tensor:
        """Apply the weight as a linear layer. With `ends`, it is a `grouped_linear` of the experts."""
        return _nf4_linear(x, packed, ends, *self.matrix, False)

    def _oriented(self, matrices: Tensor) -> Tensor:
        return matrices.mT if self.is_transposed else matrices

    def _ordered(self, first: slice, second: slice) -> tuple[slice, slice]:
        return (second, first) if self.is_transposed else (first, second)


# Each pass dequantises anew. It is one operator so that neither autograd nor the compiler keeps the result.
@torch.library.custom_op("meshlaunch::nf4_linear", mutates_args=())
def _nf4_linear(
    x: Tensor, packed: Tensor, ends: Tensor | None, outputs: int, inputs: int, is_backward: bool
) -> Tensor:
    weight = _matrices(packed, outputs, inputs, x.dtype)
    if is_backward:
        weight = weight.mT
    if ends is not None:
        return grouped_linear(x, weight, ends)
    wide = matmul_dtype(x.dtype, x.device)
    return linear(x.to(wide), weight.to(wide)).to(x.dtype)


@_nf4_linear.register_fake
def _without_values(
    x: Tensor, packed: Tensor, ends: Tensor | None, outputs: int, inputs: int, is_backward: bool
) -> Tensor:
    return x.new_empty(*x.shape[:-1], inputs if is_backward else outputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.matrix = inputs[3:5]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _nf4_linear(grad, *ctx.saved_tensors, *ctx.matrix, True), *[None] * 5


_nf4_linear.register_autograd(_differentiate, setup_context=_save)
