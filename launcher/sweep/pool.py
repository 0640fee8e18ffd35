"""Running a sweep's jobs on this machine, side by side when there are devices for several."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.process import BaseProcess

from launcher.common.errors import Interrupted, Killed, LauncherError
from launcher.common.messages import say
from launcher.common.redaction import redact
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.launch.commands import train_as_rank
from launcher.launch.ranks import Placement, supervise
from launcher.storage.files import on_disk
from launcher.storage.results import record_failure
from launcher.storage.rundir import RunDirectory
from launcher.tracking.ranking import brief


@dataclass(frozen=True)
class Job:
    run: RunDirectory
    config: Config

    @property
    def name(self) -> str:
        return self.run.path.name

    def finished(self) -> bool:
        result, stop_at = self.run.read_result(), self.config.train.stop_at
        if result is None or result.exit_status:
            return False
        return result.status == "completed" or (stop_at is not None and result.step >= stop_at)


def run_job(job: Job, placement: Placement) -> bool:
    """Run this agent's ranks of a job, and say whether a signal stopped it. The rest is in result.json."""
    config = job.config
    if job.run.checkpoints():  # a job that was started from another run's checkpoint goes on from its own
        config = replace(config, resume="auto")
    for name in ("WANDB_RUN_ID", "WANDB_NAME"):  # or all jobs would be one run there
        if os.environ.get(name) and job.name != "run":
            os.environ[name] += f"-{job.name}"
    with processes.catching() as caught:
        try:
            supervise(train_as_rank, config, placement, caught)
        except Interrupted:
            return True
        except LauncherError as error:
            record_failure(job.run, error)
            if placement.agent:  # the sweep tells of the failure, but not in this node's output
                print(redact(f"error: {error}"), file=sys.stderr, flush=True)
    return bool(caught) and not job.finished()


@dataclass(frozen=True)
class Start:
    """How one job is started: its ranks, its share of the machine, and where its output goes."""

    job: Job
    placement: Placement
    environment: dict[str, str]
    quiet: bool = False


class LocalPool:
    def __init__(self, parallel: int | None) -> None:
        self.parallel = parallel

    def placement(self, config: Config) -> Placement:
        return Placement(config.run.nproc or 1)

    def run(self, jobs: Sequence[Job]) -> bool:
        """Run the jobs in order. False if a signal ended the sweep."""
        gpus = []
        if any(job.config.run.device != "cpu" for job in jobs):
            gpus = _gpus()
        sizes = [self.placement(job.config).nproc for job in jobs]
        width = min(len(jobs), self._width(max(sizes), min(sizes), len(gpus)))
        waiting, free = deque(zip(jobs, sizes, strict=True)), list(gpus)
        running: dict[BaseProcess, tuple[Job, list[str]]] = {}
        with processes.catching() as caught:
            processes.preload()
            try:
                while running or (waiting and not caught):
                    # A job that wants more GPUs than there are gets them all, and says what is missing.
                    needed = min(waiting[0][1], len(gpus)) if waiting else 0
                    if waiting and not caught and len(running) < width and needed <= len(free):
                        (job, size), share, free = waiting.popleft(), free[:needed], free[needed:]
                        start = Start(job, Placement(size), _share(share, width * size), quiet=width > 1)
                        running[begin(start)] = job, share
                        continue
                    for process in wait_for_any(list(running), caught):
                        job, share = running.pop(process)
                        free += share
                        conclude(job, process)
            finally:
                processes.kill(running)
        return not caught

    def _width(self, largest: int, smallest: int, gpus: int) -> int:
        if gpus:
            return min(self.parallel or gpus, max(1, gpus // smallest))
        threads = processes.stated_threads() or 1
        return self.parallel or max(1, processes.cores() // (largest * threads))


def begin(start: Start) -> BaseProcess:
    job = start.job
    line = f"{job.name}: {'resuming' if job.run.checkpoints() else 'starting'}"
    if start.quiet:
        line += f", output in {job.run.path / 'console.log'}"
    say(line)
    if start.placement.agent == 0:
        job.run.path.mkdir(exist_ok=True)
        job.run.result_file.unlink(missing_ok=True)  # an earlier attempt's must not pass for this one's
    return processes.start(_job_main, start)


def wait_for_any(
    running: list[BaseProcess], caught: list[int], parent: int | None = None
) -> list[BaseProcess]:
    """The processes that have ended, once one has. Signals are passed on meanwhile."""
    forwarded = 0
    while not (ended := [process for process in running if not process.is_alive()]) and running:
        if parent not in (None, os.getppid()) and not caught:
            caught.append(signal.SIGTERM)
        if forwarded < len(caught):
            processes.send(running, caught[-1])
            forwarded = len(caught)
        time.sleep(processes.POLL_SECONDS)
    return ended


def conclude(job: Job, process: BaseProcess) -> None:
    if (code := process.exitcode) and not processes.was_stopped(process):
        record_failure(job.run, Killed(f"The process that ran this job ended with status {code}."))
    announce(job)


def announce(job: Job) -> None:
    if result := job.run.read_result():
        say(f"{job.name}: {result.status} at step {result.step}. {brief(result.reason)}".strip())


def _job_main(start: Start) -> None:
    os.environ.update(start.environment)
    if not start.quiet:
        run_job(start.job, start.placement)
        return
    earlier = start.job.run.path / "console.log"
    with on_disk(start.job.run.path) as folder:
        with (folder / earlier.name).open("ab") as log:
            if folder != start.job.run.path and earlier.exists():
                log.write(earlier.read_bytes())
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        run_job(start.job, start.placement)


def _share(gpus: list[str], ranks: int) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(processes.threads_for_each(ranks))}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


@cache
def _gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them. Another process asks, so that this one holds none."""
    if not processes.has_gpu_driver():
        return []
    code = "from torch import cuda; print(cuda.device_count() if cuda.is_available() else 0)"
    ask = [sys.executable, "-c", code]
    number = int(subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-1])
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")[:number]
    return [str(index) for index in range(number)]
