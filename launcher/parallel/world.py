"""The processes of a job: their device, their process groups, and ways for them to agree."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.common.errors import LauncherError, RunError, first_line
from launcher.common.messages import say, warn
from launcher.config.schema import RunConfig
from launcher.parallel import rendezvous
from launcher.parallel.device import choose_device, sharing_cores, tuned_allocator
from launcher.parallel.host import allow_more_files
from launcher.parallel.rendezvous import INTERFACE_VARIABLE, choose_interface, gloo_listening_on, some

SILENCE = 40.0  # seconds after which a node counts as missing
_BEATS = 20  # heartbeats in that time


T = TypeVar("T")

# Ranks wait for each other here while one tokenises or writes; the watchdog is what finds a stuck rank.
_HOST_TIMEOUT = timedelta(days=7)
_JOBS = count()


@dataclass(frozen=True)
class World:
    """This process's place among the ranks of a job, with collectives for Python values."""

    rank: int
    size: int
    per_node: int
    device: torch.device
    host_group: dist.ProcessGroup  # gloo, for Python objects; only the main thread may use it
    store: dist.Store  # emptied by a restart
    lasting_store: dist.Store  # outlives `torchrun --max-restarts`
    patience: float = 1800  # seconds after which a collective gives up
    node: str = "node 0"  # this rank's, as messages name it
    nodes: int = 1
    leads_node: bool = True  # whether this is the lowest rank of its node

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def use_device(self) -> None:
        """Select this rank's GPU on a new thread, which would otherwise open a context on the first one."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def new_host_group(self, *, gathers: bool = False) -> dist.ProcessGroup:
        """Return a gloo group for a background thread, which must not share the main one's. Collective.

        `gathers` says that every rank will talk to rank 0 directly.
        """
        return _new_host_group(gathers)

    def all_gather_object(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Return every rank's value, on every rank of the world or of `group`. Collective."""
        group = group or self.host_group
        values: list[Any] = [None] * group.size()
        dist.all_gather_object(values, value, group=group)
        return values

    def gather_on_node(self, value: T) -> list[T]:
        """Return the values of the ranks on this rank's node. Collective over the whole world."""
        first = self.rank - self.rank % self.per_node
        return self.all_gather_object(value)[first : first + self.per_node]

    def all_reduce_max(self, number: int) -> int:
        """Return the largest of the ranks' numbers. Collective."""
        return int(all_reduce(torch.tensor([number]), self.host_group, torch.maximum))

    def barrier(self) -> None:
        """Wait for all ranks. It uses connections that exist, where gloo's barrier would open more."""
        self.all_reduce_max(0)

    def first(self, value: T | None) -> T | None:
        """Return the value of the lowest rank whose value is not None. Collective."""
        claim = self.all_reduce_max(0 if value is None else self.size - self.rank)
        if not claim:
            return None
        box = [value]
        dist.broadcast_object_list(box, src=self.size - claim, group=self.host_group)
        return box[0]

    def run_and_sync_errors(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank; if any meets a LauncherError, all raise the first. Collective."""
        try:
            value = work()
        except LauncherError as error:
            raise self.first(error) or error from None
        failure: LauncherError | None = self.first(None)
        if failure:
            raise failure
        return value

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its value or its LauncherError. Collective."""
        box = [self.run_and_sync_errors(work if self.is_main else lambda: None)]
        dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]  # type: ignore[return-value]


@contextmanager
def join_world(config: RunConfig) -> Iterator[World]:
    """Join the ranks that torchrun's environment describes; with no such environment, be a world of one."""
    job = next(_JOBS)  # a program may train more than once
    try:
        device = choose_device(config.device)
    except LauncherError as error:
        rendezvous.decline(job, error)
        raise
    _spare_sockets()
    owner = not dist.is_initialized()
    meeting = rendezvous.meet(job, {"the command": "one run", "the device": device.type}, config.timeout)
    addresses = [member.address for member in meeting.members]
    with gloo_listening_on(choose_interface(meeting.me.address, addresses, len(meeting.nodes))):
        world = _connect(meeting, device, config.timeout, makes_default_group=owner)
        with ExitStack() as stack:
            if world.nodes > 1 and world.leads_node:
                stack.enter_context(Heartbeat(world.store, meeting.nodes, world.node))
            with tuned_allocator(device), sharing_cores(world.gather_on_node):
                yield world
        # Not after a failure: tearing a group down can wait for ranks that will never come.
        if owner:
            world.barrier()
            dist.destroy_process_group()


def _connect(
    meeting: rendezvous.Meeting, device: torch.device, timeout: float, *, makes_default_group: bool
) -> World:
    """Make the process groups of the ranks that have met."""
    me, size, patience = meeting.me, len(meeting.members), rendezvous.collective_timeout(timeout)
    store = dist.PrefixStore(f"attempt{meeting.attempt}", meeting.store)
    if makes_default_group:
        # Offloaded gradients and Python objects need a CPU backend beside NCCL.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=me.rank, world_size=size, timeout=patience)
    return World(
        me.rank,
        size,
        int(os.environ.get("LOCAL_WORLD_SIZE", size)),
        device,
        _first_host_group(meeting, timeout),
        store,
        meeting.store,
        patience.total_seconds(),
        node=me.node,
        nodes=len(meeting.nodes),
        leads_node=me.rank == min(member.rank for member in meeting.members if member.node == me.node),
    )


def _first_host_group(meeting: rendezvous.Meeting, timeout: float) -> dist.ProcessGroup:
    """Make a gloo group, and explain the failure if the nodes can reach the store and not each other."""
    if len(meeting.nodes) == 1:
        return _new_host_group()
    others = rendezvous.some([node for node in meeting.nodes if node != meeting.me.node])
    awaited = (
        f"gloo to connect {meeting.me.node} with {others}. Check that no firewall is between them, "
        f"and name the network interface that they share, as in {INTERFACE_VARIABLE}=eth0"
    )
    try:
        return rendezvous.wait_aloud(_new_host_group, lambda: awaited, timeout)
    except RuntimeError as error:
        raise RunError(f"{first_line(error)}. That came while waiting for {awaited}.") from None


def _spare_sockets() -> None:
    """Make gloo connect on demand. Connecting all pairs of 200 ranks would exceed 1,024 open files."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    allow_more_files()  # rank 0 still hears from every rank when it saves


def _new_host_group(gathers: bool = False) -> dist.ProcessGroup:
    """Return a new gloo group whose usual neighbours are already connected.

    Connecting needs the store, which dies with a killed launcher, so it cannot wait until first use.
    """
    group, token = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT), torch.zeros(1)
    everyone = list(torch.zeros(group.size(), 1))
    all_reduce(token, group, torch.add)
    dist.broadcast(token, src=0, group=group)
    dist.all_gather(everyone, token, group=group)
    if gathers:
        dist.gather(token, everyone if group.rank() == 0 else None, dst=0, group=group)
    return group


def all_reduce(
    values: Tensor, group: dist.ProcessGroup, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Return the ranks' small host tensors, combined by `combine`. Collective.

    The values go up a binomial tree and back down, in log2(ranks) rounds. gloo's all-reduce goes twice round
    a ring, which at 512 ranks is a thousand hops one after another.
    """
    rank, received = group.rank(), torch.empty_like(values)
    parent, children = neighbours(rank, group.size())
    for child in children:
        group.recv([received], child, 0).wait()
        values = combine(values, received)
    if parent is not None:
        group.send([values], parent, 0).wait()
        group.recv([received], parent, 0).wait()
        values = received
    for child in reversed(children):
        group.send([values], child, 0).wait()
    return values


def neighbours(rank: int, ranks: int) -> tuple[int | None, list[int]]:
    """Return a rank's parent in the binomial tree, and its children with the smallest subtree first."""
    span = rank & -rank or ranks  # of this rank's subtree
    children = [rank + 2**bit for bit in range((span - 1).bit_length()) if rank + 2**bit < ranks]
    return (rank - span if rank else None), children


class Heartbeat:
    """Notices a node that has gone silent. A cut cable closes no connection, so nothing else would.

    One process of each node counts up in the store, and watches the counts of the other nodes.
    """

    def __init__(self, store: dist.Store, nodes: Sequence[str], own: str, *, speaks: bool = True) -> None:
        """With `speaks`, it prints who is missing. It never ends the job, since the node may come back."""
        self._store = store.clone()  # type: ignore[attr-defined]
        self._nodes, self._own = nodes, own
        self._heard = dict.fromkeys(nodes, time.monotonic())
        self._done = threading.Event()
        # Two threads, since a request to the store may never return.
        targets = [self._beat, self._announce] if speaks else [self._beat]
        self._threads = [threading.Thread(target=target, name="heartbeat", daemon=True) for target in targets]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(1)

    def missing(self) -> str | None:
        """Return a sentence that names the nodes which have been silent for too long, if there are any."""
        silent = [node for node, heard in self._heard.items() if time.monotonic() - heard > SILENCE]
        if self._own in silent:
            return f"This is {self._own}, which has been cut off from {self._nodes[0]} for {SILENCE:g} s."
        if silent:
            return f"Nothing has been heard for {SILENCE:g} s from {some(silent)}: frozen, dead or cut off."
        return None

    def _beat(self) -> None:
        keys = [f"heartbeat/{node}" for node in self._nodes]
        counts: dict[str, bytes] = {}
        with suppress(RuntimeError):  # the store is gone, which shows as silence
            for key in keys:
                self._store.add(key, 0)
            while not self._done.wait(SILENCE / _BEATS):
                self._store.add(f"heartbeat/{self._own}", 1)
                for node, beat in zip(self._nodes, self._store.multi_get(keys), strict=True):
                    if counts.get(node) != beat:
                        counts[node], self._heard[node] = beat, time.monotonic()

    def _announce(self) -> None:
        seen = said = None
        while not self._done.wait(SILENCE / _BEATS):
            # Twice in a row, since a process that was suspended has heard nothing either.
            before, seen = seen, self.missing()
            if seen == before != said:
                said = seen
                if seen:
                    warn(f"{seen} The job ends if that lasts for run.timeout.")
                else:
                    say("All nodes answer again.")
