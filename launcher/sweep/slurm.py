"""Submitting a sweep's jobs to Slurm with the settings of Hydra's submitit launcher, and running each there.

The launcher itself is not used, since it would pickle the whole command, secrets included, into the shared
folder. Here the secrets travel in the environment, which Slurm keeps to itself.
"""

import atexit
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from launcher.common.errors import EXIT_PREEMPTED, UsageError
from launcher.common.messages import say
from launcher.common.scheduler import count_gpus, port_for
from launcher.config.hydra.interpolation import usage_errors
from launcher.config.parse import parse_config
from launcher.config.schema import Config
from launcher.launch import processes
from launcher.launch.ranks import Placement
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import map_texts, storable, texts
from launcher.sweep.pool import Job, announce_result, run_job

# Matches gpu, gpu:8 and gpu:h100:8.
_GPUS_IN_GRES = re.compile(r"(?:^|,)(?:gres[/:])?gpu(?::[^,]*?)??(?::(\d+))?(?=,|$)")
_OTHER_TASKS_END = 5  # seconds
_SECRETS_VARIABLE = "MESHLAUNCH_JOB_SECRETS"
_REFERENCE = "<secret-in-environment>"


class SubmititPool:
    def __init__(self, tree: DictConfig) -> None:
        self.tree, self.launcher = tree, tree.hydra.launcher
        self.gpus_per_task = count_task_gpus(self.launcher)
        if not self.launcher._target_.endswith("SlurmLauncher"):
            return
        if not shutil.which("sbatch"):
            raise UsageError(
                "There is no sbatch on this machine; run this on the cluster's login node, "
                "or try it here with hydra/launcher=submitit_local."
            )
        add_slurm_options(self.launcher)

    def placement(self, config: Config) -> Placement:
        tasks, nproc = self.launcher.tasks_per_node, config.run.nproc or self.gpus_per_task or 1
        return Placement(nproc, agents=self.launcher.nodes * tasks, agents_per_node=tasks)

    def run(self, jobs: Sequence[Job]) -> bool:
        """Submit the jobs as one array and wait for them. Return False if the wait was cut short."""
        from submitit.core.utils import FailedJobError, UncompletedJobError

        secrets = _Secrets()
        variables = {name: secrets.hide(str(value)) for name, value in self._job_variables().items()}
        tasks = [
            _Task(
                secrets.without(job.config),
                self.placement(job.config),
                variables,
                self.launcher.cpus_per_task,
            )
            for job in jobs
        ]
        executor, logs = self._executor()
        for job in jobs:
            job.run.result_file.unlink(missing_ok=True)
        say(f"Submitting {', '.join(job.name for job in jobs)}; the output is in {logs}")
        try:
            with secrets.in_environment():
                submitted = executor.submit_array(tasks)
            for handle in submitted:
                handle.results()  # raises if the task did
        except KeyboardInterrupt:
            say("No longer waiting. The jobs stay in the queue, and scancel makes them save and stop.")
            return False
        except (FailedJobError, UncompletedJobError) as error:
            if not any(job.run.config_file.exists() for job in jobs) and isinstance(error, FailedJobError):
                raise UsageError(f"The jobs could not be started: {error}") from None
            say(f"A job was cancelled or lost its node; any others stay in the queue. See {logs}")
            return False
        for job in jobs:
            announce_result(job)
        return True

    def _job_variables(self) -> dict[str, Any]:
        with usage_errors():
            return dict(self.tree.hydra.job.env_set)

    def _executor(self) -> tuple[Any, str]:
        """Return submitit's executor, and the folder of its files."""
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        with usage_errors():
            options: Any = OmegaConf.to_container(self.launcher, resolve=True)
        cluster = "slurm" if options.pop("_target_").endswith("SlurmLauncher") else "local"
        # A new folder that only this user can open: submitit unpickles whatever result it finds there.
        parent, mark, pattern = options.pop("submitit_folder").partition("%")
        parent, _, prefix = parent.rpartition("/") if mark else (parent, "", "")
        Path(parent).mkdir(parents=True, exist_ok=True)
        logs = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=parent or ".")
        common = {field.name for field in fields(BaseQueueConf)}
        options = {name if name in common else f"{cluster}_{name}": value for name, value in options.items()}
        requeues = {name: options.pop(name) for name in list(options) if name.endswith("max_num_timeout")}
        executor = submitit.AutoExecutor(f"{logs}/{prefix}{mark}{pattern}", cluster, **requeues)
        executor.update_parameters(**options)
        return executor, logs


def count_task_gpus(launcher: DictConfig) -> int:
    """Return the number of GPUs for each task, by whichever of Slurm's options asks for them."""
    asked = _gpu_options(launcher)
    for name, sharing in (
        ("gpus_per_task", 1),
        ("gpus_per_node", launcher.tasks_per_node),
        ("gpus", launcher.tasks_per_node * launcher.nodes),
    ):
        if name in asked:
            return count_gpus(asked[name]) // sharing
    counts = _GPUS_IN_GRES.findall(asked.get("gres", ""))
    return sum(int(count or 1) for count in counts) // launcher.tasks_per_node


def _gpu_options(launcher: DictConfig) -> dict[str, str]:
    options = {name: launcher.get(name) for name in ("gpus_per_task", "gpus_per_node", "gres")}
    options.update(launcher.get("additional_parameters", {}))
    return {str(name).replace("-", "_"): str(value) for name, value in options.items() if value}


def add_slurm_options(launcher: DictConfig) -> None:
    """Add the Slurm options that a job needs and submitit leaves out."""
    with open_dict(launcher):
        if not {"no-requeue", "no_requeue"} & set(launcher.additional_parameters):
            launcher.additional_parameters.requeue = True  # a cluster's default may be not to
        if launcher.cpus_per_task:  # since Slurm 22.05, srun does not inherit it from sbatch
            launcher.setup = [f"export SRUN_CPUS_PER_TASK={launcher.cpus_per_task}", *(launcher.setup or [])]
        _request_gpus_per_node(launcher)


def _request_gpus_per_node(launcher: DictConfig) -> None:
    """Turn a request for GPUs per task into one per node, so that each task sees all the job's GPUs there.

    `--gpu-bind=none` is no substitute: Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES, which on a shared node
    may expose the GPUs of other jobs.
    """
    asked, tasks = _gpu_options(launcher), launcher.tasks_per_node
    if "gpus_per_task" not in asked or tasks == 1:
        return
    launcher.gpus_per_task = None
    for spelling in ("gpus-per-task", "gpus_per_task"):
        launcher.additional_parameters.pop(spelling, None)
    if not count_task_gpus(launcher):  # no other option asks for them
        kinds = (part.rpartition(":") for part in asked["gpus_per_task"].split(","))
        per_node = ",".join(f"{kind}{colon}{int(count) * tasks}" for kind, colon, count in kinds)
        launcher.additional_parameters["gpus_per_node"] = per_node


class _Secrets:
    """Takes secrets out of what submitit pickles, and passes them in an environment variable instead."""

    def __init__(self) -> None:
        self._texts: list[str] = []

    def without(self, config: Config) -> dict[str, Any]:
        """Return the config as plain data, with a reference in place of each secret."""
        harmless = set(texts(storable(config)))
        return map_texts(lambda text: text if text in harmless else self.hide(text), asdict(config))

    def hide(self, text: str) -> str:
        if text not in self._texts:
            self._texts.append(text)
        return f"{_REFERENCE}{self._texts.index(text)}"

    @contextmanager
    def in_environment(self) -> Iterator[None]:
        os.environ[_SECRETS_VARIABLE] = json.dumps(self._texts)
        try:
            yield
        finally:
            del os.environ[_SECRETS_VARIABLE]


def _with_secrets(data: Any) -> Any:
    """Put back, in a Slurm task, the texts that `_Secrets` took out."""

    def restore(text: str) -> str:
        if not text.startswith(_REFERENCE):
            return text
        if _SECRETS_VARIABLE not in os.environ:
            raise UsageError(f"This job needs {_SECRETS_VARIABLE}; let sbatch export the environment.")
        return json.loads(os.environ[_SECRETS_VARIABLE])[int(text.removeprefix(_REFERENCE))]

    return map_texts(restore, data)


@dataclass(frozen=True)
class _Task:
    """The callable that runs in each Slurm task. The job travels in its pickle, so no value meets a shell."""

    config: dict[str, Any]
    placement: Placement
    variables: dict[str, str]  # of hydra.job.env_set
    cpus: int | None = None

    def checkpoint(self) -> Any:
        """Tell submitit to run the same task again after a requeue."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def __call__(self) -> None:
        import submitit

        os.environ.update(_with_secrets(self.variables))
        config, placement = parse_config(_with_secrets(self.config)), self.placement
        job = Job(RunDirectory(str(config.run.dir)), config)
        if job.finished():  # requeued between its last step and its exit
            return
        where = submitit.JobEnvironment()
        placement = replace(placement, agent=where.global_rank, local_agent=where.local_rank)
        if placement.agents > 1:
            placement = replace(placement, port=port_for(where.job_id))
        if where.num_nodes > 1:
            placement = replace(placement, host=where.hostnames[0])
        if self.cpus:
            threads = max(1, min(self.cpus, processes.cores()) // placement.nproc)
            os.environ.setdefault("OMP_NUM_THREADS", str(threads))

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
        elif placement.agent == 0:
            result = job.run.read_result()
            if result and result.exit_status:
                atexit.register(_exit_with, result.exit_status, placement)


def _exit_with(status: int, placement: Placement) -> None:
    """Exit with the job's status once submitit has written its result. submitit would exit with 0."""
    if placement.agents > 1:
        time.sleep(_OTHER_TASKS_END)  # this exit may end them, and they owe an answer too
    processes.exit_now(status)
