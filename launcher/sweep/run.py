"""Running a sweep: Hydra's sweeper proposes jobs, a pool runs the unfinished ones, and all are ranked."""

import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from launcher.common.errors import EXIT_FAILED, EXIT_PREEMPTED, LauncherError, RunError, UsageError
from launcher.common.messages import counted, is_first_local_rank, say
from launcher.common.redaction import redact
from launcher.config.schema import Config
from launcher.config.stored import remember_destinations
from launcher.launch.ranks import Placement
from launcher.storage.files import Location, location, on_disk
from launcher.storage.lock import FolderLock
from launcher.storage.results import record_failure
from launcher.storage.rundir import RunDirectory, read_stored_config
from launcher.storage.sweepdir import Entry, Manifest
from launcher.sweep.folders import Folders, Inheritance, check_folder, settings
from launcher.sweep.inputs import count_validation_tokens
from launcher.sweep.nodes import TorchrunPool
from launcher.sweep.pool import Job, LocalPool
from launcher.sweep.proposals import Proposal, Proposals
from launcher.sweep.slurm import SubmititPool
from launcher.tracking.ranking import (
    MAXIMISED,
    Outcome,
    Scoring,
    as_table,
    choose_metric,
    obstacle,
    outcome_of,
    rank_jobs,
    scoring_of,
    write_csv,
)
from launcher.tracking.seeds import Settings
from launcher.train.resume_hint import resume_arguments


class Pool(Protocol):
    """Runs jobs somewhere: on this machine, on torchrun's nodes or through Slurm."""

    def placement(self, config: Config) -> Placement: ...
    def run(self, jobs: Sequence[Job]) -> bool: ...


class _Ended(BaseException):
    """Ends a sweep from inside a sweeper, which would count any Exception as one failed trial."""


def sweep(proposals: Proposals) -> int:
    """Run the sweep and return its exit status."""
    if "WORLD_SIZE" not in os.environ:
        return _Sweep(proposals, None).run()
    if proposals.submits:
        raise UsageError("A job for Slurm starts its own ranks; use `python -m launcher`, not torchrun.")
    if not is_first_local_rank():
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
            pool = SubmititPool(proposals.for_plugins(shared))
        self.pool = pool or LocalPool(self.options.parallel)
        self.runs: dict[str, RunDirectory] = {}  # of this command's jobs, by name
        self.waiting: list[Job] = []
        self.refused: list[tuple[RunDirectory, UsageError]] = []
        self.scored: list[tuple[Config, Entry]] = []  # this command's jobs, except the refused ones
        self.adds_jobs = False
        self.search: _SearchObjective | None = None

    def run(self) -> int:
        with self._lock():
            common = settings(self.proposals.common, ("vars",))  # the keys that use them are not resolved yet
            self.folders = Folders(self.root, self.options.objective, common, self.proposals.stated)
            self.folders.manifest.limits = {
                "parallel": self.options.parallel,
                "max_jobs": self.options.max_jobs,
            }
            self.inheritance = Inheritance(self.proposals, self.folders)
            if self.proposals.common.get("resume") == "never":
                self.folders.begin_afresh()
            interrupted = False
            try:
                if self.proposals.is_search:
                    self._prepare_search()
                self._run_sweeper()
                if len(self.refused) == len(self.runs) > 0:
                    raise self.refused[0][1]  # a mistake in the command, rather than in one job
                # Jobs that an earlier release began are finished in any case, with no rank if need be.
                if self.adds_jobs and not self.search and self.options.objective != "none":
                    choose_metric(_scorings(self.scored), self.options.objective)
                self._run_waiting()
            except (_Ended, KeyboardInterrupt) as end:
                if isinstance(end.__cause__, LauncherError):
                    raise end.__cause__ from None
                interrupted = True
            return self._finish(interrupted)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Hold the folder. If it was made for a command that is refused, remove it again."""
        made: list[Path] = []
        if isinstance(self.root, Path):
            made = list(takewhile(lambda folder: not folder.exists(), [self.root, *self.root.parents]))
        with suppress(OSError):  # the lock names the cause
            check_folder(self.root)
        refusal = f"Another sweep is running in {self.root}; wait, or give a new run.dir."
        lock = FolderLock(self.root, ".sweep", refusal)
        lock.acquire()
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                if made and not Manifest.file(self.root).exists():
                    (made[0] / ".sweep.lock").unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def _run_sweeper(self) -> None:
        with on_disk(self.root) as folder:
            try:
                self.proposals.ask(folder, self._add)
            finally:
                # Hydra's sweepers write there, with whatever secrets the command holds.
                (folder / "multirun.yaml").unlink(missing_ok=True)
                results = folder / "optimization_results.yaml"
                if results.exists():
                    results.write_text(redact(results.read_text("utf-8")), "utf-8")

    def _prepare_search(self) -> None:
        samples, manifest, hashes = [], self.folders.manifest, self.folders.hashes
        for proposal in self.proposals.samples():
            with suppress(UsageError):  # a trial with these values fails by itself
                config = self.inheritance.load(proposal)
                entry = Entry("", {}, settings(config), tokenizer=hashes.tokenizer(config))
                samples.append((config, entry))
                manifest.inputs |= hashes.of(config)
        self.search = _SearchObjective(_scorings(samples), self.options.objective)
        if self.proposals.remembers_trials:
            self.search.continue_study([outcome_of(self.root, manifest, job) for job in manifest.jobs])

    def _add(self, proposal: Proposal) -> Callable[[], float]:
        """Queue a job. Jobs run when an objective is first needed, so that a batch runs side by side."""
        config = error = None
        try:
            config = self.inheritance.load(proposal)
        except UsageError as mistake:
            error = mistake
        entry = self.folders.assign(proposal.values, config, self.inheritance.template(proposal))
        entry.options = self.inheritance.options(proposal)
        run = RunDirectory(self.root / entry.name)
        if entry.name not in self.runs:
            self.runs[entry.name] = run
            if config:
                self._queue(proposal, entry, Job(run, config))
            elif error:
                self.refused.append((run, error))
        return lambda: self._objective(entry)

    def _queue(self, proposal: Proposal, entry: Entry, job: Job) -> None:
        config = job.config
        if job.finished():
            say(f"{job.name}: finished already")
        else:
            try:
                if job.run.config_file.exists():
                    config = self.inheritance.load(proposal, job.run)
                placement = self.pool.placement(config)
                config.mesh.fit(placement.world, placement.per_node)
            except UsageError as error:
                self.refused.append((job.run, error))
                return
            self.waiting.append(Job(job.run, self._in_folder(config, job.run)))
        self.scored.append((config, entry))
        self.adds_jobs |= all(entry.name != earlier.name for earlier in self.folders.earlier)

    def _in_folder(self, config: Config, run: RunDirectory) -> Config:
        logger = replace(config.logger, group=config.logger.group or self.root.resolve().name)
        return replace(config, run=replace(config.run, dir=str(run.path.absolute())), logger=logger)

    def _objective(self, entry: Entry) -> float:
        assert self.search
        try:
            self._run_waiting()
        except LauncherError as error:
            raise _Ended from error
        try:
            return self.search.value(outcome_of(self.root, self.folders.manifest, entry))
        except UsageError as error:
            raise _Ended from error

    def _run_waiting(self) -> None:
        self.folders.manifest.write(self.root)
        refused, self.refused, waiting, self.waiting = self.refused, [], self.waiting, []
        for run, error in refused:
            run.result_file.unlink(missing_ok=True)
            record_failure(run, error)
            say(f"{run.path.name}: failed. {error}")
        for job in waiting:  # so that a later command may leave out its logger, as a resume may
            remember_destinations(replace(job.config, run=replace(job.config.run, dir=str(self.root))))
        if waiting and not self.pool.run(waiting):
            raise _Ended

    def _finish(self, interrupted: bool) -> int:
        self.folders.manifest.write(self.root)
        _print_ranking(self.root, self.runs)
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
            f"{again} resumes it."
        )
        if failed and not interrupted:
            return EXIT_FAILED
        return EXIT_PREEMPTED


class _SearchObjective:
    """The number that a search such as Optuna minimises, which must be comparable across all trials."""

    def __init__(self, samples: Sequence[Scoring], wanted: str) -> None:
        """Choose the metric by `samples` of the search space, since the later trials are not known yet."""
        if wanted == "none":
            raise UsageError("A search needs a metric to follow; set sweep.objective=auto.")
        try:
            self._metric = choose_metric(samples, wanted)
        except UsageError as error:
            raise UsageError(f"{error} A search cannot do without a ranking.") from None
        self._earlier: list[Scoring] = []

    def continue_study(self, earlier: Sequence[Outcome]) -> None:
        """Require the new trials to be comparable with those that a stored study remembers."""
        for outcome in earlier:
            if outcome.changed:
                raise UsageError(
                    f"{outcome.changed} has changed since the trials that this study remembers; "
                    "set another hydra.sweeper.study_name and another run.dir."
                )
            if outcome.scoring:
                self._earlier.append(outcome.scoring)

    def value(self, outcome: Outcome) -> float:
        """Return the number to minimise. RunError fails this trial, and UsageError ends the search."""
        scoring, metric = outcome.scoring, self._metric
        if scoring and not scoring.is_validated and metric == "eval_loss":
            metric = "loss"
        value = outcome.value(metric)
        if scoring is None or value is None:
            raise RunError(f"{outcome.run.path.name} has no {metric}.")
        cause = obstacle([*self._earlier, scoring], metric)
        if cause:
            raise UsageError(
                f"The trial {outcome.run.path.name} does not compare with the earlier ones, because {cause}. "
                "Keep that key the same in all trials of a study."
            )
        self._earlier.append(scoring)
        return 1 - value if metric in MAXIMISED else value


def _scorings(jobs: Sequence[tuple[Config, Entry]]) -> list[Scoring]:
    """Return how each job will be scored, with its validation tokens if jobs may cut examples differently."""
    scorings = [replace(scoring_of(entry), stopped_at=config.train.stop_at) for config, entry in jobs]
    configs = [config for config, _ in jobs]
    if len({(config.train.seq_len, config.data.overlong, config.data.packing) for config in configs}) == 1:
        return scorings
    counts = count_validation_tokens(configs)
    return [replace(job, validation_tokens=count) for job, count in zip(scorings, counts, strict=True)]


def _print_ranking(root: Location, own_jobs: Collection[str]) -> None:
    """Print the table, and what to do next. `own_jobs` are the names of those that this command composed."""
    ranking = rank_jobs(root)
    ranking.write_csv(root / "summary.csv")
    print(redact(f"\n{ranking.table()}\n"))
    for note in dict.fromkeys(ranking.notes.values()):
        names = [name for name in ranking.notes if ranking.notes[name] == note]
        print(redact(f"{', '.join(names)}: {note}"))
    by_setting = Settings(ranking)
    write_csv(root / "settings.csv", by_setting.rows())
    if by_setting.has_seeds:
        print(redact(f"{as_table(by_setting.rows())}\n\n{by_setting.verdict() or ''}".rstrip()))
    print(redact(f"The table is in {root / 'summary.csv'}"))
    print(f"Draw it:               {_command('report', str(root))}")
    best = ranking.best
    _link_best(root, best.run if best else None)
    if best:
        stored = read_stored_config(best.run.path)
        overrides = resume_arguments(best.run, stored, completed=best.status == "completed")
        if best.run.path.name not in own_jobs:  # its code may be a stranger's
            overrides = [override for override in overrides if override != "run.trust_code=true"]
        print(f"Continue the best job: {_command(*overrides)}")


def _link_best(root: Location, run: RunDirectory | None) -> None:
    """Point the link `best` at that job. An object store has no links, and nor has every disk."""
    link = root / "best"
    if isinstance(link, Path):
        with suppress(OSError):
            if link.is_symlink():
                link.unlink()
            if run:
                link.symlink_to(run.path.name)


def _command(*arguments: str) -> str:
    return redact(shlex.join(["python", "-m", "launcher", *arguments]))
