"""Running a function on N ranks, as torchrun does, but giving back its value or one cause of failure."""

import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from launcher.config.schema import Config
from launcher.errors import EXIT_PREEMPTED, LauncherError, RankError, RunError, UsageError
from launcher.launch import processes

KILLED = "was killed by"
_GRACE_AFTER_ERROR = 30  # seconds: all ranks raise a LauncherError alike, and rank 0 may still be writing
_GRACE_AFTER_CRASH = 1  # seconds: enough to tell the rank that died from those that only lost it


class RankDied(RunError):
    """A rank was killed or crashed, so the run could not record its own failure."""


class Interrupted(LauncherError):
    """A stop signal came before there was anything to save."""

    exit_status = EXIT_PREEMPTED

    def __str__(self) -> str:
        return "Stopped by a signal, with nothing new to save."


@dataclass(frozen=True)
class Placement:
    """Where one process's ranks sit in the world. Several such agents meet at `host` and `port`."""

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


@dataclass
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    report: dict[str, Any] = field(default_factory=dict)  # a time, and one of value, error and crash

    def poll(self) -> None:
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                self.report = self.pipe.recv()

    @property
    def vanished(self) -> bool:
        if self.process.is_alive():
            return False
        self.poll()
        return not self.report


def on_ranks(function: str, config: Config, *args: Any) -> Any:
    """Call `function` ("module:name") with `config` on every rank of the world that the command describes.

    That is torchrun's, or `run.nproc` new processes, or this process alone. The value is that of this node's
    first rank. The function is named, not passed, so that a wrong mesh is refused before torch is imported.
    """
    if "WORLD_SIZE" in os.environ:
        placement = torchrun_placement(config.run.nproc)
    else:
        placement = Placement(config.run.nproc or 1)
    config.mesh.fit(placement.world, placement.per_node)
    if "WORLD_SIZE" in os.environ or placement.world == 1:
        return processes.load(function)(config, *args)
    with processes.catching() as caught:
        return supervise(function, (config, *args), placement, caught)


def torchrun_placement(nproc: int | None) -> Placement:
    world = int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if nproc not in (None, per_node):
        raise UsageError(
            f"run.nproc={nproc}, but torchrun started {per_node} on this node; "
            "use one of the two, or set run.nproc=null."
        )
    node = int(os.environ.get("GROUP_RANK", 0))
    return Placement(per_node, node, world // per_node, host=os.environ.get("MASTER_ADDR", "127.0.0.1"))


def supervise(function: str, args: tuple[Any, ...], placement: Placement, caught: list[int]) -> Any:
    """Start this agent's ranks, pass on the signals that arrive in `caught`, and leave none behind."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, processes.cores() // placement.per_node)))
    ranks: list[_Rank] = []
    with _listen(placement) as listener:
        try:
            processes.preload(function)
            port = listener.getsockname()[1] if placement.agent == 0 else placement.port
            for index in range(placement.nproc):
                receiver, sender = Pipe(duplex=False)
                environment = _environment(placement, index, port)
                process = processes.start(_rank_main, function, args, environment, sender)
                sender.close()
                ranks.append(_Rank(int(environment["RANK"]), process, receiver))
            # After the fork, since it starts a thread; here, so that it outlives any one rank.
            store = _serve_store(listener, port) if placement.agent == 0 else None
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
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", placement.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise RunError(f"The ranks cannot meet on port {placement.port} ({error}); start again.") from None


def _serve_store(listener: socket.socket, port: int) -> object:
    from torch.distributed import TCPStore

    descriptor = os.dup(listener.fileno())  # the store closes what it is given
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)


def _environment(placement: Placement, index: int, port: int) -> dict[str, str]:
    values = {
        "RANK": placement.agent * placement.nproc + index,
        "WORLD_SIZE": placement.world,
        "LOCAL_RANK": placement.local_agent * placement.nproc + index,
        "LOCAL_WORLD_SIZE": placement.per_node,
        "GROUP_RANK": placement.agent // placement.agents_per_node,
        "MASTER_ADDR": placement.host,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 is a client of the store like the others
    }
    return {name: str(value) for name, value in values.items()}


def _rank_main(function: str, args: tuple[Any, ...], environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    if "torch" in sys.modules:  # imported before this rank's share of the cores was known
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    report: dict[str, Any]
    try:
        report = {"value": processes.load(function)(*args)}
    except LauncherError as error:
        report = {"error": error}
    except BaseException as error:  # torch's CheckpointException is not an Exception
        if isinstance(error, SystemExit) and error.code == EXIT_PREEMPTED:
            report = {"error": Interrupted()}
        else:
            report = {"crash": traceback.format_exc()}
    sys.stdout.flush()
    sys.stderr.flush()
    with suppress(BrokenPipeError):
        pipe.send({**report, "time": time.time()})
    if "value" not in report:
        os._exit(1)  # a thread may be waiting in a collective for good


def _wait(ranks: list[_Rank], caught: list[int]) -> None:
    deadline, forwarded = float("inf"), 0
    while any(rank.process.is_alive() for rank in ranks):
        if time.monotonic() > deadline or processes.orphaned():
            return
        while forwarded < len(caught):
            processes.send((rank.process for rank in ranks), caught[forwarded])
            forwarded += 1
        for rank in ranks:
            rank.poll()
            alone = "crash" in rank.report or isinstance(rank.report.get("error"), RankError | Interrupted)
            if rank.vanished or alone:
                deadline = min(deadline, time.monotonic() + _GRACE_AFTER_CRASH)
            elif "error" in rank.report:
                deadline = min(deadline, time.monotonic() + _GRACE_AFTER_ERROR)
        time.sleep(processes.POLL_SECONDS)


def _outcome(ranks: list[_Rank], caught: list[int]) -> Any:
    vanished = sorted((rank.process.exitcode or 0, rank.number) for rank in ranks if rank.vanished)
    if all("value" in rank.report for rank in ranks):
        return ranks[0].report["value"]
    if processes.orphaned() or (caught and any(-code in processes.STOP_SIGNALS for code, _ in vanished)):
        raise Interrupted
    if vanished and (code := vanished[0][0]) < 0:
        hint = "; if nobody killed it, the node ran out of memory" if -code == signal.SIGKILL else ""
        raise RankDied(f"Rank {vanished[0][1]} {KILLED} {signal.Signals(-code).name}{hint}.")
    if vanished:  # as the watchdog does, once it has told and recorded the cause
        code, number = vanished[0]
        raise RunError(f"Rank {number} exited with status {code}.")
    failed = [rank for rank in ranks if rank.report and "value" not in rank.report]
    # The later ones only lost their peer.
    first = min(
        failed, key=lambda rank: (getattr(rank.report.get("error"), "echo", False), rank.report["time"])
    )
    if "error" in first.report:
        raise first.report["error"]
    print(first.report["crash"], end="", file=sys.stderr, flush=True)
    raise RankDied(f"Rank {first.number} crashed: {first.report['crash'].strip().splitlines()[-1]}")
