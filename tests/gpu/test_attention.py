"""Each CUDA attention kernel against dense masked attention, which one is chosen, and its self-test."""

import logging
from contextlib import ExitStack, contextmanager, nullcontext
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch

from launcher.common import compat
from launcher.kernels.attention import choice
from launcher.kernels.attention.cuda import (
    CudaCudnn,
    CudaEfficient,
    CudaFlash,
    CudaFlash3,
    CudaFlash4,
    RocmFlash,
    RocmPaddedFlash,
)
from launcher.kernels.attention.flex import CudaFlex
from launcher.parallel.context import Layout
from tests.parallel.rings import ring_error
from tests.ranks import on_ranks
from tests.reference import plain_attention, random_rows

pytestmark = pytest.mark.slow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {BF16: 2e-2, FP16: 3e-3, FP32: 2e-5}

# The kernel, its dtype, the rows, and the GPU if it is simulated.
# One row is one document, in chunks that cuDNN takes.
KERNELS = [
    *((CudaFlash(0.125, window), FP16, 3, "H100") for window in (None, 5, 100)),
    (CudaFlash(0.125), BF16, 3, "H100"),
    *((CudaFlash3(0.125, window, 2.0), FP16, 3, "H100") for window in (None, 5)),
    *((CudaFlash4(0.125, window, 2.0), FP16, 2, "B200") for window in (None, 100)),
    *((CudaCudnn(0.125, fallback=CudaFlash(0.125)), FP16, rows, "H100") for rows in (1, 3)),
    *((CudaEfficient(0.125, window), FP32, 3, "H100") for window in (None, 100)),
    (CudaEfficient(0.125), FP16, 3, "H100"),
    (CudaEfficient(0.125), FP32, 2, "MI250"),
    *((CudaFlex(0.125, window, 2.0), FP32, 2, "H100") for window in (None, 100)),
    *((RocmFlash(0.125, window), FP16, 2, "MI300X") for window in (None, 100)),
    *((RocmPaddedFlash(0.125, window), FP16, 2, "MI250") for window in (None, 5)),
]


@contextmanager
def simulated(gpu, packages):
    """Simulate that GPU with those releases of FlashAttention installed. A real GPU is left as it is."""
    with ExitStack() as stack:
        if "simulated" in torch.cuda.get_device_name():
            from tests.simulated_gpu import attention, runtime

            stack.enter_context(runtime.simulating(gpu))
            for release in packages:
                stack.enter_context({3: attention.flash3_installed, 4: attention.flash4_installed}[release]())
        yield


def ring_errors(world):
    errors = []
    for kernel, dtype, rows, gpu in KERNELS:
        with simulated(gpu, (3, 4)):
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
        assert torch.cuda.is_available(), "the simulated GPUs have every kernel"
        pytest.skip("this GPU lacks the kernel")
    assert all(error < TOLERANCES[KERNELS[index][1]] for error in errors[index]), errors[index]


def attend(gpu="H100", dtype=BF16, dim=16, installed=(), sabotage=None, **options):
    """Return the kernels that run, the log's line for them, any warnings, and the error of both passes."""
    from tests.simulated_gpu.device import tracing

    positions = torch.from_numpy(random_rows(2, 40, 9).positions)
    exact = [torch.randn(2, 40, heads, dim).to(dtype).float().requires_grad_() for heads in (4, 2, 2)]
    inputs = [x.detach().to("cuda", dtype).requires_grad_() for x in exact]
    layout, said = Layout.whole(positions.cuda()), BufferingHandler(99)

    def both_passes(out, inputs):
        return [out, *torch.autograd.grad(out.square().sum(), inputs)]

    choice.for_gpu.cache_clear()
    choice.log.setLevel(logging.INFO)
    with (
        simulated(gpu, installed),
        mock.patch.multiple(choice.log, handlers=[said], propagate=False),
        sabotage() if sabotage else nullcontext(),
    ):
        layout.attend(*inputs, **options)
        with tracing() as trace:
            found = both_passes(layout.attend(*inputs, **options), inputs)
    expected = both_passes(plain_attention(*exact, positions, **options), exact)
    error = max(((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))
    kernels = {event.split()[1] for event in trace.events if event.startswith("attention")}
    (choice_line,) = (record.getMessage() for record in said.buffer if record.levelno == logging.INFO)
    warnings = " ".join(record.getMessage() for record in said.buffer if record.levelno > logging.INFO)
    return kernels, choice_line, warnings, error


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


CHOICES = {  # the options, the kernel that runs on packed documents, and the warning
    "documents": ({}, "flash", ""),
    "heads of 256": ({"dim": 256}, "flash", ""),
    "heads of 200 on an L4": ({"dim": 200, "gpu": "L4"}, "efficient", ""),
    "FlashAttention-3": ({"installed": [3, 4], "softcap": 3.0, "window": 7}, "flash3", ""),
    "FlashAttention-3 and 4 on an A100": ({"installed": [3, 4], "gpu": "A100"}, "flash", ""),
    "FlashAttention-4 on Hopper": ({"installed": [4]}, "flash4", ""),
    "FlashAttention-4 on Blackwell": ({"installed": [3, 4], "gpu": "B200", "window": 7}, "flash4", ""),
    "heads of 160 on Blackwell": ({"installed": [4], "gpu": "B200", "dim": 160}, "flash", ""),
    "an MI250": ({"installed": [3, 4], "gpu": "MI250"}, "aotriton", ""),
    "a window on an MI300X": ({"gpu": "MI300X", "window": 7}, "aotriton", ""),
    "fp32 on an MI300X": ({"gpu": "MI300X", "dtype": FP32}, "efficient", ""),
    "a cap": ({"softcap": 3.0}, "flex", ""),
    "fp32": ({"dtype": FP32}, "efficient", ""),
    "fp32 with a window": ({"dtype": FP32, "window": 7}, "flex", ""),
    "a V100": ({"dtype": FP16, "gpu": "V100"}, "efficient", ""),
    "heads of 6": ({"dim": 6}, None, "No fused attention kernel"),
    "a wrong gradient": ({"sabotage": wrong_backward}, "efficient", "FlashAttention-2 differs"),
    "a wrong window": ({"sabotage": wrong_window, "window": 7}, "flex", "FlashAttention-2 differs"),
    "NaN": ({"sabotage": nan_from_cudnn}, "flash", "cuDNN differs"),
    "no cap": (
        {"sabotage": no_cap, "installed": [3, 4], "softcap": 50.0},
        "flash4",
        "FlashAttention-3 differs",
    ),
    "a broken package": ({"sabotage": broken_package, "installed": [3]}, "flash", "undefined symbol"),
}
NAMES = {
    "flash": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    "flash4": "FlashAttention-4",
    "aotriton": "AOTriton",
    "efficient": "the memory-efficient kernel",
    "flex": "FlexAttention",
    None: "plain matmuls",
}
WITH_CUDNN = {"documents", "a wrong gradient", "a broken package"}  # for sequences that are not packed


def attend_in_each_way(world):
    torch.manual_seed(0)
    return {case: attend(**options) for case, (options, *_) in CHOICES.items()}


@pytest.fixture(scope="module")
def attended():
    return on_ranks(1, attend_in_each_way, device="simulated")[0]


@pytest.mark.parametrize("case", CHOICES)
def test_the_quickest_kernel_that_is_right_attends(attended, case):
    (kernels, choice_line, said, error), (_, kernel, words) = attended[case], CHOICES[case]
    assert kernels == ({kernel} if kernel else set())
    assert choice_line.startswith(f"Attention: {NAMES[kernel]}")
    assert ("cuDNN" in choice_line) == (case in WITH_CUDNN)
    assert words in said
    assert bool(said) == bool(words), said
    assert error < 1e-2
