"""Print the memory that `plan` predicts for compiled runs, beside what they allocate on simulated GPUs.

python -m tests.gpu.planned_memory
"""

import gc
from unittest import mock

import torch
from tabulate import tabulate

from launcher.checkpoint.state import Progress
from launcher.config.hydra.compose import load_config
from launcher.kernels import loss as loss
from launcher.parallel.mesh import Mesh
from launcher.planner.auto import estimate_here
from launcher.planner.blocks import spec_without_data
from launcher.train.model import shard_model
from launcher.train.step import TrainStep
from tests.ranks import on_ranks
from tests.reference import random_rows

# Llama 3.2 1B on sequences of 4,096 tokens. With each width and length cut by 8, every large tensor is 1/64.
SCALED_LLAMA = (
    "model=llama3_1b model.dim=256 model.heads=4 model.kv_heads=1 model.ffn_dim=1024 model.vocab_size=16032 "
    "train.seq_len=512 train.global_batch=4 train.micro_batch=2 precision=bf16 train.compile=true"
)
SHORT = "model.layers=4 model.kv_heads=2 model.vocab_size=1024"
CASES = {
    1: [
        "",
        "train.global_batch=2",
        "recompute=selective",
        "recompute=full",
        "recompute=selective offload=activations",
        "lora.rank=4",
    ],
    2: [
        f"{SHORT} train.global_batch=8 fsdp.reshard_after_forward=true fsdp.accumulate=sharded",
        f"{SHORT} mesh=fsdp_cp",
        f"{SHORT} mesh=fsdp_tp",
        f"{SHORT} mesh=fsdp_tp recompute=selective",
    ],
}


def measure(world, config):
    """Return the peak of this rank's device over building the model and two steps on packed sequences."""
    from tests.simulated_gpu.memory import allocating_as_inductor, measuring

    torch.compiler.reset()
    gc.collect()
    with measuring() as usage:
        model = shard_model(spec_without_data(config), config, Mesh(config.mesh.fit(world.size), world))
        step, progress = TrainStep(model, config), Progress()
        rows = random_rows(len(model.batcher.rows), config.train.seq_len, config.model.vocab_size)
        rows.labels[:] = rows.tokens  # as in pretraining, every token has a label
        with allocating_as_inductor():
            for _ in range(2):
                step(model.batcher.cut(rows, world.host_group), progress)
    return usage.peak


def _on_rank(world, configs):
    with mock.patch.dict(loss._LOGITS_AT_ONCE, cuda=loss._LOGITS_AT_ONCE["cuda"] // 64):
        return [
            (estimate_here(config, world.size).device_bytes, world.all_reduce_max(measure(world, config)))
            for config in configs
        ]


def compare(ranks, cases):
    """Return, for each case, the predicted peak and that of the fullest rank."""
    configs = [load_config([*SCALED_LLAMA.split(), *case.split()]) for case in cases]
    return on_ranks(ranks, _on_rank, configs, device="simulated")[0]


def main():
    from tests.gpu import planned_memory  # the ranks cannot import `__main__`

    rows = [
        (ranks, case or "none", plan / 2**20, real / 2**20, plan / real - 1)
        for ranks, cases in CASES.items()
        for case, (plan, real) in zip(cases, planned_memory.compare(ranks, cases), strict=True)
    ]
    columns = ("ranks", "overrides", "predicted, MiB", "allocated, MiB", "error")
    print(tabulate(rows, columns, floatfmt=("", "", ".1f", ".1f", "+.1%")))


if __name__ == "__main__":
    main()
