"""Hybrids, sinks and chunks on GPUs, against plain transformers on each document alone."""

import pytest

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


def test_a_fused_kernel_gets_all_the_documents_in_one_call(tmp_path):
    cases = dict.fromkeys([case_of("qwen3_5_text", RING), case_of("nemotron_h", ULYSSES)], 1e-4)
    jobs = jobs_for(tmp_path, cases)
    for errors, calls in on_ranks(2, with_fused_kernels, jobs, device="simulated", timeout=300):
        assert_within(errors, cases)
        assert calls == {("convolution", True): 2, ("delta rule", True): 1, ("state space", True): 1}


@pytest.mark.slow
def test_sinks_chunks_and_scans_without_their_packages_also_compiled(tmp_path):
    cases = {
        case_of("gpt_oss", f"{RING} train.compile=true"): 1e-4,
        case_of("llama4_text", f"{ULYSSES} train.compile=true"): 1e-4,
        case_of("qwen3_5_text", f"{RING} train.compile=true recompute=selective"): 1e-4,
        case_of("falcon_h1", f"{RING} train.compile=true"): 1e-4,
        case_of("mamba2", f"{RING} precision=bf16"): 0.08,
    }
    for errors in on_ranks(2, run_cases, jobs_for(tmp_path, cases), device="cuda", timeout=400):
        assert_within(errors, cases)
