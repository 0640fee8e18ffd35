"""Running a function on N ranks, as torchrun does, and returning its value or one cause of failure."""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from launcher.common.errors import (
    EXIT_PREEMPTED,
    Crashed,
    Interrupted,
    Killed,
    LauncherError,
    RankError,
    RankLost,
    RunError,
    UsageError,
)
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.parallel.host import allow_more_files, tune_host

T = TypeVar("T")

_GRACE_AFTER_ERROR = 30  # seconds: all ranks raise a LauncherError alike, and rank 0 may still be writing
_GRACE_AFTER_CRASH = 1  # seconds: enough to tell the rank that died from those that only lost it


@dataclass(frozen=True)
class Placement:
    """Where the ranks of one agent (a process that starts `nproc` ranks) sit in the world.

    Several agents meet at `host` and `port`.
    """

    nproc: int
    agent: int = 0
    agents: int = 1
    local_agent: int = 0
    agents_per_node: int = 1
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one

    @property
    def world(self) -> int:
        return self.nproc * self.agents

    @property
    def per_node(self) -> int:
        return self.nproc * self.agents_per_node


@dataclass(frozen=True)
class _Report:
    """The value or the error that a rank sends to its agent as it ends."""

    time: float
    value: Any = None
    error: LauncherError | None = None


@dataclass
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    report: _Report | None = None

    @property
    def report_time(self) -> float:
        """The time of the report. A rank that vanished counts as first, since the others may have lost it."""
        return self.report.time if self.report else 0

    def failure(self) -> LauncherError | None:
        """Return the error that this rank reported, or one that says how it ended without a report."""
        code = self.process.exitcode  # first: once it is set, the report is in the pipe if there is one
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                self.report = self.pipe.recv()
        if self.report:
            return self.report.error
        if code is None:
            return None
        if code >= 0:  # as the watchdog does, once it has printed and recorded the cause
            return RankLost(f"Rank {self.number} exited with status {code}.")
        message = f"Rank {self.number} was killed by {signal.Signals(-code).name}"
        if -code == signal.SIGKILL:
            message += "; if nobody killed it, the node ran out of memory"
        return Killed(f"{message}.")


def on_ranks(function: Callable[[Config], T], config: Config) -> T:
    """Call `function` on every rank of the world that the command describes.

    That is torchrun's, or `run.nproc` new processes, or this process alone. The value is that of this node's
    first rank. A wrong mesh is refused before torch is imported.
    """
    placement = placement_of(config)
    config.mesh.fit(placement.world, placement.per_node)
    if "WORLD_SIZE" in os.environ or placement.world == 1:
        return _call_as_rank(function, config)
    with processes.catching() as caught:
        return supervise(function, config, placement, caught)


def placement_of(config: Config) -> Placement:
    if "WORLD_SIZE" in os.environ:
        return torchrun_placement(config.run.nproc)
    return Placement(config.run.nproc or 1)


def torchrun_placement(nproc: int | None) -> Placement:
    world = int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if nproc not in (None, per_node):
        raise UsageError(
            f"run.nproc={nproc}, but torchrun or srun started {per_node} on this node; "
            "use one of the two, or set run.nproc=null."
        )
    node = int(os.environ.get("GROUP_RANK", 0))
    return Placement(per_node, node, world // per_node, host=os.environ.get("MASTER_ADDR", "127.0.0.1"))


def supervise(function: Callable[[Config], T], config: Config, placement: Placement, caught: list[int]) -> T:
    """Start this agent's ranks, pass on the signals that arrive in `caught`, and leave none behind."""
    os.environ.setdefault("OMP_NUM_THREADS", str(processes.threads_for_each(placement.per_node)))
    ranks: list[_Rank] = []
    with _listen(placement) as listener:
        serves = placement.agent == 0
        if serves:
            placement = replace(placement, port=listener.getsockname()[1])
        try:
            processes.preload()
            for index in range(placement.nproc):
                receiver, sender = Pipe(duplex=False)
                environment = _environment(placement, index)
                process = processes.start(_rank_main, function, config, environment, sender)
                sender.close()
                ranks.append(_Rank(int(environment["RANK"]), process, receiver))
            # After the fork, since it starts a thread; here, so that it outlives any one rank.
            store = _serve_store(listener, placement.port) if serves else None
            _wait(ranks, caught)
            outcome = _outcome(ranks, caught)
            del store
            return outcome
        finally:
            processes.kill(rank.process for rank in ranks)


def _listen(placement: Placement) -> socket.socket:
    if placement.agent:
        return socket.socket()
    try:
        if placement.agents == 1:
            return socket.create_server(("127.0.0.1", 0))
        if placement.agents == placement.agents_per_node:  # several tasks on one node
            return socket.create_server(("127.0.0.1", placement.port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", placement.port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", placement.port))
    except OSError as error:
        raise RunError(f"The ranks cannot meet on port {placement.port} ({error}); start again.") from None


def _serve_store(listener: socket.socket, port: int) -> object:
    from torch.distributed import TCPStore

    allow_more_files()
    descriptor = os.dup(listener.fileno())  # the store closes what it is given
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)


def _environment(placement: Placement, index: int) -> dict[str, str]:
    values = {
        "RANK": placement.agent * placement.nproc + index,
        "WORLD_SIZE": placement.world,
        "LOCAL_RANK": placement.local_agent * placement.nproc + index,
        "LOCAL_WORLD_SIZE": placement.per_node,
        "GROUP_RANK": placement.agent // placement.agents_per_node,
        "MASTER_ADDR": placement.host,
        "MASTER_PORT": placement.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 is a client of the store like the others
    }
    return {name: str(value) for name, value in values.items()}


def _rank_main(
    function: Callable[[Config], Any], config: Config, environment: dict[str, str], pipe: Connection
) -> None:
    os.environ.update(environment)
    if "torch" in sys.modules:  # imported before this rank's share of the cores was known
        sys.modules["torch"].set_num_threads(processes.threads_for_each(1))
    value = failure = None
    try:
        value = _call_as_rank(function, config)
    except BaseException as error:  # torch's CheckpointException is not an Exception
        failure = _as_launcher_error(error)
    sys.stdout.flush()
    sys.stderr.flush()
    with suppress(BrokenPipeError):
        pipe.send(_Report(time.time(), value, failure))
    if failure:
        os._exit(1)  # a thread may be waiting in a collective for good


def _call_as_rank(function: Callable[[Config], T], config: Config) -> T:
    """Tune this process and call `function`. Only the command line tunes; the Python API does not."""
    processes.import_trainer()
    import torch

    if config.run.device == "cpu" or not torch.cuda.is_available():
        tune_host()
    return function(config)


def _as_launcher_error(error: BaseException) -> LauncherError:
    if isinstance(error, LauncherError):
        return error
    if isinstance(error, SystemExit) and error.code == EXIT_PREEMPTED:
        return Interrupted()
    return Crashed.of(error, int(os.environ["RANK"]))


def _wait(ranks: list[_Rank], caught: list[int]) -> None:
    """Wait for the ranks, passing signals on. After a failure, the others get only a grace period."""
    deadline, forwarded = math.inf, 0
    while any(rank.process.is_alive() for rank in ranks):
        if time.monotonic() > deadline or processes.orphaned():
            return
        while forwarded < len(caught):
            processes.send((rank.process for rank in ranks), caught[forwarded])
            forwarded += 1
        for rank in ranks:
            failure = rank.failure()
            if isinstance(failure, RankError | Killed | Interrupted):
                deadline = min(deadline, time.monotonic() + _GRACE_AFTER_CRASH)
            elif failure:
                deadline = min(deadline, time.monotonic() + _GRACE_AFTER_ERROR)
        time.sleep(processes.POLL_SECONDS)


def _outcome(ranks: list[_Rank], caught: list[int]) -> Any:
    """Return the first rank's value, or raise the earliest of the failures with the highest precedence."""
    failed = sorted((rank for rank in ranks if rank.failure()), key=lambda rank: rank.report_time)
    failures = [failure for rank in failed if (failure := rank.failure())]
    reports = [rank.report for rank in ranks if rank.report]
    if not failures and len(reports) == len(ranks):
        return reports[0].value
    stopped = any(processes.was_stopped(rank.process) for rank in ranks)
    if processes.orphaned() or (caught and stopped):
        raise Interrupted
    cause = max(failures, key=lambda failure: failure.precedence)
    if isinstance(cause, Crashed):
        print(cause.trace, end="", file=sys.stderr, flush=True)
    raise cause
