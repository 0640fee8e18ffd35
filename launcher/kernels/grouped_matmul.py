"""A grouped matmul: a linear layer for each group of rows, as one operator of fixed shape."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.kernels.matmul import matmul_dtype


@torch.library.custom_op("meshlaunch::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its own weight. Group g has the rows up to `ends[g]`, an int32.

    `x` is (rows, in) and `weights` is (groups, out, in).
    """
    if not len(x):
        return x.new_empty(0, weights.shape[1])
    if _has_kernel(x, weights):
        return F.grouped_mm(x.contiguous(), weights.mT, offs=ends)
    out = x.new_empty(len(x), weights.shape[1])
    for group, rows in _groups(ends):
        _multiply(x[rows], weights[group].T, out[rows])
    return out


@torch.library.custom_op("meshlaunch::grouped_outer", mutates_args=())
def _grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Return a.T @ b over the rows of each group."""
    if not len(a):
        return a.new_zeros(len(ends), a.shape[1], b.shape[1])
    if _has_kernel(a, b):
        # Nothing promises that the kernel writes the result of an empty group.
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return F.grouped_mm(a.contiguous().T, b.contiguous(), offs=ends).masked_fill_(
            is_empty[:, None, None], 0
        )
    out = a.new_empty(len(ends), a.shape[1], b.shape[1])
    empty = set(range(len(ends)))
    for group, rows in _groups(ends):
        _multiply(a[rows].T, b[rows], out[group])
        empty.remove(group)
    for group in empty:
        out[group].zero_()
    return out


def _has_kernel(x: Tensor, other: Tensor) -> bool:
    """Return True if torch's grouped kernel takes these operands. Otherwise the host must loop."""
    is_aligned = all(side % 8 == 0 for side in (x.shape[1], *other.shape[1:]))
    if not (x.is_cuda and x.dtype == torch.bfloat16 and is_aligned):
        return False
    return torch.cuda.get_device_capability(x.device) >= (8, 0)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for group, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if start < stop:
            yield group, slice(start, stop)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Write a @ b to `out`. It avoids oneDNN, which would keep a kernel for each new number of rows."""
    dtype = matmul_dtype(a.dtype, a.device)
    if dtype == a.dtype:
        torch.mm(a, b, out=out)
    else:
        out.copy_(a.to(dtype) @ b.to(dtype))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, weights, ends = inputs
    ctx.save_for_backward(x if weights.requires_grad else None, weights, ends)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weights, ends = ctx.saved_tensors
    dx = dweights = None
    if ctx.needs_input_grad[0]:
        dx = grouped_linear(grad, weights.mT, ends)
    if ctx.needs_input_grad[1]:
        dweights = _grouped_outer(grad, x, ends)
    return dx, dweights, None


grouped_linear.register_fake(lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[1]))
_grouped_outer.register_fake(lambda a, b, ends: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]))
grouped_linear.register_autograd(_differentiate, setup_context=_save)
