"""The processes of a job: their device, their process groups, and ways for them to agree."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.config.schema import RunConfig
from launcher.errors import LauncherError, RunError
from launcher.parallel import tree
from launcher.parallel.allocator import tuned_allocator
from launcher.parallel.device import choose_device
from launcher.parallel.host import allow_more_files
from launcher.parallel.threads import sharing_cores

T = TypeVar("T")

# Ranks wait for each other here while one tokenises or writes; the watchdog is what finds a stuck rank.
_HOST_TIMEOUT = timedelta(days=7)
_JOBS = count()


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    per_node: int
    device: torch.device
    host_group: dist.ProcessGroup  # gloo, for Python objects; the main thread's alone
    store: dist.Store  # emptied by a restart
    lasting_store: dist.Store  # outlives `torchrun --max-restarts`
    patience: float = 1800  # seconds after which a collective gives up

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def use_device(self) -> None:
        """For a new thread, which would otherwise open a context on the first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def new_host_group(self, *, gathers: bool = False) -> dist.ProcessGroup:
        """A gloo group for a background thread, which must share none with the main one. Collective.

        `gathers` says that every rank will talk to rank 0 itself.
        """
        return _new_host_group(gathers)

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank of the world or of `group`. Collective."""
        group = group or self.host_group
        values: list[Any] = [None] * group.size()
        dist.all_gather_object(values, value, group=group)
        return values

    def gather_on_node(self, value: T) -> list[T]:
        """Return the values of the ranks on this rank's node. Collective over the whole world."""
        first = self.rank - self.rank % self.per_node
        return self.gather(value)[first : first + self.per_node]

    def highest(self, number: int) -> int:
        """Of every rank's number. Collective."""
        return int(tree.all_reduce(torch.tensor([number]), self.host_group, torch.maximum))

    def barrier(self) -> None:
        """Through the neighbours that are connected already, where gloo's own would open more sockets."""
        self.highest(0)

    def first(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one. Collective."""
        claim = self.highest(0 if value is None else self.size - self.rank)
        if not claim:
            return None
        box = [value]
        dist.broadcast_object_list(box, src=self.size - claim, group=self.host_group)
        return box[0]

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank; if any meets a LauncherError, all raise the first. Collective."""
        try:
            value = work()
        except LauncherError as error:
            raise self.first(error) or error from None
        failure: LauncherError | None = self.first(None)
        if failure:
            raise failure
        return value

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its value or its LauncherError. Collective."""
        box = [self.together(work if self.is_main else lambda: None)]
        dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]  # type: ignore[return-value]


@contextmanager
def join_world(config: RunConfig) -> Iterator[World]:
    """Join the ranks that torchrun's environment describes; with no such environment, be a world of one."""
    device = choose_device(config.device)
    _spare_sockets()
    patience = 2 * config.timeout + 600  # past the watchdog, which has more to say than a collective
    timeout = timedelta(seconds=patience)
    owner = not dist.is_initialized()
    if not owner:
        lasting, rank, size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()  # type: ignore[union-attr]
    elif "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        lasting, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    else:
        lasting, rank, size = dist.HashStore(), 0, 1

    lasting = dist.PrefixStore(f"job{next(_JOBS)}", lasting)  # a program may train more than once

    # torchrun's store outlives its workers, so the keys of an earlier attempt would mislead this one.
    store = dist.PrefixStore(f"attempt{_agree_on_attempt(lasting, rank, size, patience)}", lasting)
    if owner:
        # Offloaded gradients and Python objects need a CPU backend beside NCCL.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    world = World(rank, size, per_node, device, _new_host_group(), store, lasting, patience)
    with tuned_allocator(device), sharing_cores(world.gather_on_node):
        yield world
    # Not after a failure: tearing a group down can wait for ranks that will never come.
    if owner:
        world.barrier()
        dist.destroy_process_group()


def _spare_sockets() -> None:
    """gloo would connect every pair of ranks in each group, which at 200 ranks is past 1,024 open files."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    allow_more_files()  # rank 0 still hears from every rank when it saves


def _agree_on_attempt(store: dist.Store, rank: int, size: int, patience: float) -> int:
    """A number that no earlier attempt had.

    TORCHELASTIC_RESTART_COUNT will not do: an agent that restarts because another node failed does not
    count it. So each rank draws a ticket, and rank 0 answers the newest ticket of each until all have heard.
    """
    if rank:
        ticket = store.add(f"ticket/{rank}", 1)
        attempt = int(store.get(f"answer/{rank}/{ticket}"))
        store.add(f"heard/{attempt}", 1)
        return attempt
    attempt = store.add("attempts", 1)
    deadline = time.monotonic() + patience
    while store.add(f"heard/{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"Not all {size} ranks started; look at the output of the other nodes.")
        for other in range(1, size):
            store.set(f"answer/{other}/{store.add(f'ticket/{other}', 0)}", str(attempt))
        time.sleep(0.01)
    return attempt


def _new_host_group(gathers: bool = False) -> dist.ProcessGroup:
    """Connects the usual neighbours now. That takes the store, which dies with a killed launcher."""
    group, token = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT), torch.zeros(1)
    everyone = list(torch.zeros(group.size(), 1))
    tree.all_reduce(token, group, torch.add)
    dist.broadcast(token, src=0, group=group)
    dist.all_gather(everyone, token, group=group)
    if gathers:
        dist.gather(token, everyone if group.rank() == 0 else None, dst=0, group=group)
    return group
