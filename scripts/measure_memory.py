"""Print the cases that docs/cluster.md sums up: the memory that `plan` predicts, against real runs on the
CPU.

python -m scripts.measure_memory
"""

import gc
import itertools
import tempfile
from operator import methodcaller
from typing import Any

from tabulate import tabulate
from torch.profiler import profile

from launcher.checkpoint.state import Progress
from launcher.config.hydra.compose import load_config
from launcher.config.parse import schema_keys
from launcher.config.schema import Config
from launcher.parallel.mesh import Mesh
from launcher.parallel.world import World
from launcher.planner.blocks import spec_without_data
from launcher.planner.cluster import Cluster
from launcher.planner.search import Planner
from launcher.train.building import load_weights
from launcher.train.model import shard_model
from launcher.train.step import TrainStep
from launcher.train.teacher import open_teacher
from tests.ranks import on_ranks
from tests.reference import random_rows

BASE = (
    "model.dim=256 model.layers=4 model.heads=8 model.kv_heads=4 model.ffn_dim=704 model.vocab_size=4096 "
    "model.tie_embeddings=false train.seq_len=256 train.global_batch=8 train.micro_batch=2 precision=fp32"
)
SETTINGS = {
    1: [
        "",
        "train.micro_batch=8 recompute=full",
        "model.tie_embeddings=true model.vocab_size=32000 train.global_batch=4",
    ],
    2: [
        "mesh=fsdp",
        "mesh=ddp train.micro_batch=1",
        "precision=bf16 train.micro_batch=4",
        "precision=fp16 recompute=full",
        "recompute=selective train.micro_batch=4",
        "offload=all",
        "optim=muon train.seq_len=32",
        "fsdp.reshard_after_forward=true fsdp.accumulate=sharded",
        "fsdp.wrap=root model.tie_embeddings=true",
        "mesh=fsdp_tp train.micro_batch=4",
        "mesh=fsdp_pp",
        "model.experts=8 model.expert_dim=352",
        "model.experts=8 model.expert_dim=352 mesh.ep=2",
        "model.experts=8 model.expert_dim=352 mesh.ep=2 precision=bf16 recompute=full optim=muon",
        "qwen3_next mesh.ep=2 data.packing=none",
        "qwen3_next mesh.ep=2",
        "falcon_h1 recompute=full data.packing=none",
        "falcon_h1 recompute=full",
        "lfm2 mesh.cp=2",
    ],
    4: [
        "mesh=hsdp fsdp.accumulate=sharded train.micro_batch=1",
        "mesh=fsdp_cp train.seq_len=1024 train.global_batch=2",
        "mesh.cp=4 mesh.cp_method=ulysses train.seq_len=1024 train.global_batch=2",
        "mesh=fsdp_tp precision=bf16 recompute=selective",
        "mesh.cp=2 mesh.tp=2 recompute=full",
        "mesh=fsdp_pp precision=bf16 model.tie_embeddings=true train.micro_batch=1",
        "mesh.pp=2 mesh.tp=2 mesh.pp_schedule=interleaved model.layers=8",
        "model.experts=8 mesh.ep=2 fsdp.reshard_after_forward=true fsdp.accumulate=sharded",
        "model.experts=8 model.expert_dim=352 mesh.ep=2 mesh.tp=2 recompute=selective",
    ],
}

# transformers' hybrids, in the base's sizes. A setting that begins with one's name is of that model.
SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"intermediate_size": 704, "vocab_size": 4096, "pad_token_id": None}
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_next": {
        **{"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 4},
        **{"linear_num_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 352, "shared_expert_intermediate_size": 352},
    },
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32},
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"]},
}
FOLDER = tempfile.TemporaryDirectory()


def configure(setting: str) -> Config:
    kind, _, rest = setting.partition(" ")
    if kind not in HYBRIDS:
        return load_config([*BASE.split(), *setting.split()])
    from transformers import AutoConfig

    AutoConfig.for_model(kind, **SIZES, **HYBRIDS[kind]).save_pretrained(folder := f"{FOLDER.name}/{kind}")
    base = [word for word in BASE.split() if not word.startswith("model.")]
    return load_config([*base, "model=hf", f"model.path={folder}", "model.pretrained=false", *rest.split()])


def measure(world: World, config: Config) -> int:
    """The most bytes of tensors that this rank held while it built the model and took two steps."""
    mesh = Mesh(config.mesh.fit(world.size), world)
    gc.collect()  # or the freeing of an earlier model would count against this one
    with profile(profile_memory=True) as profiler:
        model = shard_model(spec_without_data(config), config, mesh, teacher=open_teacher(config))
        load_weights(model, None)
        step, progress = TrainStep(model, config), Progress()
        rows = random_rows(len(model.batcher.rows), config.train.seq_len, config.model.vocab_size or 4096)
        rows.labels[:] = rows.tokens  # as in pretraining, every token has a label
        if config.data.packing == "none":
            rows.positions[:] = range(config.train.seq_len)
        for _ in range(2):
            step(model.batcher.cut(rows, world.host_group), progress)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=methodcaller("start_ns"))))


def predict(world: World, config: Config) -> int:
    planner = Planner(config, Cluster.like(world.device, world.size), schema_keys())
    return planner.leanest(world.size).memory.peak


def _on_rank(world: World, configs: list[Config]) -> list[tuple[int, int]]:
    found = [max(world.all_gather_object(measure(world, config))) for config in configs]
    return (
        [(predict(world, c), peak) for c, peak in zip(configs, found, strict=True)] if world.is_main else []
    )


def compare(ranks: int, settings: list[str]) -> list[tuple[int, int]]:
    """For each setting, the predicted peak and that of the fullest rank."""
    return on_ranks(ranks, _on_rank, list(map(configure, settings)), device="cpu")[0]


def main() -> None:
    rows = [
        (ranks, f"`{setting}`" if setting else "none", plan / 2**20, real / 2**20, plan / real - 1)
        for ranks, settings in SETTINGS.items()
        for setting, (plan, real) in zip(settings, compare(ranks, settings), strict=True)
    ]
    columns = ("ranks", "overrides", "predicted, MiB", "measured, MiB", "error")
    print(tabulate(rows, columns, tablefmt="github", floatfmt=("", "", ".1f", ".1f", "+.1%")))


if __name__ == "__main__":
    main()
