"""fp8 on simulated AMD GPUs, whose compute capability does not say whether they have it."""

import importlib

import torch
from torch import nn

from launcher.common.errors import UsageError
from launcher.config.schema import PrecisionConfig
from launcher.parallel.precision import compute_dtype, convert_to_fp8
from tests.ranks import on_ranks


def fp8_on_amd(world):
    """Return the MI250's refusal, and the number of fp8 matmuls in both passes of a layer on the MI300X."""
    from tests.simulated_gpu.device import tracing
    from tests.simulated_gpu.runtime import simulating

    precision, refusal = PrecisionConfig(param_dtype="bf16", fp8=True), ""
    with simulating("MI250"):
        try:
            compute_dtype(precision, world.device)
        except UsageError as error:
            refusal = str(error)
    with simulating("MI300X"):
        # torchao picks the MI300's own fp8 formats when it is imported, which was before the switch.
        config = importlib.import_module("torchao.float8.config")
        formats = config.Float8TypeConfig()
        config.e4m3_dtype, config.e5m2_dtype = formats.e4m3_dtype, formats.e5m2_dtype
        dtype = compute_dtype(precision, world.device)
        block = nn.Sequential(nn.Linear(16, 32)).to(world.device, dtype)
        convert_to_fp8([block], ())
        with tracing() as trace:
            block(torch.ones(5, 16, dtype=dtype, device=world.device, requires_grad=True)).sum().backward()
    return refusal, trace.count("fp8 matmul")


def test_fp8_is_refused_on_an_mi250_and_runs_on_an_mi300():
    ((refusal, matmuls),) = on_ranks(1, fp8_on_amd, device="simulated", timeout=120)
    assert "(gfx90a); use precision=bf16" in refusal
    assert matmuls == 3
