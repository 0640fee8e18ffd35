"""Each CUDA attention kernel against dense masked attention, which one is chosen, and its trial."""

import logging
import os
from contextlib import nullcontext
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch

from launcher.parallel import compat
from launcher.parallel.attention import choice
from launcher.parallel.attention.cuda import CudaCudnn, CudaEfficient, CudaFlash, CudaFlash3
from launcher.parallel.attention.flex import CudaFlex
from launcher.parallel.context import Layout
from tests.parallel.rings import ring_error
from tests.ranks import on_ranks
from tests.reference import plain_attention, random_rows

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {BF16: 2e-2, FP16: 3e-3, FP32: 2e-5}

# The kernel, its dtype, and the rows. One row is one document, in chunks that cuDNN takes.
KERNELS = [
    *((CudaFlash(0.125, window), FP16, 3) for window in (None, 5, 100)),
    (CudaFlash(0.125), BF16, 3),
    *((CudaFlash3(0.125, window, 2.0), FP16, 3) for window in (None, 5)),
    *((CudaCudnn(0.125), FP16, rows) for rows in (1, 3)),
    *((CudaEfficient(0.125, window), FP32, 3) for window in (None, 100)),
    (CudaEfficient(0.125), FP16, 3),
    *((CudaFlex(0.125, window, 2.0), FP32, 2) for window in (None, 100)),
]


def flash3(installed=True):
    if not installed or "simulated" not in torch.cuda.get_device_name():
        return nullcontext()
    from tests.simulated_gpu.attention import flash3_installed

    return flash3_installed()


def ring_errors(world):
    errors = []
    with flash3():
        for kernel, dtype, rows in KERNELS:
            heads = torch.empty(128, 2, 32, dtype=dtype, device=world.device)
            options = {"dtype": dtype, "device": world.device, "dim": 32, "rows": rows}
            sizes = (1, 2) if kernel.fits(heads, heads) else ()
            errors.append([ring_error(kernel, ranks, 512, **options).item() for ranks in sizes])
    return errors


@pytest.fixture(scope="module")
def errors():
    return on_ranks(1, ring_errors, device="cuda")[0]


@pytest.mark.parametrize("index", range(len(KERNELS)), ids=[" ".join(map(str, case)) for case in KERNELS])
def test_a_kernel_equals_dense_attention_alone_and_in_a_ring(errors, index):
    if not errors[index]:
        assert torch.cuda.is_available(), "the simulated H100 has every kernel"
        pytest.skip("this GPU lacks the kernel")
    assert all(error < TOLERANCES[KERNELS[index][1]] for error in errors[index]), errors[index]


def attend(gpu="H100", dtype=BF16, dim=16, installed=False, sabotage=None, **options):
    """The kernels that a model's attention runs on, what was said, and the error of both passes."""
    from tests.simulated_gpu.device import tracing

    positions = torch.from_numpy(random_rows(2, 40, 9).positions)
    exact = [torch.randn(2, 40, heads, dim).to(dtype).float().requires_grad_() for heads in (4, 2, 2)]
    inputs = [x.detach().to("cuda", dtype).requires_grad_() for x in exact]
    layout, said = Layout.whole(positions.cuda()), BufferingHandler(99)

    def both_passes(out, inputs):
        return [out, *torch.autograd.grad(out.square().sum(), inputs)]

    choice.for_gpu.cache_clear()
    with (
        mock.patch.dict(os.environ, SIMULATED_GPU=gpu),
        mock.patch.multiple(choice.log, handlers=[said], propagate=False, level=logging.WARNING),
        flash3(installed),
        sabotage() if sabotage else nullcontext(),
    ):
        layout.attend(*inputs, **options)
        with tracing() as trace:
            found = both_passes(layout.attend(*inputs, **options), inputs)
    expected = both_passes(plain_attention(*exact, positions, **options), exact)
    error = max(((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))
    kernels = {event.split()[1] for event in trace.events if event.startswith("attention")}
    return kernels, " ".join(record.getMessage() for record in said.buffer), error


def wrong_backward():
    real = compat.cuda_flash_backward
    return mock.patch.object(compat, "cuda_flash_backward", lambda *a, **k: [x * 1.1 for x in real(*a, **k)])


def wrong_window():
    real = CudaFlash._window
    return mock.patch.object(CudaFlash, "_window", lambda *args: (real(*args)[0] + 1, real(*args)[1]))


def nan_from_cudnn():
    real = compat.cudnn
    return mock.patch.object(compat, "cudnn", lambda *a, **k: [x * torch.nan for x in real(*a, **k)[:2]])


def no_cap():
    real = CudaFlash3._options
    return mock.patch.object(CudaFlash3, "_options", lambda *args: {**real(*args), "softcap": 0.0})


def broken_package():
    return mock.patch.object(CudaFlash3, "_forward", side_effect=ImportError("undefined symbol"))


CHOICES = {  # the options, the kernel that runs, and what is said
    "documents": ({}, "flash", ""),
    "heads of 256": ({"dim": 256}, "flash", ""),
    "heads of 200 on an L4": ({"dim": 200, "gpu": "L4"}, "efficient", ""),
    "FlashAttention-3": ({"installed": True, "softcap": 3.0, "window": 7}, "flash3", ""),
    "FlashAttention-3 on an A100": ({"installed": True, "gpu": "A100"}, "flash", ""),
    "a cap": ({"softcap": 3.0}, "flex", ""),
    "fp32": ({"dtype": FP32}, "efficient", ""),
    "fp32 with a window": ({"dtype": FP32, "window": 7}, "flex", ""),
    "a V100": ({"dtype": FP16, "gpu": "V100"}, "efficient", ""),
    "heads of 6": ({"dim": 6}, None, "No fused attention kernel"),
    "a wrong gradient": ({"sabotage": wrong_backward, "gpu": "A100"}, None, "FlashAttention-2 differs"),
    "a wrong window": ({"sabotage": wrong_window, "window": 7}, None, "FlashAttention-2 differs"),
    "NaN": ({"sabotage": nan_from_cudnn}, None, "cuDNN differs"),
    "no cap": ({"sabotage": no_cap, "installed": True, "softcap": 50.0}, None, "FlashAttention-3 differs"),
    "a broken package": ({"sabotage": broken_package, "installed": True}, "flash", "undefined symbol"),
}


def attend_in_each_way(world):
    torch.manual_seed(0)
    return {case: attend(**options) for case, (options, *_) in CHOICES.items()}


@pytest.fixture(scope="module")
def attended():
    return on_ranks(1, attend_in_each_way, device="simulated")[0]


@pytest.mark.parametrize("case", CHOICES)
def test_the_quickest_kernel_that_is_right_attends(attended, case):
    (kernels, said, error), (_, kernel, words) = attended[case], CHOICES[case]
    assert kernels == ({kernel} if kernel else set())
    assert words in said
    assert bool(said) == bool(words), said
    assert error < 1e-2
