"""Sending a sweep's jobs to Slurm through Hydra's submitit launcher, and what each does on its nodes."""

import os
import shutil
import signal
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from launcher.config.schema import Config
from launcher.errors import EXIT_PREEMPTED, UsageError
from launcher.launch.ranks import Placement
from launcher.messages import say
from launcher.sweep.jobs import Job, run_job
from launcher.sweep.pool import announce

_PORTS = range(20000, 30000)  # below the range that Linux hands out by itself


class SubmititPool:
    def __init__(self, tree: DictConfig, context: HydraContext) -> None:
        self.tree, self.context, self.launcher = tree, context, tree.hydra.launcher
        if self.launcher._target_.endswith("SlurmLauncher") and not shutil.which("sbatch"):
            raise UsageError(
                "There is no sbatch on this machine; run this on the cluster's login node, "
                "or try it here with hydra/launcher=submitit_local."
            )

    def placement(self, config: Config) -> Placement:
        tasks, gpus = self.launcher.tasks_per_node, self.launcher.gpus_per_node or 0
        nproc = config.run.nproc or self.launcher.get("gpus_per_task") or max(1, gpus // tasks)
        return Placement(nproc, agents=self.launcher.nodes * tasks, agents_per_node=tasks)

    def run(self, jobs: Sequence[Job]) -> bool:
        """Submit the jobs as one array and wait for them. False if the wait was cut short."""
        from submitit.core.utils import FailedJobError, UncompletedJobError

        task = _Task([(job, self.placement(job.config)) for job in jobs])
        launcher = Plugins.instance().instantiate_launcher(self.context, task, self.tree)
        for job in jobs:
            job.run.result_file.unlink(missing_ok=True)
        logs = str(self.launcher.submitit_folder).partition("%")[0]
        say(f"Submitting {', '.join(job.name for job in jobs)}; the output is in {logs}")
        try:
            for answer in launcher.launch([[] for _ in jobs], initial_job_idx=0):
                answer.return_value  # noqa: B018  # raises what the task raised
        except KeyboardInterrupt:
            say("No longer waiting. The jobs go on in the queue, and scancel makes them save and stop.")
            return False
        except (FailedJobError, UncompletedJobError) as error:
            if not any(job.run.config_file.exists() for job in jobs) and isinstance(error, FailedJobError):
                raise UsageError(f"The jobs could not be started: {error}") from None
            say(f"A job was cancelled or lost its node; any others go on in the queue. See {logs}")
            return False
        for job in jobs:
            announce(job)
        return True


@dataclass(frozen=True)
class _Task:
    """What runs in each Slurm task. The jobs travel in its pickle, so no value of theirs meets a shell."""

    jobs: list[tuple[Job, Placement]]

    def __call__(self, _: DictConfig) -> None:
        import submitit

        job, placement = self.jobs[HydraConfig.get().job.num]
        if job.finished():  # requeued between its last step and its exit
            return
        where = submitit.JobEnvironment()
        attempt = f"{where.job_id}/{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        placement = replace(placement, agent=where.global_rank, local_agent=where.local_rank)
        if placement.agents > 1:
            placement = replace(placement, port=_PORTS[zlib.crc32(attempt.encode()) % len(_PORTS)])
        if where.num_nodes > 1:
            placement = replace(placement, host=where.hostnames[0])

        # submitit would requeue the moment that Slurm warns of the time limit. Let the ranks save first.
        warning = signal.Signals[f"SIG{where.USR_SIG}"]
        warned: list[int] = []

        def save_first(number: int, _: object) -> None:
            warned.append(number)
            signal.raise_signal(signal.SIGTERM)

        requeue = signal.signal(warning, save_first)
        stopped = run_job(job, placement)
        signal.signal(warning, signal.SIG_IGN)
        if warned and not job.finished() and callable(requeue):
            requeue(warning, None)
        elif stopped:
            # Pre-empted or cancelled. Slurm requeues the first by itself, and a result left now would
            # tell the waiting sweep that the job is over.
            sys.exit(EXIT_PREEMPTED)
