"""The promise itself: on every mesh and with every option, a step is that of one plain process."""

from functools import cache

import pytest

from tests.parallel.cases import configure, measure_all
from tests.ranks import on_ranks

PRESETS = [f"mesh={name}" for name in ("ddp", "fsdp", "hsdp", "fsdp_cp", "hsdp_cp", "fsdp_tp", "fsdp_pp")]
UNTIED = "model.tie_embeddings=false"
FRUGAL = "fsdp.reshard_after_forward=true fsdp.accumulate=sharded"
WIDE = "model.dim=256 model.ffn_dim=260 model.init_std=0.03"  # enough for the products' quick route
OPTIONS = [
    "mesh.cp_method=ulysses",
    "fsdp.shard_dim=largest",
    "fsdp.shard_dim=tests.parallel.cases.last_dim_of_matrices",
    f"fsdp.wrap=root {FRUGAL}",
    f"fsdp.wrap='Attention,FeedForward' {FRUGAL}",
    f"fsdp.wrap=size fsdp.wrap_min_params=1200 recompute=full {UNTIED} {FRUGAL}",
    "fsdp.wrap=size fsdp.wrap_min_params=1000 recompute=selective",
    "offload=cpu",
    "offload=activations train.micro_batch=3",
    "offload=all recompute=selective",
    "recompute=selective mesh.cp_method=ulysses",
    f"recompute=full {FRUGAL}",
    f"{FRUGAL} {UNTIED} fsdp.forward_prefetch=2 fsdp.backward_prefetch=0",
    "fsdp.reshard_after_forward=2 fsdp.accumulate=whole",
]
CASES = {
    1: ["mesh=hsdp_cp"],
    2: [*PRESETS, *(f"mesh=hsdp_cp {option}" for option in OPTIONS)],
    3: ["mesh=fsdp", "mesh.cp=3", "mesh.cp=3 mesh.cp_method=ulysses", "mesh.pp=3"],
    4: [
        *PRESETS,
        "mesh.cp=4",
        "mesh.cp=4 mesh.cp_method=ulysses",
        "mesh=fsdp train.global_batch=3",
        "mesh=fsdp_tp model.vocab_size=102",
        f"mesh=fsdp_tp model.vocab_size=102 {UNTIED} fsdp.shard_dim=largest recompute=selective",
        "mesh=fsdp_tp offload=all recompute=full",
        f"mesh=fsdp_pp {UNTIED} offload=all",
        "mesh=fsdp_pp mesh.pp_schedule=interleaved recompute=full",
        "mesh.pp=4",
        f"mesh=fsdp_cp recompute=selective {WIDE}",
        f"mesh=fsdp_tp {WIDE}",
    ],
    8: [  # only what needs three dimensions at once
        "mesh=hsdp_cp",
        "mesh=hsdp_cp fsdp.reshard_after_forward=2 fsdp.accumulate=whole mesh.cp_method=ulysses",
        f"mesh=hsdp_cp fsdp.shard_dim=largest offload=all recompute=selective {FRUGAL} {UNTIED}",
        f"mesh=hsdp_cp fsdp.wrap=size fsdp.wrap_min_params=1200 recompute=full {FRUGAL}",
        "mesh.shard=2 mesh.cp=2 mesh.tp=2",
        "mesh.shard=2 mesh.cp=2 mesh.tp=2 mesh.cp_method=ulysses model.vocab_size=102",
        "mesh.replicate=2 mesh.shard=2 mesh.tp=2",
        "mesh.pp=2 mesh.shard=2 mesh.cp=2",
        "mesh.pp=2 mesh.shard=2 mesh.tp=2",
        "mesh.pp=2 mesh.replicate=2 mesh.shard=2 mesh.pp_schedule=interleaved",
        "mesh.pp=2 mesh.shard=2 mesh.tp=2 model.vocab_size=102 mesh.pp_schedule=interleaved",
    ],
}
ROUNDED = {
    "mesh=hsdp_cp precision=bf16": 0.08,
    "mesh=hsdp_cp precision=fp16": 0.01,
    "mesh=fsdp_tp precision=fp16": 0.01,
    "mesh=fsdp_tp precision=bf16 model.vocab_size=102": 0.08,
    "mesh=fsdp_pp precision=bf16 precision.reduce_dtype=bf16": 0.08,
}


@cache
def launch(ranks):
    cases = [*CASES[ranks], *(ROUNDED if ranks == 4 else ())]
    try:
        return on_ranks(ranks, measure_all, {case: configure(case) for case in cases})
    except AssertionError as error:  # cached too, or every case would launch again
        return error


def measured(ranks, case):
    if isinstance(found := launch(ranks), AssertionError):
        pytest.fail(str(found), pytrace=False)
    return [rank[case] for rank in found]


@pytest.mark.parametrize(("ranks", "case"), [(n, case) for n in CASES for case in CASES[n]])
def test_a_step_equals_one_plain_process(ranks, case):
    same_batch = "global_batch" not in case and "vocab_size" not in case
    for found in measured(ranks, case):
        assert found["weights"] == 0
        assert max(found[key] for key in ("loss", "norm", "gradients")) < 1e-5, found
        assert (found["batch_id"] == measured(1, CASES[1][0])[0]["batch_id"]) == same_batch


@pytest.mark.parametrize("case", ROUNDED)
def test_16_bit_steps_differ_only_by_rounding(case):
    for found in measured(4, case):
        assert 1e-5 < found["gradients"] < ROUNDED[case]
        assert found["loss"] < ROUNDED[case] / 10


def test_hsdp_cp_on_eight_ranks_is_two_by_two_by_two():
    for found in measured(8, "mesh=hsdp_cp"):
        assert found["views"] == ((2, 4), (4,), (2,))
        assert found["share"] == pytest.approx(1 / 4, abs=0.005)
