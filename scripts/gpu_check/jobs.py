"""Run each case in a process of its own, so that a crash or a hang on the GPU costs only that case."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Status = Literal["passed", "FAILED", "skipped", "UNFINISHED"]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]  # for `python -m`
    skip_reason: str | None = None


@dataclass
class Outcome:
    job: Job
    folder: Path  # the job's working directory
    status: Status
    reason: str = ""
    output: list[str] = field(default_factory=list)


class Runner:
    """Runs the jobs of one stage, and stops them all at the stage's deadline."""

    def __init__(self, folder: Path, seconds: float, only: list[str]) -> None:
        self.folder, self.deadline, self.only = folder, time.monotonic() + seconds, only
        self.processes: list[subprocess.Popen[bytes]] = []

    def is_chosen(self, name: str) -> bool:
        return not self.only or name in self.only

    def run_all(self, jobs: list[Job], at_once: int = 1) -> list[Outcome]:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                return list(pool.map(self._run, [job for job in jobs if self.is_chosen(job.name)]))
            except KeyboardInterrupt:
                self.deadline = 0
                for process in self.processes:
                    _kill(process)
                raise

    def _run(self, job: Job) -> Outcome:
        folder = self.folder / job.name
        if job.skip_reason:
            outcome = Outcome(job, folder, "skipped", job.skip_reason)
        elif time.monotonic() >= self.deadline:
            outcome = Outcome(job, folder, "UNFINISHED", "the stage's time ran out before it started")
        else:
            outcome = self._execute(job, folder)
        print(f"  {job.name}: {outcome.status} {outcome.reason}".rstrip(), flush=True)
        return outcome

    def _execute(self, job: Job, folder: Path) -> Outcome:
        folder.mkdir()
        log = folder / "output.txt"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *job.arguments],
                cwd=folder,
                env=os.environ | _OFFLINE | {"MESHLAUNCH_CACHE": str(self.folder / "cache")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.processes.append(process)
        try:
            code = process.wait(max(0, self.deadline - time.monotonic()))
            status, reason = ("FAILED", f"exit status {code}") if code else ("passed", "")
        except subprocess.TimeoutExpired:
            _kill(process)
            status, reason = "UNFINISHED", "the stage's time ran out"
        return Outcome(job, folder, status, reason, log.read_text(errors="replace").splitlines())


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a job that is still running, with its ranks and compiler workers."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
