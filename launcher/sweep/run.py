"""A sweep: Hydra's sweeper proposes jobs, a pool runs those that are not done, and a ranking ends it."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from launcher.config.schema import Config
from launcher.errors import EXIT_FAILED, EXIT_PREEMPTED, LauncherError, RunError, UsageError
from launcher.launch.ranks import Placement
from launcher.messages import counted, say, speaks
from launcher.redaction import redact, without_credentials
from launcher.storage.failure import record_failure
from launcher.storage.files import Location, location, on_disk
from launcher.storage.lock import FolderLock
from launcher.storage.rundir import RunDirectory, read_stored_config
from launcher.storage.secrets import without_passwords
from launcher.sweep.jobs import Folders, Job, settings
from launcher.sweep.nodes import TorchrunPool
from launcher.sweep.pool import LocalPool
from launcher.sweep.proposals import Proposals
from launcher.sweep.slurm import SubmititPool
from launcher.tracking.report_sweep import objective_of, rank_jobs
from launcher.train.advice import words_to_go_on


class Pool(Protocol):
    def placement(self, config: Config) -> Placement: ...
    def run(self, jobs: Sequence[Job]) -> bool: ...


class _Ended(BaseException):
    """Leaves a sweeper, which would count any Exception as one failed trial and go on."""


def sweep(proposals: Proposals) -> int:
    """Run the sweep and return its exit status."""
    if "WORLD_SIZE" not in os.environ:
        return _Sweep(proposals, None).run()
    if proposals.submits:
        raise UsageError("A job for Slurm starts its own ranks; use `python -m launcher`, not torchrun.")
    if not speaks():
        return 0
    pool = TorchrunPool()
    with pool.connected(proposals.fingerprints(), proposals.timeout):
        if pool.here.agent:
            return pool.follow()
        status, cause = EXIT_FAILED, None
        try:
            status = _Sweep(proposals, pool).run()
        except LauncherError as error:
            status, cause = error.exit_status, redact(str(error))
            raise
        finally:
            pool.dismiss(status, cause)
    return status


class _Sweep:
    def __init__(self, proposals: Proposals, pool: Pool | None) -> None:
        self.proposals, self.options = proposals, proposals.options
        self.root = location(proposals.run_dir or f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S}_{os.getpid()}")
        if proposals.submits:
            # submitit passes its jobs through a folder that the nodes share.
            shared = self.root if isinstance(self.root, Path) else Path("sweeps", self.root.name)
            pool = SubmititPool(*proposals.for_launcher(shared))
        self.pool = pool or LocalPool(self.options.parallel)
        self.runs: dict[str, RunDirectory] = {}  # of this command's jobs, by name
        self.waiting: list[Job] = []
        self.refused: list[tuple[RunDirectory, UsageError]] = []

    def run(self) -> int:
        with self._lock():
            common = settings(self.proposals.common, ("vars",))  # the keys that use them are not resolved yet
            self.folders = Folders(self.root, self.options.objective, common)
            if self.proposals.common.get("resume") == "never":
                self.folders.begin_afresh()
            interrupted = False
            try:
                self._ask()
                if len(self.refused) == len(self.runs) > 0:
                    raise self.refused[0][1]  # a mistake in the command, rather than in one job
                self._flush()
            except (_Ended, KeyboardInterrupt) as end:
                if isinstance(end.__cause__, LauncherError):
                    raise end.__cause__ from None
                interrupted = True
            return self._conclude(interrupted)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        refusal = f"Another sweep is running in {self.root}; wait, or give a new run.dir."
        lock = FolderLock(self.root, ".sweep", refusal)
        lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _ask(self) -> None:
        with on_disk(self.root) as folder:  # Hydra's sweepers write the command's words there
            try:
                self.proposals.ask(folder, self._add)
            finally:
                for file in folder.glob("*.yaml"):
                    if file.name in ("multirun.yaml", "optimization_results.yaml"):
                        file.write_text(without_credentials(file.read_text("utf-8")), "utf-8")

    def _add(self, values: dict[str, Any], load: Callable[[], Config]) -> Callable[[], float]:
        """Queue a job. Jobs run when an objective is first needed, so that a batch runs side by side."""
        config = error = None
        try:
            config = load()
            placement = self.pool.placement(config)
            config.mesh.fit(placement.world, placement.per_node)
        except UsageError as mistake:
            error = mistake
        run = self.folders.assign(without_passwords(values), config)
        name = run.path.name
        if name not in self.runs:
            self.runs[name] = run
            job = Job(run, self._placed(config, run)) if config else None
            if job and job.finished():
                say(f"{name}: finished already")
            elif error:
                self.refused.append((run, error))
            elif job:
                self.waiting.append(job)
        return lambda: self._objective(run)

    def _placed(self, config: Config, run: RunDirectory) -> Config:
        logger = replace(config.logger, group=config.logger.group or self.root.resolve().name)
        return replace(config, run=replace(config.run, dir=str(run.path.absolute())), logger=logger)

    def _objective(self, run: RunDirectory) -> float:
        try:
            self._flush()
        except LauncherError as error:
            raise _Ended from error
        result, objective = run.read_result(), self.options.objective
        if result and result.eval_loss is None:
            objective = "loss"
        if (value := objective_of(result, objective)) is None:
            raise RunError(f"{run.path.name} has no objective.")
        return value

    def _flush(self) -> None:
        self.folders.manifest.write(self.root)
        refused, self.refused, waiting, self.waiting = self.refused, [], self.waiting, []
        for run, error in refused:
            run.result_file.unlink(missing_ok=True)
            record_failure(run, error)
            say(f"{run.path.name}: failed. {error}")
        if waiting and not self.pool.run(waiting):
            raise _Ended

    def _conclude(self, interrupted: bool) -> int:
        self.folders.manifest.write(self.root)
        _print_ranking(self.root)
        results = [run.read_result() for run in self.runs.values()]
        failed = [result for result in results if result and result.status == "failed"]
        unfinished = [result for result in results if result is None or result.preempted]
        if not (failed or unfinished or interrupted):
            return 0
        again = "The same command"
        if not self.proposals.run_dir:
            again += f" with run.dir={self.root}"
        print(
            f"Of {counted(len(results), 'job')}, {len(failed)} failed and {len(unfinished)} did not finish. "
            f"{again} goes on."
        )
        if failed and not interrupted:
            return EXIT_FAILED
        return EXIT_PREEMPTED


def _print_ranking(root: Location) -> None:
    ranking = rank_jobs(root)
    ranking.write_csv(root / "summary.csv")
    print(redact(f"\n{ranking.table()}\n\nThe table is in {root / 'summary.csv'}"))
    print(f"Draw it:               {_command('report', str(root))}")
    if best := ranking.best:
        _link_best(root, best.run)
        stored = read_stored_config(best.run.path)
        overrides = words_to_go_on(best.run, stored, completed=best.status == "completed")
        print(f"Continue the best job: {_command(*overrides)}")


def _link_best(root: Location, run: RunDirectory) -> None:
    """An object store has no links, and nor has every disk."""
    if isinstance(link := root / "best", Path):
        with suppress(OSError):
            if link.is_symlink():
                link.unlink()
            link.symlink_to(run.path.name)


def _command(*arguments: str) -> str:
    return redact(shlex.join(["python", "-m", "launcher", *arguments]))
