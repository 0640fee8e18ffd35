"""What one rank pays in a small world and a large one: its sockets, and the first weights that it draws."""

import argparse
import multiprocessing
import os
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.config.schema import RunConfig
from launcher.launch.processes import import_trainer
from launcher.modeling.init import SeededInit
from launcher.parallel.host import allow_more_files
from launcher.parallel.world import join_world

LLAMA_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256},
    **{"num_attention_heads": 64, "num_key_value_heads": 8},
}


def sockets(ranks: int) -> list[int]:
    """Of each rank, after the host's traffic of a step and a save in the four groups that a run has."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=4 * ranks)
    port, context = listener.getsockname()[1], multiprocessing.get_context("fork")
    counts = context.Array("i", ranks)
    processes = [context.Process(target=_rank, args=(rank, port, counts)) for rank in range(ranks)]
    for process in processes:
        process.start()
    # After the forks, since it starts a thread.
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for process in processes:
        process.join()
    del store
    return list(counts)


def _rank(rank: int, port: int, counts: Any) -> None:
    place = {"RANK": rank, "WORLD_SIZE": len(counts), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update(
        {name: str(value) for name, value in place.items()}, TORCHELASTIC_USE_AGENT_STORE="True"
    )
    before = _open_sockets()
    with join_world(RunConfig(device="cpu")) as world:
        _, writers = world.new_host_group(), world.new_host_group(gathers=True)
        dist.all_reduce(torch.zeros(1))
        world.run_on_rank0(int)
        dist.scatter_object_list([None], [None] * world.size, group=writers)  # as DCP sends its plans
        world.barrier()
        counts[rank] = _open_sockets() - before


def _open_sockets() -> int:
    return sum(file.is_socket() for file in Path("/proc/self/fd").iterdir())


def drawn_values(worlds: list[int]) -> tuple[int, list[int]]:
    """Those of transformers' Llama at 70B, and the most that one rank draws in each world."""
    from transformers import AutoConfig, AutoModelForCausalLM

    init = SeededInit(lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **LLAMA_70B)), 0)
    sizes = [sum(init.network.get_parameter(name).numel() for name in group) for group in init.groups]
    return sum(sizes), [max(sum(sizes[rank::ranks]) for rank in range(ranks)) for ranks in worlds]


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.measure_scale", description=__doc__)
    parser.add_argument("processes", nargs="*", type=int, default=[8, 64], help="whose sockets are counted")
    processes, worlds = parser.parse_args().processes, [8, 512]
    allow_more_files()
    import_trainer()
    for ranks in processes:
        first, *others = sockets(ranks)
        print(f"{ranks} ranks: rank 0 holds {first} sockets, and any other at most {max(others)}", flush=True)
    whole, most = drawn_values(worlds)
    for ranks, values in zip(worlds, most, strict=True):
        print(f"{ranks} ranks: a rank draws at most {values:,} of {whole:,} first values")


if __name__ == "__main__":
    main()
