"""The start of a job: the ranks meet at a store, report any node that is missing, and choose a network."""

import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import TypeVar

import psutil
import torch.distributed as dist

from launcher.common.errors import LauncherError, RunError, UsageError, first_line
from launcher.common.messages import say
from launcher.common.redaction import redact

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


T = TypeVar("T")

# In seconds.
FIRST_NOTICE = 20.0
SHORTEST_PATIENCE = 60.0  # even where run.timeout is less, since importing torch can take this long
_FAREWELL = 25.0  # for which a node that must stop tries to tell the others
_MOST_NAMED = 8  # nodes or differences in one message

_attended = threading.Event()


@dataclass(frozen=True)
class Member:
    """What a rank tells the others about itself."""

    rank: int
    node: str  # as messages name it
    address: str  # from which it reached the store; empty if that is unknown
    facts: Mapping[str, str]  # that all ranks must share


@dataclass(frozen=True)
class Meeting:
    """The result of a rendezvous: the store, and the ranks that came."""

    store: dist.Store  # for this job; it may hold the keys of earlier attempts
    attempt: int  # a number that no earlier attempt had
    me: Member
    members: Sequence[Member]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(member.node for member in self.members))


def meet(job: int, facts: Mapping[str, str], timeout: float, *, one_per_node: bool = False) -> Meeting:
    """Wait for all ranks, or for the first of each node. `job` counts this process's earlier meetings."""
    _attended.set()
    roll_call = _RollCall(job, facts, timeout, one_per_node=one_per_node)
    try:
        return wait_aloud(roll_call.attend, lambda: roll_call.awaited, timeout)
    finally:
        roll_call.cancelled.set()


def decline(job: int, error: BaseException) -> None:
    """Tell the other nodes that this one will not start, so that they do not wait for it."""
    _attended.set()
    if not _is_launched() or os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ["WORLD_SIZE"]:
        return
    roll_call = _RollCall(job, {}, _FAREWELL)
    cause = str(error) if isinstance(error, LauncherError) else first_line(error)
    message = redact(f"The job cannot start, because {roll_call.node} stopped with this error: {cause}")
    wait([in_background(partial(roll_call.decline, message))], _FAREWELL)
    roll_call.cancelled.set()


def has_attended() -> bool:
    """Return True if this process has joined or declined a rendezvous."""
    return _attended.is_set()


def wait_aloud(work: Callable[[], T], awaited: Callable[[], str], timeout: float) -> T:
    """Return the result of `work`, and print what it is waiting for while it takes long.

    It runs on a thread, since a blocked socket could not be interrupted.
    """
    future, began = in_background(work), time.monotonic()
    patience, notice = max(timeout, SHORTEST_PATIENCE), FIRST_NOTICE
    while not wait([future], 0.2).done:
        waited = time.monotonic() - began
        if waited > patience:
            raise RunError(
                f"Gave up after waiting {patience:g} s for {awaited()}. "
                "If the nodes are only slow to start, raise run.timeout."
            )
        if waited > notice:
            say(f"Still waiting, for up to {patience - waited:.0f} s more, for {awaited()}.")
            notice *= 2
    return future.result()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. An executor's threads would keep a stuck process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rendezvous", daemon=True).start()
    return future


def some(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    shown = separator.join(items[:_MOST_NAMED])
    if len(items) > _MOST_NAMED:
        return f"{shown}{separator}and {len(items) - _MOST_NAMED} more"
    return shown


class _RollCall:
    """One rank's part of a rendezvous.

    torchrun's store outlives its workers, so the keys of an earlier attempt must not mislead a new one.
    TORCHELASTIC_RESTART_COUNT does not tell attempts apart, because an agent that restarts after another
    node's failure does not count that. So each rank draws a ticket, and rank 0 answers its newest ticket with
    the number of the attempt.
    """

    store: dist.Store

    def __init__(
        self, job: int, facts: Mapping[str, str], timeout: float, *, one_per_node: bool = False
    ) -> None:
        self.job, self.facts, self.timeout = job, facts, timeout
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif _is_launched():
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.expected = range(0, self.size, self.per_node if one_per_node else 1)
        self.node = f"node {socket.gethostname()}"
        if number := os.environ.get("GROUP_RANK"):
            self.node = f"node {number} ({socket.gethostname()})"
        self.awaited = "the other ranks"
        self.began, self.cancelled = time.monotonic(), threading.Event()

    def attend(self) -> Meeting:
        try:
            me = Member(self.rank, self.node, self._connect(), self.facts)
            attempt, members = self._follow(me) if self.rank else self._lead(me)
        except dist.DistError:
            raise RunError(
                f"Lost the connection to the first node while waiting for {self.awaited}."
            ) from None
        return Meeting(self.store, attempt, me, members)

    def decline(self, message: str) -> None:
        address = self._connect()
        if self.rank:
            self.store.set(f"declined/{self.rank}/{self.store.add(f'ticket/{self.rank}', 1)}", message)
            self.store.check(["attempts"])  # `set` does not wait until the store has the value
        else:
            self._lead(Member(0, self.node, address, {}), RunError(message))

    def _connect(self) -> str:
        """Open the store, and return the address from which this rank reaches it."""
        address = ""
        if dist.is_initialized():
            store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        elif not _is_launched():
            store = dist.HashStore()
        else:
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                is_one_node = self.per_node == self.size
                host = LOOPBACK if is_one_node else host
                if self.rank == 0:
                    _serve(port, on_loopback=is_one_node)
            address = self._reach(host, port)
            store = dist.TCPStore(host, port, timeout=collective_timeout(self.timeout))
        self.store = dist.PrefixStore(f"job{self.job}", store)
        return address

    def _reach(self, host: str, port: int) -> str:
        """Wait until the store accepts a connection. torch's own retries would fill the log with traces."""
        self.awaited = first = f"the first node, which does not answer at {host}:{port}"
        while True:
            try:
                with socket.create_connection((host, port), timeout=10) as probe:
                    return probe.getsockname()[0]
            except socket.gaierror:
                self.awaited = f"{first} (this node cannot resolve that name)"
            except OSError as error:
                self.awaited = f"{first} ({error.strerror or error})"
                if self.per_node < self.size and is_loopback(host):
                    self.awaited += (
                        f". Here {host} is a loopback address; on separate machines, give the first "
                        "node's network address in MASTER_ADDR, or torchrun's --master-addr or --local-addr"
                    )
            self._pause()

    def _follow(self, me: Member) -> tuple[int, list[Member]]:
        """Announce this rank to rank 0, and return the attempt's number and the members."""
        store, self.awaited = self.store, self._describe([0])
        answer = f"answer/{self.rank}/{store.add(f'ticket/{self.rank}', 1)}"
        while not store.check([answer]):
            self._pause()
        attempt = int(store.get(answer))
        store.set(f"member/{attempt}/{self.rank}", json.dumps(asdict(me)))
        while not store.check([f"outcome/{attempt}"]):
            self.awaited = store.get(f"awaited/{attempt}").decode()
            self._pause()
        outcome = json.loads(store.get(f"outcome/{attempt}"))
        store.add(f"informed/{attempt}", 1)
        if "error" in outcome:
            raise (UsageError if outcome["is_usage"] else RunError)(outcome["error"])
        return attempt, [Member(**member) for member in outcome["members"]]

    def _lead(self, me: Member, failure: LauncherError | None = None) -> tuple[int, list[Member]]:
        """Wait on rank 0 for all members, and tell them the outcome.

        After a failure it stays for a while, since the store may end with this rank.
        """
        store, attempt = self.store, self.store.add("attempts", 1)
        members, missing = {0: me}, set(self.expected[1:])
        leaving_at = None
        while True:
            self.awaited = self._describe(missing)
            store.set(f"awaited/{attempt}", self.awaited)
            declined = self._call_names(attempt, members, missing)
            failure = failure or declined or _disagreement(me, members.values())
            if failure and leaving_at is None:
                outcome = {"error": str(failure), "is_usage": isinstance(failure, UsageError)}
                store.set(f"outcome/{attempt}", json.dumps(outcome))
                leaving_at = time.monotonic() + _FAREWELL
                missing -= set(range(self.per_node))  # its own node's ranks end with this one
            if not missing or (leaving_at and time.monotonic() > leaving_at):
                break
            self._pause()
        if failure:
            deadline = time.monotonic() + 3
            while store.add(f"informed/{attempt}", 0) < len(members) - 1 and time.monotonic() < deadline:
                self._pause()
            raise failure
        ordered = [members[rank] for rank in self.expected]
        listed = [asdict(replace(member, facts={})) for member in ordered]
        store.set(f"outcome/{attempt}", json.dumps({"members": listed}))
        return attempt, ordered

    def _call_names(self, attempt: int, members: dict[int, Member], missing: set[int]) -> RunError | None:
        """Move ranks that have come from `missing` to `members`. Return the error of one that declined."""
        store, failure = self.store, None
        for rank in sorted(missing):
            ticket = store.add(f"ticket/{rank}", 0)
            if store.check([f"member/{attempt}/{rank}"]):
                members[rank] = Member(**json.loads(store.get(f"member/{attempt}/{rank}")))
                missing.discard(rank)
            elif store.check([key := f"declined/{rank}/{ticket}"]):
                failure = failure or RunError(store.get(key).decode())
                store.delete_key(key)  # the next attempt may go better
                first = rank - rank % self.per_node
                missing.difference_update(range(first, first + self.per_node))
            elif ticket:
                store.set(f"answer/{rank}/{ticket}", str(attempt))
        return failure

    def _describe(self, ranks: Collection[int]) -> str:
        by_node: dict[int, list[str]] = {}
        for rank in sorted(ranks):
            by_node.setdefault(rank // self.per_node, []).append(str(rank))
        names = [
            f"node {node} ({'rank' if len(own) == 1 else 'ranks'} {', '.join(own)})"
            for node, own in by_node.items()
        ]
        if "LOCAL_WORLD_SIZE" not in os.environ:
            names = [f"rank {rank}" for rank in sorted(ranks)]
        return f"{some(names)} to join the job; look at the output there"

    def _pause(self) -> None:
        """Sleep for longer the longer the wait has been, so that hundreds of ranks do not flood the store."""
        if self.cancelled.wait(min(0.5, 0.002 + (time.monotonic() - self.began) / 50)):
            raise RunError("The roll call was abandoned.")


def collective_timeout(timeout: float) -> timedelta:
    """Return a timeout longer than `run.timeout`, so that the watchdog reports a stall first."""
    return timedelta(seconds=2 * timeout + 600)


def _disagreement(first: Member, members: Collection[Member]) -> UsageError | None:
    for member in members:
        differences = [
            f"{name} is {member.facts.get(name)} there and {first.facts.get(name)} on rank 0"
            for name in {**first.facts, **member.facts}
            if member.facts.get(name) != first.facts.get(name)
        ]
        if differences:
            return UsageError(
                f"Rank {member.rank}, on {member.node}, differs from rank 0: {some(differences, '; ')}. "
                "Start the same command on every node, with the same kind of device."
            )
    return None


def _is_launched() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


@cache
def _serve(port: int, *, on_loopback: bool) -> dist.Store:
    """Start the store that no launcher has started. It lasts as long as the process, for later jobs too."""
    descriptor = None
    if on_loopback:
        with suppress(OSError):  # an earlier store of the caller's may hold the port, and torch shares that
            descriptor = socket.create_server((LOOPBACK, port)).detach()
    try:
        return dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=descriptor,
        )
    except dist.DistError as error:
        raise RunError(
            f"The ranks cannot meet on port {port} ({first_line(error)}); set another MASTER_PORT."
        ) from None


def choose_interface(own: str, addresses: Sequence[str], nodes: int) -> str | None:
    """Return the interface that gloo should use, or None if its own choice is right.

    `addresses` are those from which the ranks reached the store, and `own` is this rank's. gloo would listen
    on the address of the host name. That is open to the network when one node needs no network, and out of
    the other nodes' reach when it is a loopback address, as 127.0.1.1 is on Debian.
    """
    if nodes == 1 and len(set(addresses)) == 1:
        return _interface_with(LOOPBACK)
    if not own:  # the caller made the process group, so the routes are unknown
        return None
    routable = [address for address in (own, *addresses) if not is_loopback(address)]
    if not routable:
        return _interface_with(LOOPBACK)
    if not is_loopback(socket.gethostname()):
        return None
    return _interface_with(_source_address(routable[0]))


@contextmanager
def gloo_listening_on(interface: str | None) -> Iterator[None]:
    """Make new gloo groups use this interface, unless the user has named one."""
    if interface is None or INTERFACE_VARIABLE in os.environ:
        yield
        return
    os.environ[INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        os.environ.pop(INTERFACE_VARIABLE, None)


def is_loopback(host: str) -> bool:
    """Return True if a name resolves to a loopback address, or to none, when gloo falls back to loopback."""
    try:
        address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return True
    return ipaddress.ip_address(address).is_loopback


def _source_address(target: str) -> str:
    """Return this machine's address on the route to `target`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return probe.getsockname()[0]
    return ""


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
