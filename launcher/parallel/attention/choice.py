"""Which kernel attends. A GPU's must first agree with plain products on a small input."""

import logging
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from launcher.errors import first_line
from launcher.parallel.attention.cuda import CudaCudnn, CudaEfficient, CudaFlash, CudaFlash3, CudaKernel
from launcher.parallel.attention.kernels import CpuFlash, Tiled

log = logging.getLogger(__name__)

# Of the error's norm over the result's. bf16's rounding gives about a tenth of this.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 3e-2, torch.float32: 5e-3}
_TOKENS, _WINDOW = 384, 130  # of the trial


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
    """The quickest kernel that runs here. If its results are wrong, `plain`."""
    generator = torch.Generator().manual_seed(0)
    dout, q, k, v = (
        torch.randn(_TOKENS, n, dim, generator=generator) for n in (heads, heads, kv_heads, kv_heads)
    )
    # Scores of the order of 1, whatever the model's scale, or large enough to feel its cap.
    q *= max(1, (plain.softcap or 0) / 5) / (plain.scale * dim**0.5)
    inputs = [tensor.to(device, dtype) for tensor in (dout, q, k, v)]

    for kind in _by_speed(plain):
        kernel = kind(plain.scale, plain.window, plain.softcap)
        try:
            if not kernel.fits(inputs[1], inputs[2]):
                continue
            error = _error(kernel, inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # such as a package that was built for another torch
            log.warning("%s does not run on this GPU, and is not used: %s", kernel.NAME, first_line(failure))
            continue
        if error <= _TOLERANCES.get(dtype, 0):
            log.info("Attention: %s, which agrees with plain products to %.0e", kernel.NAME, error)
            return kernel
        log.log(
            logging.CRITICAL,  # so that it is heard from any rank: the fault may be this one device's
            "%s differs from plain attention by %.1e on %s (%s). This run uses plain products instead, "
            "which are right but slow; try another release of torch or of that kernel.",
            *(kernel.NAME, error, device, torch.cuda.get_device_name(device)),
        )
        return plain
    log.warning("No fused attention kernel takes heads of %d in %s here, so attention is slow.", dim, dtype)
    return plain


def _by_speed(plain: Tiled) -> list[type[CudaKernel]]:
    from launcher.parallel.attention.flex import CudaFlex  # slow to import

    if plain.window:  # the memory-efficient kernel has none
        return [CudaFlash3, CudaCudnn, CudaFlash, CudaFlex, CudaEfficient]
    return [CudaFlash3, CudaCudnn, CudaFlash, CudaEfficient, CudaFlex]


def _error(kernel: CudaKernel, inputs: list[Tensor]) -> float:
    """The worst of both passes, over each kind of call that a run makes. NaN if a result has one."""
    kernel = replace(kernel, window=kernel.window and _WINDOW)
    plain = Tiled(kernel.scale, kernel.window, kernel.softcap)
    errors = [
        (found.float() - expected.float()).norm() / expected.float().norm()
        for found, expected in zip(_trial(kernel, *inputs), _trial(plain, *inputs), strict=True)
    ]
    return torch.stack(errors).max().item()


def _trial(kernel: Tiled, dout: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each backward pass is told of other keys, as in a ring, by an output and a sum that are not its own."""
    results: list[Tensor] = []
    for bounds in ((0, 1, 200, _TOKENS), (0, 128, 256, _TOKENS)):  # packed documents, and whole rows
        out, lse = kernel.forward_packed(q, k, v, bounds)
        results += [out, lse, *kernel.backward_packed(dout, q, k, v, out / 2, lse + 1, bounds)]
    for rows, keys in ((128, 128), (129, 37)):  # blocks of a ring
        block = q[:rows], k[:keys], v[:keys]
        out, lse = kernel.forward(*block, keys)
        results += [out, lse, *kernel.backward(dout[:rows], *block, out / 2, lse + 1, keys)]
    return results
