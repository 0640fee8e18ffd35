"""One job of a sweep: whether it is done, and running it."""

import os
import sys
from dataclasses import dataclass, replace

from launcher.common.errors import Interrupted, LauncherError
from launcher.common.redaction import redact
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.launch.ranks import Placement, supervise
from launcher.launch.training import train_as_rank
from launcher.storage.results import record_failure
from launcher.storage.rundir import RunDirectory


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
