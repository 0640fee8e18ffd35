"""On GPUs too, on every kind of mesh and with every option, a step is that of one plain process."""

from functools import cache

import pytest
import torch

from launcher.config.mesh import MeshShape
from launcher.parallel.context import ContextSplit, Layout
from launcher.parallel.mesh import Mesh
from tests.parallel.cases import configure, measure_all
from tests.ranks import has_fp8, on_ranks
from tests.reference import plain_attention

# Heads of 16, which the fused kernels take, and rows long enough for their activations to be offloaded.
SHAPE = "model.dim=64 model.ffn_dim=96 train.seq_len=50 train.micro_batch=2 model.init_std=0.05"
TOLERANCES = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.08, "fp8": 0.5}  # of a gradient's largest value
FRUGAL = "fsdp.reshard_after_forward=true fsdp.accumulate=sharded"
INTERLEAVED = "mesh.pp_schedule=interleaved"
CASES = {
    1: [
        *TOLERANCES,
        *(f"fp32 offload={kind}" for kind in ("cpu", "activations")),
        "fp16 offload=all recompute=selective",
        "bf16 recompute=full",
        "fp8 offload=all",
    ],
    2: [
        "fp32 mesh=fsdp_cp recompute=selective",
        "fp32 mesh=fsdp_cp mesh.cp_method=ulysses",
        "fp32 mesh=fsdp_tp recompute=selective",
        f"fp32 mesh=fsdp_pp {INTERLEAVED} offload=all",
        f"fp32 fsdp.wrap=Linear {FRUGAL} recompute=selective",
        f"fp8 {FRUGAL} recompute=selective",
        "fp8 fsdp.shard_dim=largest",
        "fp8 mesh=fsdp_pp model.vocab_size=2000",  # which leaves the last stage no block
        "fp32 mesh=fsdp_tp model.vocab_size=102 recompute=selective train.compile=auto",
    ],
    3: [
        "fp8",  # 3 divides the rows of some weights, and not of others
        "fp16 mesh.cp=3",
        # First on its mesh, so that the first transfer is that of the tied gradient, between the ends.
        f"fp32 mesh.pp=3 {INTERLEAVED} model.layers=6",
        "fp32 mesh.pp=3",
    ],
    4: [
        "fp32 mesh=hsdp offload=cpu",
        "fp32 mesh.cp=4",
        "fp32 mesh.pp=2 mesh.tp=2",
        "fp8 mesh=hsdp_cp",
        "fp8 fsdp.reshard_after_forward=2",
    ],
}
COMPILED = [
    "fp32 mesh=fsdp_cp offload=activations",
    "fp32 mesh=fsdp_tp",
    "bf16 mesh=fsdp_pp recompute=full",
    "fp32 fsdp.wrap=FeedForward recompute=selective",
    f"fp8 {FRUGAL} recompute=selective",
]
LARGE = {
    6: [f"bf16 mesh=fsdp_pp mesh.pp=3 {INTERLEAVED} model.layers=6"],
    8: [
        "bf16 mesh=hsdp_cp",
        "fp32 mesh.shard=2 mesh.cp=2 mesh.tp=2",
        "fp32 mesh.pp=2 mesh.shard=2 mesh.cp=2",
    ],
}
LAUNCHES = [
    *((ranks, tuple(cases), ()) for ranks, cases in CASES.items()),
    *((ranks, tuple(cases), pytest.mark.slow) for ranks, cases in LARGE.items()),
    (2, tuple(f"{case} train.compile=true" for case in COMPILED), pytest.mark.slow),
]


@cache
def launch(ranks, cases):
    configs = {
        case: configure(f"{SHAPE} precision={case}") for case in cases if has_fp8() or "fp8" not in case
    }
    try:
        return on_ranks(ranks, measure_all, configs, device="cuda")
    except AssertionError as error:  # cached too, or every case would launch again
        return error


@pytest.mark.parametrize(
    ("ranks", "cases", "case"),
    [
        pytest.param(ranks, cases, case, id=f"{ranks} {case}", marks=marks)
        for ranks, cases, marks in LAUNCHES
        for case in cases
    ],
)
def test_a_step_equals_one_plain_process(ranks, cases, case):
    if "fp8" in case and not has_fp8():
        pytest.skip("this GPU has no fp8")
    if isinstance(found := launch(ranks, cases), AssertionError):
        pytest.fail(str(found), pytrace=False)
    tolerance = TOLERANCES[case.split()[0]]
    for errors in (rank[case] for rank in found):
        assert errors["weights"] == 0
        assert errors["gradients"] < tolerance, errors
        assert max(errors["loss"], errors["norm"]) < tolerance / 15, errors
    if "fp8" in case:
        check_norms_of_matrices([rank[case]["squares"] for rank in found])


def check_norms_of_matrices(by_rank):
    """fp8 puts single values far off, but a matrix's gradient by under 18% of its norm, and not in scale."""
    for name in set().union(*by_rank):
        found, expected, error = sum(squares.get(name, 0) for squares in by_rank) ** 0.5
        assert error < 0.25 * expected, name
        assert found == pytest.approx(expected, rel=0.08), name


def ring_that_one_rank_sits_out(world):
    """Of six chunks, only the first two share a document."""
    positions = torch.cat([torch.arange(8), *[torch.arange(4)] * 4])[None]
    x = torch.randn(1, 24, 2, 16, generator=torch.Generator().manual_seed(0))
    split = ContextSplit.of(Mesh(MeshShape(cp=3), world), "ring")
    own = x[:, split.columns(24)].to(world.device)
    found = Layout(positions, positions == 0, split).attend(own, own, own)
    return (found.cpu() - plain_attention(x, x, x, positions)[:, split.columns(24)]).abs().max().item()


def test_a_ring_connects_although_its_first_transfer_is_between_two_ranks():
    assert max(on_ranks(3, ring_that_one_rank_sits_out, device="cuda")) < 1e-5
