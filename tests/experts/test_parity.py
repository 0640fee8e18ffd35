"""With experts spread over ranks, and balanced or not, a step is that of one plain process."""

import pytest

from tests.experts.cases import (
    FAMILIES,
    by_one_process,
    by_transformers,
    configure,
    measure_all,
    with_one_expert_in_use,
)
from tests.ranks import on_ranks

EP_CP = "mesh.ep=2 mesh.cp=2"
PUBLISHED = [
    *(f"{kind} {EP_CP} moe.balance=none" for kind in FAMILIES),
    "qwen3_moe mesh.ep=4 recompute=full moe.balance=none",
    "qwen3_moe mesh.ep=2 mesh.tp=2 moe.balance=none",
    "qwen2_moe mesh.tp=2 moe.balance=none",
    "mixtral mesh=hsdp mesh.ep=2 offload=all recompute=selective moe.balance=none",
]
MESHES = [
    "mesh=fsdp train.micro_batch=1",
    "mesh=fsdp_ep train.micro_batch=1",
    "mesh.ep=2 train.micro_batch=1",
    f"{EP_CP} mesh.cp_method=ulysses recompute=selective",
    "mesh=hsdp mesh.ep=2 offload=all",
    "mesh.tp=2 mesh.cp=2",
    "mesh.tp=2 mesh.ep=2 recompute=full",
    "mesh.pp=2 mesh.ep=2 fsdp.wrap=root",
    "mesh.ep=2 fsdp.reshard_after_forward=true fsdp.accumulate=sharded fsdp.shard_dim=largest",
]
WAYS = ["moe.weight=0.5 model.shared_experts=1", "moe.balance=bias optim=muon"]
BALANCED = [
    *(f"built-in {way} {mesh}" for way in WAYS for mesh in MESHES),
    # Two experts on each rank of `ep` do not go round, so FSDP cuts their rows.
    "built-in model.experts=2 model.active_experts=1 optim=muon mesh.ep=2",
    "built-in model.experts=6 model.expert_dim=11 model.dim=36 model.head_dim=8 optim=muon mesh.ep=2",
    f"qwen3_moe moe.balance=loss moe.weight=0.5 {EP_CP}",
    f"deepseek_v3 {EP_CP}",
]


@pytest.fixture(scope="module")
def found(families):
    jobs = {}
    for case in PUBLISHED:
        jobs[case] = configure(case, families), *by_transformers(families[case.split()[0]])
    for case in BALANCED:
        jobs[case] = (config := configure(case, families)), *by_one_process(config)
    return on_ranks(4, measure_all, jobs)


@pytest.mark.parametrize("case", [*PUBLISHED, *BALANCED])
def test_a_step_equals_one_plain_process(found, case):
    for rank in found:
        errors = rank[case]["errors"]
        assert max(errors.values()) < 1e-5, max(errors.items(), key=lambda item: item[1])


@pytest.mark.parametrize("way", WAYS)
def test_the_imbalance_is_the_same_on_every_mesh_and_each_rank_holds_its_share(found, way):
    assert (
        len({round(rank[f"built-in {way} {mesh}"]["imbalance"], 9) for rank in found for mesh in MESHES}) == 1
    )
    assert [rank[f"built-in {way} mesh=fsdp_ep train.micro_batch=1"]["held"] for rank in found] == [0.25] * 4


def test_a_rank_that_gets_no_token_takes_part():
    assert on_ranks(4, with_one_expert_in_use) == [(4.0, True), (4.0, False), (4.0, False), (4.0, False)]
