"""A sweep under torchrun.

The workers that torchrun starts cannot be the ranks: one that died would take the sweep with it. So the first
worker of each node starts fresh ranks for every job, and the others leave. The first node runs the sweep, and
tells the other nodes of each job through torchrun's store.
"""

import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property
from multiprocessing.process import BaseProcess
from typing import Any

from launcher.config.parse import parse_config
from launcher.config.schema import Config
from launcher.errors import EXIT_PREEMPTED
from launcher.launch import processes
from launcher.launch.ranks import Placement, torchrun_placement
from launcher.storage.rundir import RunDirectory
from launcher.sweep.jobs import Job
from launcher.sweep.pool import Start, begin, conclude, wait_for_any

_DISMISSAL_TIMEOUT = timedelta(seconds=20)


class TorchrunPool:
    def __init__(self) -> None:
        self.here = torchrun_placement(None)
        self._torchrun = os.getppid()

    def placement(self, config: Config) -> Placement:
        return torchrun_placement(config.run.nproc)

    def run(self, jobs: Sequence[Job]) -> bool:
        """On the first node: run the jobs one by one. False if a signal ended the sweep."""
        with processes.catching() as caught:
            processes.preload()
            for job in jobs:
                if caught:
                    break
                port = _free_port()
                self._tell({"config": asdict(job.config), "port": port})
                conclude(job, self._run(job, port, caught))
        return not caught

    def follow(self) -> int:
        """On the other nodes: take part in each job, and return the exit status of the sweep."""
        with processes.catching() as caught:
            processes.preload()
            while message := self._hear(caught):
                if "status" in message:
                    return message["status"]
                config = parse_config(message["config"])
                self._run(Job(RunDirectory(str(config.run.dir)), config), message["port"], caught)
        return EXIT_PREEMPTED

    def dismiss(self, status: int) -> None:
        """Tell the other nodes that the sweep is over, and keep the store up until they have heard."""
        with suppress(RuntimeError):  # a node that is gone needs no telling
            if number := self._tell({"status": status}):
                self._store.wait(
                    [f"heard/{number}/{node}" for node in range(1, self.here.agents)], _DISMISSAL_TIMEOUT
                )

    def _run(self, job: Job, port: int, caught: list[int]) -> BaseProcess:
        placement = replace(self.here, port=port) if self.here.agents > 1 else Placement(self.here.nproc)
        process = begin(Start(job, placement, {}))
        try:
            wait_for_any([process], caught, parent=self._torchrun)
        finally:
            processes.kill([process])
        return process

    def _tell(self, message: dict[str, Any]) -> int:
        if self.here.agents == 1:
            return 0
        number = self._store.add("told", 1)
        self._store.set(f"message/{number}", json.dumps(message))
        return number

    def _hear(self, caught: list[int]) -> dict[str, Any] | None:
        number = self._store.add(f"asked/{self.here.agent}", 1)
        while not (caught or os.getppid() != self._torchrun):
            if self._store.check([f"message/{number}"]):
                message = json.loads(self._store.get(f"message/{number}"))
                self._store.set(f"heard/{number}/{self.here.agent}", "")
                return message
            time.sleep(processes.POLL_SECONDS)
        return None

    @cached_property
    def _store(self) -> Any:
        import torch.distributed as dist

        store, _, _ = next(dist.rendezvous("env://", rank=self.here.agent, world_size=self.here.agents))
        return dist.PrefixStore("sweep", store)


def _free_port() -> int:
    with socket.create_server(("", 0)) as listener:
        return listener.getsockname()[1]
