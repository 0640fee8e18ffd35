"""Hybrids, sinks and chunks on GPUs, against plain transformers on each document alone."""

import sys
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from launcher.modeling.hf import scans as hf_scans
from launcher.parallel.context import Layout
from tests.models.hybrids import case_of, save_hybrids
from tests.models.test_parity import comparisons
from tests.parallel.cases import run_cases
from tests.ranks import on_ranks
from tests.simulated_gpu import scans

RING = "mesh=fsdp_cp mesh.cp=2 train.micro_batch=5 train.compile=false"  # one micro-batch
ULYSSES = f"{RING} mesh.cp_method=ulysses"


def jobs_for(folder, cases):
    return comparisons(save_hybrids(folder, {case.split()[0] for case in cases}), cases)


def with_fused_kernels(world, jobs):
    scans.install()
    return run_cases(world, jobs), dict(scans.CALLS)


def assert_within(errors, tolerances):
    for case, tolerance in tolerances.items():
        assert all(error < tolerance for error in errors[case].values()), (case, errors[case])


@pytest.mark.slow
def test_a_fused_kernel_gets_all_the_documents_in_one_call(tmp_path):
    cases = dict.fromkeys([case_of("qwen3_5_text", RING), case_of("nemotron_h", ULYSSES)], 1e-4)
    jobs = jobs_for(tmp_path, cases)
    for errors, calls in on_ranks(2, with_fused_kernels, jobs, device="simulated", timeout=300):
        assert_within(errors, cases)
        # One of the delta rule's calls is its self-test.
        assert calls == {("convolution", True): 2, ("delta rule", True): 2, ("state space", True): 1}


def refuse_backward(grad):
    raise RuntimeError("Triton on Hopper produces incorrect results")


# The GPU, the releases of the package and of Triton, a hook on the gate's gradient, and the warning.
DELTA_RULES = {
    "a right kernel": ("H100", "0.6.2", "3.6.0", None, ""),
    "an old release on Hopper": ("H100", "0.4.2", "3.6.0", None, "Triton 3.6.0 miscompiles"),
    "an old release with a new Triton": ("H100", "0.4.2", "3.7.1", None, ""),
    "an old release on an MI250": ("MI250", "0.4.2", "3.6.0", None, ""),
    "a backward pass that raises": ("H100", "0.5.2", "3.6.0", refuse_backward, "incorrect results"),
    "a wrong gradient": ("A100", "0.6.2", "3.7.1", lambda grad: grad * 1.2, "differs from the plain one"),
}


def run_delta_rules(world):
    """Return each case's warnings, whether the fused kernel ran after its self-test, and the error."""
    from tests.simulated_gpu.runtime import simulating

    scans.install()
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    routed = hf_scans._Routed(torch_chunk_gated_delta_rule, hf_scans._delta_rule)
    inputs = [*torch.randn(3, 1, 12, 2, 8), -torch.rand(1, 12, 2), torch.rand(1, 12, 2)]

    def gradients(positions, device, hook=None):
        def rule(q, k, v, g, beta):
            layout = Layout.whole(positions[None].to(device))
            return routed(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, layout=layout)[0]

        leaves = [x.to(device).requires_grad_() for x in map(torch.clone, inputs)]
        with mock.patch.object(scans, "GATE_GRADIENT_HOOK", hook):
            out = checkpoint(rule, *leaves, use_reentrant=False)
            return torch.cat([x.flatten().cpu() for x in torch.autograd.grad(out.square().sum(), leaves)])

    results = {}
    for case, (gpu, release, triton, hook, _) in DELTA_RULES.items():
        positions = torch.arange(12) % (12 if gpu == "A100" else 7)  # one document, or two
        expected, logged = gradients(positions, "cpu"), BufferingHandler(9)
        hf_scans._is_right.cache_clear()
        scans.CALLS.clear()
        with (
            simulating(gpu),
            mock.patch.object(sys.modules["fla"], "__version__", release),
            mock.patch.dict(sys.modules, triton=SimpleNamespace(__version__=triton)),
            mock.patch.object(hf_scans.log, "handlers", [logged]),
            mock.patch.object(hf_scans, "_BOUNDS", (0, 3, 8)),  # the stand-in is slow
        ):
            error = (gradients(positions, "cuda", hook) - expected).norm() / expected.norm()
        messages = " ".join(record.getMessage() for record in logged.buffer)
        results[case] = messages, scans.CALLS.total() > 2, error.item()
    return results


def test_a_faulty_delta_rule_kernel_is_replaced_by_the_plain_one():
    (results,) = on_ranks(1, run_delta_rules, device="simulated", timeout=200)
    for case, (*_, warning) in DELTA_RULES.items():
        messages, used_kernel, error = results[case]
        assert warning in messages and bool(messages) == bool(warning), (case, messages)
        assert used_kernel == (not warning), case
        assert error < 1e-4, case


@pytest.mark.slow
def test_sinks_chunks_and_scans_without_their_packages_also_compiled(tmp_path):
    cases = {
        case_of("gpt_oss", f"{RING} train.compile=false"): 1e-4,
        case_of("llama4_text", f"{ULYSSES} train.compile=false"): 1e-4,
        case_of("qwen3_5_text", f"{RING} train.compile=true recompute=selective"): 1e-4,
        case_of("falcon_h1", f"{RING} train.compile=true"): 1e-4,
        case_of("mamba2", f"{RING} precision=bf16"): 0.08,
    }
    for errors in on_ranks(2, run_cases, jobs_for(tmp_path, cases), device="cuda", timeout=400):
        assert_within(errors, cases)
