import json
import re

import pytest
import torch

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import RunError, UsageError
from launcher.config.hydra.compose import load_config
from launcher.config.mesh import MeshShape
from launcher.planner.auto import best_mesh
from launcher.planner.cluster import GIB, Cluster
from tests.cli.support import store
from tests.forked import run_forked
from tests.parallel.cases import BASE, measure_all
from tests.ranks import on_ranks
from tests.support import QUICK, result

LLAMA = ["model=llama3_8b", "train.seq_len=8192", "train.global_batch=64", "plan.device=h100"]
SMALL_LLAMA = [*LLAMA, "model=llama3_1b", "model.layers=2", "train.seq_len=4096"]
AS_CONFIGURED = [
    *("recompute=none", "offload=none", "train.micro_batch=1"),
    *("fsdp.reshard_after_forward=false", "fsdp.accumulate=whole"),
]
BUDGET = 0.9 * 79 * GIB


@pytest.fixture
def plan(tmp_path):
    def entries(*overrides):
        SUBCOMMANDS["plan"]("plan", [*overrides, f"plan.json={tmp_path}/plan.json"])
        return json.loads((tmp_path / "plan.json").read_text())

    return entries


def test_entries_fit_come_best_first_and_compose_to_what_they_say(plan, capsys):
    entries = plan(*LLAMA, "plan.world=16", "mesh.tp=1", "mesh.cp=1")
    assert len(entries) == 10 and "estimate" in capsys.readouterr().out
    roomy = [entry["estimated_step_seconds"] for entry in entries if entry["headroom_bytes"] > 0.2 * BUDGET]
    assert len(roomy) > 3 and roomy == sorted(roomy)
    for entry in entries:
        config = load_config(entry["overrides"])
        assert config.model.layers == 32 and config.mesh.fit(16).record() == entry["mesh"]
        assert sum(entry["memory_bytes"].values()) + entry["host_memory_bytes"] > 16 * 8.03e9 / 16
        assert sum(entry["memory_bytes"].values()) == entry["peak_memory_bytes"] <= BUDGET


def test_the_trainer_accepts_every_entry(plan):
    entries = plan(
        *BASE, "train.global_batch=2", "recompute=none", "plan.device=cpu", "plan.world=4", "plan.top=100"
    )
    # Of the 15 meshes, two KV heads rule out tp=4, and two layers pp=4.
    assert len(entries) == 13
    configs = {str(entry["mesh"]): load_config(entry["overrides"]) for entry in entries}
    for found in on_ranks(4, measure_all, configs):
        assert max(case["gradients"] for case in found.values()) < 1e-4


def test_lora_may_take_any_mesh(plan):
    entries = plan("lora.rank=4", "plan.world=4", "plan.device=h100")
    assert max(load_config(entry["overrides"]).mesh.pp for entry in entries) > 1


def test_what_a_recipe_or_the_command_line_fixes_is_kept(plan):
    entries = plan("recipe=llama3_70b", "model.layers=4", "offload=none", "plan.device=h100", "plan.world=64")
    assert [entry["mesh"] for entry in entries] == [MeshShape(shard=8, tp=8).record()]
    assert {"recompute=selective", "train.micro_batch=1"} <= set(entries[0]["overrides"])


def test_a_preset_keeps_its_techniques_and_leaves_their_degrees_open(plan):
    entries = plan("mesh=fsdp_cp", "recompute=full", "plan.device=cpu", "plan.world=8")
    assert sorted((entry["mesh"]["shard"], entry["mesh"]["cp"]) for entry in entries) == [(2, 4), (4, 2)]


def test_weights_stay_whole_where_there_is_room_and_it_saves_traffic(plan):
    fixed = [*LLAMA, "mesh=fsdp", "recompute=full", "offload=none", "train.micro_batch=1", "plan.world=16"]
    (whole,), (sharded,) = plan(*fixed), plan(*fixed, "plan.memory_gib=24")
    assert "fsdp.accumulate=whole" in whole["overrides"] and "fsdp.accumulate=sharded" in sharded["overrides"]
    assert whole["bytes_sent_between_nodes"] < sharded["bytes_sent_between_nodes"] / 4


def test_traffic_of_hsdp_is_that_of_its_collectives(plan):
    fixed = ["mesh=hsdp", "mesh.shard=8", "train.global_batch=16", "recompute=full", "offload=none"]
    (entry,) = plan(*LLAMA, *fixed, "plan.world=16", "fsdp.reshard_after_forward=false")
    size = 8_030_261_248
    assert entry["bytes_sent_inside_nodes"] == size * (2 + 4) * 7 / 8
    assert entry["bytes_sent_between_nodes"] == size * 4 / 8


def test_when_nothing_fits_the_smallest_world_is_named(plan):
    fixed = [*LLAMA, "mesh=fsdp", "recompute=full", "offload=none", "plan.memory_gib=24"]
    with pytest.raises(RunError, match="Nothing fits a world of 2") as refusal:
        plan(*fixed, "plan.world=2")
    smallest = int(re.search(r"plan.world=(\d+)", str(refusal.value))[1])
    assert plan(*fixed, f"plan.world={smallest}")
    with pytest.raises(RunError, match="Nothing fits"):
        plan(*fixed, f"plan.world={smallest - (8 if smallest > 8 else 1)}")


def test_a_layout_that_fills_its_devices_gives_way_to_a_slightly_slower_one(plan):
    fixed = [*SMALL_LLAMA, "mesh=auto", "mesh.tp=1", "mesh.cp=1", "mesh.pp=1", "plan.world=8", *AS_CONFIGURED]
    fixed += ["fsdp.reshard_after_forward=true", "fsdp.accumulate=sharded"]  # so that replicas save traffic
    quickest = plan(*fixed)[0]
    fixed.append(f"plan.memory_gib={1.01 * quickest['peak_memory_bytes'] / 0.9 / GIB}")
    entries = plan(*fixed)
    (tight,) = [entry for entry in entries if entry["mesh"] == quickest["mesh"]]
    assert entries[0]["estimated_step_seconds"] > tight["estimated_step_seconds"]
    assert entries[0]["headroom_bytes"] > 5 * tight["headroom_bytes"] > 0
    config = load_config(fixed)
    cluster = Cluster.from_plan(config.plan, 8, torch.device("cpu"))
    assert best_mesh(config, cluster, 8).record() == entries[0]["mesh"]


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("train.micro_batch=8 plan.memory_gib=11", "train.micro_batch=1"),
        ("plan.host_memory_gib=1", "checkpointing.mode=sync"),
        ("mesh=fsdp plan.memory_gib=5.5", "fsdp.reshard_after_forward=true fsdp.accumulate=sharded"),
        ("mesh=fsdp train.seq_len=65536 plan.memory_gib=14", "recompute.mode=selective"),
        ("plan.memory_gib=6", r"mesh.replicate=\d mesh.shard=\d"),
    ],
)
def test_when_nothing_fits_the_cheapest_change_comes_first_and_works(plan, overrides, advice):
    fixed = [*SMALL_LLAMA, "mesh=ddp", "plan.world=8", *AS_CONFIGURED, *overrides.split()]
    with pytest.raises(RunError, match=f"It fits these devices with {advice}, in") as refusal:
        plan(*fixed)
    assert plan(*fixed, *re.search("devices with ([^,]*),", str(refusal.value))[1].split())


def test_a_smaller_micro_batch_is_advised_where_only_offload_makes_a_run_fit(plan, capsys):
    fixed = [*SMALL_LLAMA, "mesh=fsdp", "recompute=none", "train.micro_batch=8", "plan.memory_gib=9"]
    assert "offload=none" not in plan(*fixed, "plan.world=8")[0]["overrides"]
    assert re.search("quicker with train.micro_batch=[124],", capsys.readouterr().out)


def test_host_memory_holds_the_copy_that_an_asynchronous_save_makes(plan):
    fixed = [*SMALL_LLAMA, "mesh=fsdp", "plan.world=4", "recompute=full", "train.micro_batch=1"]
    (usual,), (waiting,) = (
        plan(*fixed, "offload=none", f"checkpointing={mode}") for mode in ("async", "sync")
    )
    (offloaded,) = plan(*fixed, "offload=cpu")
    shard = usual["memory_bytes"]["optimizer"] / 2  # of the weights, in bytes
    assert 3 * shard <= usual["host_memory_bytes"] < 1.07 * 3 * shard and waiting["host_memory_bytes"] == 0
    parts = offloaded["host_memory_parts"]
    assert parts["checkpoint"] == 3 * shard and 4 * shard <= parts["offload"] < 4.1 * shard
    assert offloaded["host_memory_bytes"] == sum(parts.values())


def test_adamw_keeps_two_moments_and_muon_one_for_the_blocks_matrices(plan):
    fixed = [*SMALL_LLAMA, "mesh=fsdp", "plan.world=4", *AS_CONFIGURED]
    adamw, muon = (
        plan(*fixed, f"optim={name}")[0]["memory_bytes"]["optimizer"] for name in ("adamw", "muon")
    )
    matrices, others = 2 * 60_817_408, 128_256 * 2048 + 5 * 2048
    assert (adamw, muon) == (8 * (matrices + others) / 4, (4 * matrices + 8 * others) / 4)


def test_throughput_mfu_and_gpu_hours_follow_from_the_step_time(plan, capsys):
    fixed = [*SMALL_LLAMA, "mesh=fsdp", "plan.world=8", *AS_CONFIGURED]
    (entry,) = plan(*fixed, "train.steps=1000")
    seconds, rate = entry["estimated_step_seconds"], entry["estimated_tokens_per_s"]
    assert rate == pytest.approx(64 * 4096 / seconds)
    assert entry["estimated_gpu_hours"] == pytest.approx(1000 * seconds * 8 / 3600)
    flops = 6 * (2 * 60_817_408 + 128_256 * 2048) + 6 * 2 * 2048 * 4097  # a token's: matmuls, and attention
    assert entry["estimated_mfu"] == pytest.approx(rate * flops / (8 * 989e12))
    assert f"~{entry['estimated_mfu']:.0%}" in capsys.readouterr().out
    (by_tokens,), (by_epochs,) = plan(*fixed, "train.tokens=3600"), plan(*fixed, "train.epochs=2")
    assert by_tokens["estimated_gpu_hours"] == pytest.approx(8 / rate)
    assert by_epochs["estimated_gpu_hours"] is None and "per 1B tokens" in capsys.readouterr().out


def test_the_reference_pass_of_dpo_adds_a_forward_pass_to_the_time_and_the_traffic(plan):
    fixed = [*SMALL_LLAMA, "objective=dpo", "mesh=fsdp", "plan.world=8", *AS_CONFIGURED]
    (dpo,), (simpo,) = plan(*fixed), plan(*fixed, "objective.loss=simpo")  # which has no reference
    assert dpo["estimated_step_seconds"] / simpo["estimated_step_seconds"] == pytest.approx(4 / 3, rel=0.02)
    assert dpo["estimated_mfu"] == pytest.approx(simpo["estimated_mfu"], rel=0.02)
    # The weights are gathered in bf16 once more. The gradients are reduced in fp32.
    assert dpo["bytes_sent_inside_nodes"] / simpo["bytes_sent_inside_nodes"] == pytest.approx(8 / 6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("plan.device=h1000", "h100"),
        ("plan.device=v100 precision=bf16", "V100 has no bf16"),
        ("plan.world=8 mesh.cp=3", "mesh.cp=3 does not divide 8"),
        ("plan.world=8 mesh.tp=4", "does not divide the model's 2 KV heads"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(plan, overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(*overrides.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        ("recipe=llama3_8b plan.world=64", "63 of 64"),
        ("recipe=llama3_70b plan.world=512", "511 of 512"),
        ("recipe=llama3_70b plan.world=512 mesh.pp=2 mesh.cp=2 train.global_batch=32", "255, 511 of 512"),
    ],
)
def test_the_cluster_recipes_take_a_step_on_fake_ranks(overrides, ranks):
    options = ["model.layers=2", "plan.device=h100", "plan.top=1", "plan.dry_run=true"]
    assert f"ran on fake ranks {ranks}" in run_forked("plan", *overrides.split(), *options)


def test_auto_splits_rows_that_no_device_holds_and_refuses_when_nothing_does():
    config = load_config([*LLAMA, "mesh=auto", "mesh.tp=1", "train.seq_len=65536", "recompute=selective"])
    cluster = Cluster.from_plan(config.plan, None, torch.device("cpu"))
    assert best_mesh(config, cluster, 16).cp > 1
    with pytest.raises(UsageError, match="mesh=auto finds no mesh that fits"):
        best_mesh(config, cluster, 2)


def test_auto_says_what_it_chose_and_chooses_again_on_another_world(corpus, tmp_path, no_gpus):
    first = ["mesh=auto", "mesh.tp=1", "run.nproc=2", "train.stop_at=2", f"run.dir={tmp_path}"]
    assert "on 2 cpu ranks, chosen by mesh=auto" in run_forked(*QUICK, *corpus, *first)
    assert MeshShape(**result(tmp_path)["mesh"]).size == 2
    assert "on 3 cpu ranks, chosen by mesh=auto" in run_forked(f"resume={tmp_path}", "run.nproc=3")
    assert MeshShape(**result(tmp_path)["mesh"]).size == 3 and result(tmp_path)["status"] == "completed"


def test_a_stored_config_does_not_choose_the_file_that_plan_writes(tmp_path):
    resume = store(tmp_path / "run", *QUICK, f"plan.json={tmp_path}/precious")
    SUBCOMMANDS["plan"]("plan", [resume, "plan.device=h100", "plan.world=1"])
    assert not (tmp_path / "precious").exists()
