"""Choosing the attention kernel. On a GPU, a kernel must first pass a self-test against plain matmuls."""

import logging
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from launcher.common.errors import first_line
from launcher.kernels.attention.cuda import (
    PLAIN_MATMULS,
    CudaCudnn,
    CudaEfficient,
    CudaFlash,
    CudaFlash3,
    CudaFlash4,
    CudaKernel,
    RocmFlash,
    RocmPaddedFlash,
)
from launcher.kernels.attention.tiled import CpuFlash, Tiled

log = logging.getLogger(__name__)

# Of the error's norm over the result's. bf16's rounding gives about a tenth of this.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 3e-2, torch.float32: 5e-3}
_TOKENS, _WINDOW = 384, 130  # of the self-test


def choose_kernel(q: Tensor, k: Tensor, scale: float, window: int | None, softcap: float | None) -> Tiled:
    if q.is_cuda:
        return for_gpu(Tiled(scale, window, softcap), q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2])
    if softcap:
        return Tiled(scale, window, softcap)
    return CpuFlash(scale, window)


@cache
def for_gpu(
    plain: Tiled, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> Tiled:
    """Return the fastest kernel that passes its self-test on this device, or `plain` if none does."""
    generator = torch.Generator().manual_seed(0)
    dout, q, k, v = (
        torch.randn(_TOKENS, n, dim, generator=generator) for n in (heads, heads, kv_heads, kv_heads)
    )
    # Scores of the order of 1, whatever the model's scale, or large enough to feel its cap.
    q *= max(1, (plain.softcap or 0) / 5) / (plain.scale * dim**0.5)
    inputs = [tensor.to(device, dtype) for tensor in (dout, q, k, v)]

    options = (plain.scale, plain.window, plain.softcap)
    candidates = (kind(*options) for kind in _by_speed(plain))
    chosen = next((kernel for kernel in candidates if _passes(kernel, inputs)), None)
    if chosen is None:
        log.warning("No fused attention kernel works for heads of %d in %s; attention is slow.", dim, dtype)
    # cuDNN hands most shapes to the other kernel, so it is tested once that one is known to be right.
    cudnn = CudaCudnn(*options, fallback=chosen or plain)
    if _passes(cudnn, inputs):
        chosen = cudnn
    log.info("Attention: %s", chosen.describe() if chosen else PLAIN_MATMULS)
    return chosen or plain


def _by_speed(plain: Tiled) -> list[type[CudaKernel]]:
    from launcher.kernels.attention.flex import CudaFlex  # slow to import

    flash = [CudaFlash3, CudaFlash4, CudaFlash, RocmFlash, RocmPaddedFlash]
    if plain.window:  # the memory-efficient kernel has none
        return [*flash, CudaFlex, CudaEfficient]
    return [*flash, CudaEfficient, CudaFlex]


def _passes(kernel: CudaKernel, inputs: list[Tensor]) -> bool:
    """Return True if the kernel takes these inputs and agrees with plain matmuls. Log any failure."""
    _, q, k, _ = inputs
    try:
        if not kernel.fits(q, k):
            return False
        error = _error(kernel, inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # such as a package that was built for another torch
        log.warning("%s does not run on this GPU, and is not used: %s", kernel.NAME, first_line(failure))
        return False
    if error <= _TOLERANCES.get(q.dtype, 0):
        return True
    log.log(
        logging.CRITICAL,  # so that it is heard from any rank: the fault may be this one device's
        "%s differs from plain attention by %.1e on %s (%s), and is not used. A slower kernel takes its "
        "place; try another release of torch or of that kernel.",
        *(kernel.NAME, error, q.device, torch.cuda.get_device_name(q.device)),
    )
    return False


def _error(kernel: CudaKernel, inputs: list[Tensor]) -> float:
    """Return the kernel's worst relative error against plain matmuls, or NaN if a result has one."""
    kernel = replace(kernel, window=kernel.window and _WINDOW)
    plain = Tiled(kernel.scale, kernel.window, kernel.softcap)
    errors = [
        (found.float() - expected.float()).norm() / expected.float().norm()
        for found, expected in zip(
            _run_each_call(kernel, *inputs), _run_each_call(plain, *inputs), strict=True
        )
    ]
    return torch.stack(errors).max().item()


def _run_each_call(kernel: Tiled, dout: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Return the results of each kind of call that a run makes, forward and backward.

    As in a ring, each backward pass gets an output and a log-sum-exp that include other keys.
    """
    results: list[Tensor] = []
    for bounds in ((0, 1, 200, _TOKENS), (0, 128, 256, _TOKENS)):  # packed documents, and whole rows
        out, lse = kernel.forward_packed(q, k, v, bounds)
        results += [out, lse, *kernel.backward_packed(dout, q, k, v, out / 2, lse + 1, bounds)]
    for rows, keys in ((128, 128), (129, 37)):  # blocks of a ring
        block = q[:rows], k[:keys], v[:keys]
        out, lse = kernel.forward(*block, keys)
        results += [out, lse, *kernel.backward(dout[:rows], *block, out / 2, lse + 1, keys)]
    return results
