"""A sweep's jobs, and the pool that runs them on this machine, side by side if there are enough devices."""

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
    """Run this process's share of a job's ranks. Return True if a signal stopped the job.

    Any other outcome is recorded in result.json.
    """
    config = job.config
    if job.run.checkpoints():  # a job that was started from another run's checkpoint resumes from its own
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
            if placement.agent:  # the sweep reports the failure, but not in this node's output
                print(redact(f"error: {error}"), file=sys.stderr, flush=True)
    return bool(caught) and not job.finished()


@dataclass(frozen=True)
class JobLaunch:
    """How one job is started: its ranks, its share of the machine, and whether its output goes to a file."""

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
        """Run the jobs in order. Return False if a signal ended the sweep."""
        gpus = []
        if any(job.config.run.device != "cpu" for job in jobs):
            gpus = _gpus()
        sizes = [self.placement(job.config).nproc for job in jobs]
        at_once = min(len(jobs), self._jobs_at_once(max(sizes), min(sizes), len(gpus)))
        waiting, free = deque(zip(jobs, sizes, strict=True)), list(gpus)
        running: dict[BaseProcess, tuple[Job, list[str]]] = {}
        with processes.catching() as caught:
            processes.preload()
            try:
                while running or (waiting and not caught):
                    # A job that wants more GPUs than there are gets them all, and says what is missing.
                    needed = min(waiting[0][1], len(gpus)) if waiting else 0
                    if waiting and not caught and len(running) < at_once and needed <= len(free):
                        job, size = waiting.popleft()
                        share, free = free[:needed], free[needed:]
                        launch = JobLaunch(
                            job, Placement(size), _environment(share, at_once * size), quiet=at_once > 1
                        )
                        running[start_job(launch)] = job, share
                        continue
                    for process in wait_for_any(list(running), caught):
                        job, share = running.pop(process)
                        free += share
                        finish_job(job, process)
            finally:
                processes.kill(running)
        return not caught

    def _jobs_at_once(self, largest: int, smallest: int, gpus: int) -> int:
        if gpus:
            return min(self.parallel or gpus, max(1, gpus // smallest))
        threads = processes.stated_threads() or 1
        return self.parallel or max(1, processes.cores() // (largest * threads))


def start_job(launch: JobLaunch) -> BaseProcess:
    job = launch.job
    line = f"{job.name}: {'resuming' if job.run.checkpoints() else 'starting'}"
    if launch.quiet:
        line += f", output in {job.run.path / 'console.log'}"
    say(line)
    if launch.placement.agent == 0:
        job.run.path.mkdir(exist_ok=True)
        job.run.result_file.unlink(missing_ok=True)  # an earlier attempt's must not pass for this one's
    return processes.start(_job_main, launch)


def wait_for_any(
    running: list[BaseProcess], caught: list[int], parent: int | None = None
) -> list[BaseProcess]:
    """Wait until a process has ended, passing signals on meanwhile, and return those that have.

    If `parent` is given, its death counts as a SIGTERM.
    """
    forwarded = 0
    while running and all(process.is_alive() for process in running):
        if parent not in (None, os.getppid()) and not caught:
            caught.append(signal.SIGTERM)
        if forwarded < len(caught):
            processes.send(running, caught[-1])
            forwarded = len(caught)
        time.sleep(processes.POLL_SECONDS)
    return [process for process in running if not process.is_alive()]


def finish_job(job: Job, process: BaseProcess) -> None:
    code = process.exitcode
    if code and not processes.was_stopped(process):
        record_failure(job.run, Killed(f"The process that ran this job ended with status {code}."))
    announce_result(job)


def announce_result(job: Job) -> None:
    result = job.run.read_result()
    if result:
        say(f"{job.name}: {result.status} at step {result.step}. {brief(result.reason)}".strip())


def _job_main(launch: JobLaunch) -> None:
    os.environ.update(launch.environment)
    if not launch.quiet:
        run_job(launch.job, launch.placement)
        return
    earlier = launch.job.run.path / "console.log"
    with on_disk(launch.job.run.path) as folder:
        with (folder / earlier.name).open("ab") as log:
            if folder != launch.job.run.path and earlier.exists():
                log.write(earlier.read_bytes())
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        run_job(launch.job, launch.placement)


def _environment(gpus: list[str], ranks: int) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(processes.threads_for_each(ranks))}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


@cache
def _gpus() -> list[str]:
    """Return the GPUs as CUDA_VISIBLE_DEVICES names them. A child asks, so that this process holds none."""
    if not processes.has_gpu_driver():
        return []
    code = "from torch import cuda; print(cuda.device_count() if cuda.is_available() else 0)"
    ask = [sys.executable, "-c", code]
    number = int(subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:number]
    return [str(index) for index in range(number)]
