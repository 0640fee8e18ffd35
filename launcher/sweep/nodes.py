"""A sweep under torchrun.

The workers that torchrun starts cannot be the ranks: one that died would take the sweep with it. So the first
worker of each node starts fresh ranks for every job, and the others leave. The first node runs the sweep, and
tells the other nodes of each job through torchrun's store.
"""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.common.errors import EXIT_PREEMPTED, Interrupted, RunError
from launcher.common.messages import say
from launcher.config.parse import parse_config
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.launch.ranks import Placement, torchrun_placement
from launcher.storage.rundir import RunDirectory
from launcher.sweep.pool import Job, JobLaunch, finish_job, start_job, wait_for_any

if TYPE_CHECKING:  # a wrong command is refused before torch is imported
    from torch.distributed import Store

    from launcher.parallel.world import Heartbeat

T = TypeVar("T")

_DISMISSAL_SECONDS = 20


class TorchrunPool:
    """Runs each job of a sweep on all of torchrun's nodes, one job at a time."""

    _store: "Store"
    _heartbeat: "Heartbeat"

    def __init__(self) -> None:
        self.here = torchrun_placement(None)
        self._torchrun = os.getppid()
        self._messages = 0

    @contextmanager
    def connected(self, command: Mapping[str, str], timeout: float) -> Iterator[None]:
        """Meet the other nodes, which must have the same `command`, and watch them while the block lasts."""
        if self.here.agents == 1:
            yield
            return
        from torch.distributed import PrefixStore

        from launcher.parallel import rendezvous
        from launcher.parallel.world import Heartbeat

        meeting = rendezvous.meet(0, {"the command": "a sweep", **command}, timeout, one_per_node=True)
        self._store = PrefixStore(f"sweep{meeting.attempt}", meeting.store)
        with Heartbeat(self._store, meeting.nodes, meeting.me.node, speaks=False) as self._heartbeat:
            yield

    def placement(self, config: Config) -> Placement:
        return torchrun_placement(config.run.nproc)

    def run(self, jobs: Sequence[Job]) -> bool:
        """On the first node: run the jobs one by one. Return False if a signal ended the sweep."""
        with processes.catching() as caught, suppress(Interrupted):
            processes.preload()
            for job in jobs:
                if caught:
                    break
                port = 0
                if self.here.agents > 1:
                    port = _free_port()
                    self._send({"config": asdict(job.config), "port": port}, caught)
                finish_job(job, self._run(job, port, caught))
        return not caught

    def follow(self) -> int:
        """On the other nodes: take part in each job, and return the exit status of the sweep."""
        with processes.catching() as caught, suppress(Interrupted):
            processes.preload()
            while "status" not in (message := self._receive(caught)):
                config = parse_config(message["config"])
                self._run(Job(RunDirectory(str(config.run.dir)), config), message["port"], caught)
            if message["error"]:
                say(f"error: The sweep ended on the first node: {message['error']}")
            return message["status"]
        return EXIT_PREEMPTED

    def dismiss(self, status: int, error: str | None) -> None:
        """Tell the other nodes that the sweep is over, and keep the store up until they have read that."""
        if self.here.agents > 1:
            with suppress(RunError, Interrupted):  # a node that is gone needs no telling
                self._send({"status": status, "error": error}, [], _DISMISSAL_SECONDS)

    def _run(self, job: Job, port: int, caught: list[int]) -> BaseProcess:
        placement = replace(self.here, port=port) if self.here.agents > 1 else Placement(self.here.nproc)
        process = start_job(JobLaunch(job, placement, {}))
        try:
            wait_for_any([process], caught, parent=self._torchrun)
        finally:
            processes.kill([process])
        return process

    def _send(self, message: dict[str, Any], caught: list[int], timeout: float = float("inf")) -> None:
        """Send a message, and wait until every other node has read it."""
        self._messages += 1
        key, deadline = f"message/{self._messages}", time.monotonic() + timeout
        receipts = [f"{key}/heard/{node}" for node in range(1, self.here.agents)]
        self._request(lambda: self._store.set(key, json.dumps(message)))
        while not self._request(lambda: self._store.check(receipts)) and time.monotonic() < deadline:
            self._pause(caught)

    def _receive(self, caught: list[int]) -> dict[str, Any]:
        self._messages += 1
        key = f"message/{self._messages}"
        while caught or not self._request(lambda: self._store.check([key])):
            self._pause(caught)
        message = json.loads(self._request(lambda: self._store.get(key)))
        self._request(lambda: self._store.set(f"{key}/heard/{self.here.agent}", ""))
        return message

    def _pause(self, caught: list[int]) -> None:
        if caught or os.getppid() != self._torchrun:
            raise Interrupted
        self._check_nodes()
        time.sleep(processes.POLL_SECONDS)

    def _request(self, request: Callable[[], T]) -> T:
        """Return the result of a request to the store, checking for lost nodes while it blocks."""
        from launcher.parallel.rendezvous import in_background

        answer = in_background(request)
        while True:
            try:
                return answer.result(1)
            except TimeoutError:
                self._check_nodes()
            except RuntimeError:
                raise RunError("This node has lost its connection to the first node of the sweep.") from None

    def _check_nodes(self) -> None:
        missing = self._heartbeat.missing()
        if missing:
            raise RunError(f"{missing} The sweep stops, and the same command resumes it.")


def _free_port() -> int:
    with socket.create_server(("", 0)) as listener:
        return listener.getsockname()[1]
