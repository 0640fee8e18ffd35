"""cuBLAS's products, and the embedding's gradient: summed in fp32 whatever their inputs are.

The checks of `_scaled_mm` are those of aten/src/ATen/native/cuda/ScaledBlas.cpp, and those of
`_grouped_mm` come from GroupedMMUtils.h and GroupMMCommon.cuh.
"""

import sys
from itertools import pairwise
from types import ModuleType

import torch

from tests.simulated_gpu.device import add_kernel, from_host, host, note, require
from tests.simulated_gpu.runtime import amd_architecture, capability

_BITSANDBYTES = torch.library.Library("bitsandbytes", "IMPL")


def wide(tensor):
    return host(tensor).to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)


def same_device(*tensors):
    devices = {str(tensor.device) for tensor in tensors}
    require(len(devices) == 1, f"Expected all tensors to be on the same device, but found {devices}")


def deliver(result, like, dtype, out):
    if out is None:
        return from_host(result, like.device, dtype or like.dtype)
    same_device(like, out)
    require(
        out.dtype == (dtype or like.dtype), f"Expected out to have {dtype or like.dtype}, not {out.dtype}"
    )
    host(out.resize_(result.shape) if out.shape != result.shape else out).copy_(result)
    return out


def product(a, b, out_dtype):
    same_device(a, b)
    require(a.dtype == b.dtype, f"expected mat1 and mat2 to have the same dtype: {a.dtype} != {b.dtype}")
    require(a.is_floating_point(), f'"addmm_cuda" not implemented for {a.dtype}')
    require(out_dtype in (None, a.dtype, torch.float32), "out_dtype must be that of the inputs, or fp32")
    note("matmul", launches=1)
    return wide(a) @ wide(b)


def mm(a, b, out_dtype=None, *, out=None):
    return deliver(product(a, b, out_dtype), a, out_dtype, out)


def addmm(addend, a, b, out_dtype=None, *, beta=1, alpha=1, out=None):
    same_device(addend, a)
    require(addend.dtype in (a.dtype, out_dtype), "self must have the dtype of mat1, or out_dtype")
    result = alpha * product(a, b, out_dtype)
    return deliver(result + beta * wide(addend) if beta else result, a, out_dtype, out)


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    same_device(a, b, scale_a, scale_b)
    require(capability() >= (8, 9), "torch._scaled_mm needs compute capability 8.9 or more")
    require(amd_architecture() != "gfx90a", "torch._scaled_mm needs an MI300 or later on ROCm")
    require(a.shape[1] % 16 == 0, f"Expected trailing dimension of mat1 to be divisible by 16: {a.shape}")
    require(b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0, f"mat2 shape {b.shape} must be divisible by 16")
    require(a.itemsize == b.itemsize == 1, "Expected mat1 and mat2 to be Float8 matrices")
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    if amd_architecture() == "gfx942":
        e4m3, e5m2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    require({a.dtype, b.dtype} <= {e4m3, e5m2}, f"This GPU multiplies only {e4m3} and {e5m2}")
    require(e4m3 in (a.dtype, b.dtype), "Multiplication of two Float8_e5m2 is not supported")
    require(scale_a.dtype == scale_b.dtype == torch.float32, "The scales must be fp32")
    require(a.stride(1) == 1 and b.stride(0) == 1, "Only row-major times column-major is supported")
    note("fp8 matmul", launches=1)
    result = (wide(a) * host(scale_a)) @ (wide(b) * host(scale_b))
    return deliver(result if bias is None else result + wide(bias), a, out_dtype, None)


def grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """Rows in groups times a stack, or a product for each group of the inner dimension."""
    same_device(a, b, offs)
    require(a.dtype == b.dtype and offs.dtype == torch.int32, "Offsets have to be int32")
    for matrix in (a, b):
        least, most = sorted(matrix.stride()[-2:])
        require(least == 1 and most * matrix.itemsize % 16 == 0, "strides should be multiple of 16 bytes")
    if a.dtype != torch.bfloat16 or capability() < (9, 0) or amd_architecture():
        note("wait: the offsets of a grouped product")
    note("grouped matmul", launches=1)
    groups = [slice(*pair) for pair in pairwise([0, *host(offs).tolist()])]
    if b.ndim == 3:
        result = torch.cat([wide(a)[rows] @ matrix for rows, matrix in zip(groups, wide(b), strict=True)])
        return deliver(result, a, out_dtype, None)
    require(a.stride(0) == b.stride(1) == 1, "Groups of any size need column-major times row-major")
    result = torch.stack([wide(a)[:, rows] @ wide(b)[rows] for rows in groups])
    result[[rows.start == rows.stop for rows in groups]] = torch.nan  # nothing promises that it is written
    return deliver(result, a, out_dtype, None)


def embedding_backward(grad, indices, *options):
    same_device(grad, indices)
    note("embedding backward", launches=1)
    return deliver(
        torch.ops.aten.embedding_dense_backward(wide(grad), host(indices), *options), grad, None, None
    )


def convolution(x, weight, bias, *options):
    same_device(x, weight)
    require(
        x.dtype == weight.dtype, f"Input type {x.dtype} and weight type {weight.dtype} should be the same"
    )
    note("convolution", launches=1)
    bias = None if bias is None else wide(bias)
    return deliver(torch.ops.aten.convolution(wide(x), wide(weight), bias, *options), x, None, None)


def convolution_backward(grad, x, weight, *options):
    same_device(grad, x, weight)
    note("convolution backward", launches=1)
    grads = torch.ops.aten.convolution_backward(wide(grad), wide(x), wide(weight), *options)
    return tuple(None if part is None else deliver(part, x, None, None) for part in grads)


def dequantize_4bit(codes, scales, *options):
    """bitsandbytes' CUDA kernel, which reads the scales by their address and counts in 32 bits."""
    same_device(codes, scales)
    require(scales.is_contiguous(), "bitsandbytes reads contiguous memory")
    require(scales.dtype == torch.float32 and 2 * codes.nbytes < 2**31, "bitsandbytes takes no such tensor")
    note("dequantize", launches=1)
    values = torch.ops.bitsandbytes.dequantize_4bit(host(codes), host(scales), *options)
    return from_host(values, codes.device, values.dtype)


def install():
    for overload in ("", ".out", ".dtype", ".dtype_out"):
        add_kernel(f"mm{overload}", mm)
        add_kernel(f"bmm{overload}", mm)
        add_kernel(f"addmm{overload}", addmm)
    add_kernel("_scaled_mm", scaled_mm)
    add_kernel("_grouped_mm", grouped_mm)
    add_kernel("convolution", convolution)
    add_kernel("convolution_backward", convolution_backward)
    add_kernel("embedding_dense_backward", embedding_backward)
    # bitsandbytes' own CUDA backend would call its CUDA library.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")
    add_kernel("dequantize_4bit", dequantize_4bit, _BITSANDBYTES)
