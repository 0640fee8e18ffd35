"""Hydra's side of a sweep: its sweeper (a grid, or Optuna) turns the command line into jobs."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.config.hydra import compat
from launcher.config.hydra.compose import Composer
from launcher.config.hydra.interpolation import escaped, explained, plain
from launcher.config.hydra.overrides import parse_override
from launcher.config.nodes import may_differ_between_nodes, without_paths
from launcher.config.parse import flatten, parse_section
from launcher.config.paths import expanded
from launcher.config.schema import Config, RunConfig
from launcher.config.sweep import SweepConfig
from launcher.errors import UsageError

_REQUEUES = 100  # after Slurm's time limit; submitit's own default is none

# Takes a job's swept values and a way to get its config; gives back a way to get its objective.
Submit = Callable[[dict[str, Any], Callable[[], Config]], Callable[[], float]]


def asks_for_sweep(composer: Composer, arguments: Sequence[str]) -> bool:
    """Hydra would silently ignore a launcher or a search that comes without -m."""
    of_groups = [text for text in arguments if "." not in text.partition("=")[0] or "hydra." in text[:8]]
    hydra = composer.compose([parse_override(text, sweeping=True) for text in of_groups]).hydra
    return hydra.mode == RunMode.MULTIRUN or any(
        hydra.runtime.choices[f"hydra/{plugin}"] != "basic" for plugin in ("launcher", "sweeper")
    )


class Proposals:
    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        self.composer = composer
        overrides = [parse_override(text, sweeping=not text.startswith("run.dir=")) for text in arguments]
        last_of_each = {override.key_or_group: override for override in overrides}
        overrides = list(last_of_each.values())
        self.tree = composer.compose(overrides)
        hydra = self.tree.hydra
        self._own = [override for override in overrides if not override.is_hydra_override()]
        self._fixed = [override for override in overrides if not override.is_sweep_override()]
        in_yaml = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
        space = [parse_override(text, sweeping=True) for text in in_yaml]
        composer.choices(space)  # a misspelt key would fail every job

        self.common = plain(self.tree, resolve=False)
        with explained():
            self.run_dir = self.tree.run.dir and expanded(str(self.tree.run.dir))
            self.options = parse_section(SweepConfig, OmegaConf.to_object(self.tree.sweep), "sweep.")
            self.timeout = parse_section(RunConfig, {"timeout": self.tree.run.timeout}, "run.").timeout
        self.submits = "submitit" in hydra.launcher._target_
        if not self.submits and hydra.launcher._target_ != compat.basic_launcher()._target_:
            raise UsageError("Of Hydra's launchers only submitit's are supported; see sweep.parallel.")
        self._check_size([*space, *self._own])
        self._set_plugin_defaults({override.key_or_group for override in overrides})

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each key of the command that all nodes must share. No value shows in it."""
        swept = {
            override.key_or_group: override.input_line
            for override in self._own
            if override not in self._fixed
        }
        return {
            key: f"<hash {hashlib.sha256(str(without_paths(key, value)).encode()).hexdigest()[:6]}>"
            for key, value in (flatten(self.common) | swept).items()
            if not may_differ_between_nodes(key)
        }

    def ask(self, root: Path, submit: Submit) -> None:
        """Run the sweeper, which hands each job to `submit`."""
        tree, context = self.for_launcher(root)
        tree.hydra.launcher = compat.basic_launcher()
        objectives: list[_Objective] = []

        def task(_: DictConfig) -> _Objective:
            hydra = HydraConfig.get()
            objectives.append(_Objective(submit(*self._job(hydra.overrides.task, hydra.job.num))))
            return objectives[-1]

        with explained():
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=task, config=tree
            )
            try:
                sweeper.sweep(
                    [str(override.input_line) for override in self._own if not override.is_delete()]
                )
            except ValueError:  # Optuna has no best trial to name when all of them failed
                if not objectives or any(objective.known for objective in objectives):
                    raise

    def for_launcher(self, root: Path) -> tuple[DictConfig, HydraContext]:
        """What Hydra's plugins need, set so that they write no logs and no folders of their own."""
        tree = copy.deepcopy(self.tree)
        tree.hydra.sweep.dir, tree.hydra.sweep.subdir = escaped(str(root.absolute())), "."
        tree.hydra.output_subdir, tree.hydra.job.chdir = None, False
        tree.hydra.hydra_logging = tree.hydra.job_logging = {"version": 1, "root": None}
        return tree, compat.sweep_context(self.composer.loader, tree)

    def _job(self, lines: Sequence[str], number: int) -> tuple[dict[str, Any], Callable[[], Config]]:
        fixed = {override.key_or_group for override in self._fixed}
        varied = [override for line in lines if (override := parse_override(line)).key_or_group not in fixed]
        values = {override.key_or_group: override.value() for override in varied}
        return values, lambda: self.composer.load([*self._fixed, *varied], number)

    def _check_size(self, overrides: list[Override]) -> None:
        limit = self.options.max_jobs
        if (jobs := self.tree.hydra.sweeper.get("n_trials")) is None:
            latest = {override.key_or_group: override for override in overrides}.values()
            jobs = math.prod(self._count(override) for override in latest if override.is_sweep_override())
        if jobs > limit:
            raise UsageError(
                f"This sweep has at least {jobs} jobs, and sweep.max_jobs is {limit}; "
                "sweep fewer values, or raise sweep.max_jobs."
            )
        if jobs == 0:
            raise UsageError("This sweep has no jobs: one of its ranges or globs is empty.")

    def _count(self, override: Override) -> int:
        if not override.is_discrete_sweep():
            raise UsageError(
                f"{override.input_line} is no list of values; add hydra/sweeper=optuna to search it."
            )
        override.config_loader = self.composer.loader  # for glob()
        return sum(1 for _ in islice(override.sweep_string_iterator(), 100 * self.options.max_jobs))

    def _set_plugin_defaults(self, stated: set[str]) -> None:
        """Change those defaults of the plugins that would lose a job or a study."""
        better = {
            "hydra.launcher.max_num_timeout": (0, _REQUEUES),
            "hydra.sweeper.max_failure_rate": (0.0, 1.0),
            # With a seed the same command proposes the same trials, and so finds them done.
            "hydra.sweeper.sampler.seed": (None, 0),
        }
        if self.tree.hydra.sweeper.get("storage") and self.tree.hydra.sweeper.get("study_name"):
            del better["hydra.sweeper.sampler.seed"]  # that study remembers its trials, and wants new ones
        for key, (theirs, ours) in better.items():
            if key not in stated and OmegaConf.select(self.tree, key, default="absent") == theirs:
                OmegaConf.update(self.tree, key, ours)


@dataclass
class _Objective:
    """What a job returns to the sweeper. A search takes `float()` of it, and only then waits for the job."""

    compute: Callable[[], float]
    known: bool = False

    def __float__(self) -> float:
        value, self.known = self.compute(), True
        return value
