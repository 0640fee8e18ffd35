"""Matmuls by the fastest library for the processor, with sums in fp32, and fused projections on a GPU."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.common import compat
from launcher.common.compat import replace_forward

_LEAST_SIDE = 256  # below this, oneDNN's set-up costs more than it gains
_ROWS_AT_ONCE = 2048  # of a matmul that is added to a sum, so that no copy of the whole sum exists


def _is_mkl_slow() -> bool:
    """Return True on AMD's AVX-512 processors, where torch's MKL can be half as fast as oneDNN in fp32."""
    processors = Path("/proc/cpuinfo")
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and processors.exists() and "AuthenticAMD" in processors.read_text()


_PREFER_ONEDNN = _is_mkl_slow()


@torch.library.custom_op("meshlaunch::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute F.linear with oneDNN. The compiler would take torch's own operator to have constant weights."""
    return compat.onednn_linear(x, weight, bias)


_onednn_linear.register_fake(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))


def _by_onednn(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not isinstance(x, DTensor)
    return _PREFER_ONEDNN and plain and min(weight.shape) >= _LEAST_SIDE


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return F.linear(x, weight, bias) by the fastest route. It is for use outside autograd."""
    if _by_onednn(x, weight):
        return _onednn_linear(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b by the fastest route. It is for use outside autograd."""
    return linear(a, b.T)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False) -> None:
    """Add a @ b to `total`, which is in fp32. With `overwrite` it replaces `total`, which is never read."""
    beta = 0 if overwrite else 1
    if a.is_cuda and a.dtype != total.dtype and not torch.version.hip:  # cuBLAS adds as it multiplies
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    elif a.dtype != total.dtype or _by_onednn(a, b):
        for part, rows in zip(total.split(_ROWS_AT_ONCE), a.split(_ROWS_AT_ONCE), strict=True):
            (part.copy_ if overwrite else part.add_)(matmul(rows, b))
    else:
        total.addmm_(a, b, beta=beta)


class _Linear(torch.autograd.Function):
    """A linear layer that multiplies in fp32. It saves 16-bit operands, where autograd would save fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if bias is not None:
            bias = bias.float()
        return linear(x.float(), weight.float(), bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wide = grad.flatten(0, -2).float()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        dx = dweight = dbias = None
        if needs_x:
            dx = matmul(wide, weight.float()).to(x.dtype).view(x.shape)
        if needs_weight:
            dweight = matmul(wide.T, x.flatten(0, -2).float()).to(x.dtype)
        if needs_bias:
            dbias = wide.sum(0).to(x.dtype)
        return dx, dweight, dbias


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose gradient is summed in fp32, as on CUDA.

    The CPU kernel sums in 16 bits, and so loses more of a frequent token's gradient the larger the
    micro-batch is.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.options = len(weight), -1 if padding is None else padding, False
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table = torch.ops.aten.embedding_dense_backward(grad.float(), *ctx.saved_tensors, *ctx.options)
        return None, table.to(grad.dtype), None


def _forward(module: nn.Linear, x: Tensor) -> Tensor:
    return _Linear.apply(x, module.weight, module.bias)


def _look_up(module: nn.Embedding, tokens: Tensor) -> Tensor:
    return _Lookup.apply(tokens, module.weight, module.padding_idx)


def route_matmuls(network: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Give the network's Linear and Embedding layers the routes above, where they beat torch's on a CPU."""
    widened = matmul_dtype(dtype, device) != dtype
    by_onednn = _PREFER_ONEDNN and device.type == "cpu" and dtype == torch.float32
    for module in network.modules():
        if "forward" in vars(module):  # tensor parallelism has wrapped it
            continue
        if type(module) is nn.Linear and (widened or (by_onednn and min(module.weight.shape) >= _LEAST_SIDE)):
            replace_forward(module, _forward)
        plain_table = type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq)
        if plain_table and device.type == "cpu" and dtype != torch.float32:
            replace_forward(module, _look_up)


@cache
def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which to multiply tensors of `dtype` on this device.

    A CPU without 16-bit matmuls is 15 to 35 times faster if it multiplies in fp32 and rounds the result.
    """
    if device.type == "cpu" and dtype != torch.float32 and not compat.cpu_multiplies_natively(dtype):
        return torch.float32
    return dtype


def project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Return the outputs of several Linear layers for one input.

    On a GPU they are one matmul, unless LoRA, fp8, TP or a hook is involved in one of them. Each layer keeps
    its own weight, and so its name.
    """
    plain = all(type(layer) is nn.Linear and not compat.has_hooks(layer) for layer in layers)
    is_decoding = x.shape[-2] == 1  # then joining the weights would cost more than the matmul
    if not (x.is_cuda and plain) or is_decoding or torch.is_autocast_enabled():
        return [layer(x) for layer in layers]
    weights = [layer.weight for layer in layers]
    parts = _fused_linear(x, weights).split([weight.shape[0] for weight in weights], dim=-1)
    return [
        part if layer.bias is None else part + layer.bias for part, layer in zip(parts, layers, strict=True)
    ]


# Each pass joins the weights anew. These are operators so that neither autograd nor the compiler keeps the
# joined copy between the passes, which would undo FSDP's sharding.


@torch.library.custom_op("meshlaunch::fused_linear", mutates_args=())
def _fused_linear(x: Tensor, weights: list[Tensor]) -> Tensor:
    return F.linear(x, torch.cat(weights))


@torch.library.custom_op("meshlaunch::fused_linear_backward", mutates_args=())
def _input_gradient(grad: Tensor, weights: list[Tensor]) -> Tensor:
    return grad @ torch.cat(weights)


def _save(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, list[Tensor | None]]:
    x, *weights = ctx.saved_tensors
    dweights: Sequence[Tensor | None] = [None] * len(weights)
    if any(ctx.needs_input_grad[1]):
        dweights = (grad.flatten(0, -2).T @ x.flatten(0, -2)).split([weight.shape[0] for weight in weights])
    return _input_gradient(grad, weights), list(dweights)


_fused_linear.register_fake(lambda x, weights: F.linear(x, torch.cat(weights)))
_input_gradient.register_fake(lambda grad, weights: grad @ torch.cat(weights))
_fused_linear.register_autograd(_differentiate, setup_context=_save)
