"""Count what decides a GPU's speed, on simulated GPUs: launches, bytes, host waits and collectives."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate

from launcher.checkpoint.state import Progress
from launcher.config.hydra.compose import load_config
from launcher.config.schema import Config
from launcher.data.sequences import Sequences
from launcher.kernels.attention.choice import choose_kernel
from launcher.launch.ranks import on_ranks
from launcher.modeling.build import build_spec
from launcher.parallel import ring
from launcher.parallel.context import Layout
from launcher.parallel.host import tune_host
from launcher.parallel.mesh import Mesh, local
from launcher.parallel.world import World, join_world
from launcher.train.model import shard_model
from launcher.train.step import TrainStep
from tests.simulated_gpu.device import Trace, note, tracing

TOKENS = 8192  # of a rank
LLAMA_8B, GEMMA_2_9B, GEMMA_3_12B = (32, 8, 128), (16, 8, 256), (16, 8, 256)  # heads, KV heads, their size
LAYERS, EAGER, EXPERTS = 2, "train.compile=false", "model.experts=8"
# What is counted in a step depends on the layers' structure and not on their size, so they are narrow.
STEP = [
    f"model.layers={LAYERS}",
    "model.dim=64",
    "model.ffn_dim=256",
    "model.vocab_size=128",
    "train.seq_len=32",
]


class Alone(ring.Ring):
    """One rank of a ring whose other ranks are not there."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def exchange(self, sent: torch.Tensor, received: torch.Tensor, shift: int) -> Any:
        note("exchange", launches=bool(len(sent) or len(received)), sent=sent.nbytes)
        return lambda: None


def attention(
    shape: tuple[int, int, int], document: int, cp: int = 1, rank: int = 0, **options: Any
) -> Trace:
    """Both passes of one layer's attention, in a row of documents of that length."""
    heads, kv_heads, dim = shape
    q, k, v = (
        torch.zeros(1, TOKENS, count, dim, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    positions = torch.arange(cp * TOKENS)[None] % document
    layout = Layout(positions, positions == 0)
    choose_kernel(
        q[0], k[0], dim**-0.5, options.get("window"), options.get("softcap")
    )  # its trial needs values
    with mock.patch.object(ring, "Ring", lambda group: Alone(rank, cp)):
        for _ in range(2):  # the second layer finds the first one's masks on the device
            with tracing(values=False) as trace:
                torch.autograd.grad(layout.attend(q, k, v, **options), (q, k, v), q)
    return trace


def attention_counts() -> dict[str, float]:
    launches = {
        "capped scores (Gemma 2 9B)": attention(GEMMA_2_9B, 3000, window=4096, softcap=50.0),
        "heads of 256 (Gemma 3 12B)": attention(GEMMA_3_12B, 3000, window=1024),
        "a window of 4,096 under the ring (8B, cp=8)": attention(LLAMA_8B, 8 * TOKENS, 8, 1, window=4096),
    }

    def most_sent(document: int) -> int:
        return round(max(attention(LLAMA_8B, document, 8, rank).sent for rank in range(8)) / 1e6)

    return {
        **{f"launches in a layer's attention: {name}": trace.launches for name, trace in launches.items()},
        "MB that the ring sends, a layer: documents of 1,000": most_sent(1000),
        "MB that the ring sends, a layer: one document": most_sent(8 * TOKENS),
    }


_mesh = cache(Mesh)  # DTensor takes equal meshes for one, and would mix their groups


def step(world: World, overrides: str) -> list[str]:
    """The events of a step of one micro-batch, with "backward" and "updated" where those end. Collective."""
    config = load_config([*STEP, *overrides.split(), "train.global_batch=2"])
    torch.compiler.reset()
    model = shard_model(build_spec(config, 0), config, _mesh(config.mesh.fit(world.size), world))
    for parameter in model.parameters.values():
        local(parameter).zero_()
    ones = np.ones((len(model.batcher.rows), config.train.seq_len), dtype=np.int64)
    batch = model.batcher.cut(Sequences(ones, ones, ones.cumsum(1) - 1), world.host_group)
    train_step = TrainStep(model, config)

    def noting(owner: Any, method: str, event: str) -> None:
        real = getattr(owner, method)
        setattr(owner, method, lambda *args, **options: (real(*args, **options), note(event))[0])

    noting(model, "forward_backward", "backward")
    noting(train_step.optimizer, "step", "updated")
    train_step(batch, Progress())  # which compiles, and tries the attention kernel
    with tracing() as trace:
        train_step(batch, Progress())
    return trace.events


def count(events: Sequence[str], *beginnings: str) -> int:
    return sum(event.startswith(beginnings) for event in events)


def waits(events: list[str]) -> int:
    return count(events[events.index("backward") : events.index("updated")], "wait")


def tp_collectives(events: list[str]) -> int:
    """With mesh.tp as large as the world, FSDP sends nothing."""
    return count(events, "all-gather", "reduce-scatter")


def step_counts(world: World) -> dict[str, float]:
    """On two ranks. Collective."""
    default, muon, fp8 = (
        step(world, words) for words in ("", f"{EAGER} optim=muon precision=fp16", f"{EAGER} precision=fp8")
    )
    tp, selective = (step(world, f"{EAGER} mesh=fsdp_tp recompute={mode}") for mode in ("none", "selective"))
    compiled = step(world, "mesh=fsdp_tp recompute=selective")
    of_the_head = 3
    per_layer = {
        "products of a layer, in both passes": count(default, "matmul") - of_the_head,
        "TP collectives that selective recomputation repeats, a layer": tp_collectives(selective)
        - tp_collectives(tp),
        "the same, compiled": tp_collectives(compiled) - tp_collectives(tp),
        "of a compiled layer's 8 TP collectives, those that overlap a product": count(compiled, "overlapped"),
    }
    return {
        "host waits in a step": count(default, "wait"),
        "host waits between the backward pass and the update": waits(default),
        "the same, with Muon in fp16": waits(muon),
        "all-reduces that fp8 adds to a step": count(fp8, "all-reduce") - count(default, "all-reduce"),
        **{name: total / LAYERS for name, total in per_layer.items()},
        "compiled graphs in a step, by default: two a layer, and the loss": count(default, "compiled"),
        "the same, under TP": count(compiled, "compiled"),
    }


def expert_counts(world: World) -> dict[str, float]:
    """On two ranks. Collective."""
    dense, alone, spread = (step(world, words) for words in ("", EXPERTS, f"{EXPERTS} mesh.ep=2"))
    return {
        "host waits that experts add, a layer": (count(alone, "wait") - count(dense, "wait")) / LAYERS,
        "the same, with mesh.ep": (count(spread, "wait") - count(dense, "wait")) / LAYERS,
        "compiled graphs in a step with experts": count(alone, "compiled"),
        "the same, with mesh.ep=2": count(spread, "compiled"),
    }


def all_counts(world: World) -> dict[str, float]:
    """On rank 0 of two. Collective."""
    tune_host()
    counts = step_counts(world) | expert_counts(world)
    return attention_counts() | counts if world.is_main else {}


def on_each_rank(config: Config) -> dict[str, float]:
    with join_world(config.run) as world:
        return all_counts(world)


if __name__ == "__main__":
    counts = on_ranks(on_each_rank, load_config(["run.nproc=2"]))
    print(tabulate(counts.items(), ["on a simulated H100", "count"], "github"))
