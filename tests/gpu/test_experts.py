"""Mixtures of experts on CUDA devices."""

import pytest

from tests.experts.cases import FAMILIES, by_one_process, configure, measure_all
from tests.models.zoo import save_model
from tests.ranks import on_ranks

# With 32 experts, some get no token.
WIDE = "built-in model.experts=32 moe.weight=0.5 model.shared_experts=1"
CASES = {
    f"{WIDE} mesh=fsdp": 1e-5,
    "built-in mesh.ep=2 moe.balance=bias optim=muon offload=all": 1e-5,
    "qwen3_moe mesh.ep=2 mesh.cp=2 moe.balance=loss recompute=selective": 1e-5,
    f"{WIDE} mesh=fsdp train.compile=true recompute=selective": 1e-5,
}


@pytest.mark.slow
def test_a_step_equals_one_process_on_the_cpu(tmp_path):
    folders = {"qwen3_moe": save_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])}
    jobs = {case: (config := configure(case, folders), *by_one_process(config)) for case in CASES}
    for rank in on_ranks(2, measure_all, jobs, device="cuda"):
        for case, tolerance in CASES.items():
            assert max(rank[case]["errors"].values()) < tolerance, (case, rank[case]["errors"])


def grouped_errors(world):
    import torch

    from launcher.kernels.grouped_matmul import grouped_linear

    torch.manual_seed(0)
    ends, results = torch.tensor([3, 3, 10, 21], dtype=torch.int32), []
    x, weights, grad = torch.randn(21, 16), torch.randn(4, 24, 16), torch.randn(21, 24)
    for device, dtype in (("cpu", torch.float32), (world.device, torch.bfloat16)):
        inputs = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in (x, weights)]
        out = grouped_linear(*inputs, ends.to(device))
        out.backward(grad.to(out))
        results.append([tensor.detach().float().cpu() for tensor in (out, *(t.grad for t in inputs))])
    return [((a - b).abs().max() / a.abs().max()).item() for a, b in zip(*results, strict=True)]


def test_the_grouped_kernel_takes_uneven_and_empty_groups():
    assert all(error < 0.02 for error in on_ranks(1, grouped_errors, device="cuda")[0])


def counts(world):
    from scripts.bench import counts

    return counts.expert_counts(world)


@pytest.mark.slow
def test_the_host_waits_once_a_layer_with_ep_and_never_without():
    assert on_ranks(2, counts, device="simulated")[0] == {
        "host waits that experts add, a layer": 0,
        "the same, with mesh.ep": 1,
        "compiled graphs in a step with experts": 5,
        "the same, with mesh.ep=2": 5,
    }
