"""Turning a command line into jobs with Hydra's sweeper, which is a grid or Optuna."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.config.commands import SweepConfig
from launcher.config.hydra import compat
from launcher.config.hydra.compose import compose_config
from launcher.config.hydra.interpolation import escaped, plain, usage_errors
from launcher.config.hydra.layers import Composer
from launcher.config.hydra.overrides import parse_override
from launcher.config.keys import may_differ_between_nodes, without_paths
from launcher.config.parse import expanded, flatten, parse_section
from launcher.config.schema import Config, RunConfig
from launcher.storage.files import location
from launcher.storage.secrets import without_passwords
from launcher.storage.sweepdir import Manifest

_REQUEUES = 100  # after Slurm's time limit; submitit's own default is none


@dataclass(frozen=True)
class Proposal:
    """One job, as the sweeper proposes it."""

    values: dict[str, Any]  # of the swept keys
    options: dict[str, Any]  # the option that the command chooses for this job in each group
    overrides: list[Override]
    number: int


Submit = Callable[[Proposal], Callable[[], float]]  # takes a job, and returns a way to get its objective


def asks_for_sweep(composer: Composer, arguments: Sequence[str]) -> bool:
    """Return True if the command needs a sweep even without -m, as a launcher or a search does.

    Hydra itself would silently ignore them.
    """
    overrides = []
    for text in arguments:
        key = text.partition("=")[0].lstrip("+~")
        if "." not in key or key.startswith("hydra."):
            overrides.append(parse_override(text, sweeping=True))
    hydra = composer.compose(overrides).hydra
    return hydra.mode == RunMode.MULTIRUN or any(
        hydra.runtime.choices[f"hydra/{plugin}"] != "basic" for plugin in ("launcher", "sweeper")
    )


class Proposals:
    """The command of a sweep: its checked settings, and the jobs that its sweeper proposes."""

    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        self.composer = composer
        self._settings: dict[tuple[str, ...], dict[str, Any]] = {}  # by the options that give them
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

        self._space = {
            override.key_or_group: override
            for override in (*space, *self._own)  # a key that the command sets leaves the search
        }
        self.common, self.stated = plain(self.tree, resolve=False), set(composer.stated(self._fixed))
        with usage_errors():
            self.run_dir = self.tree.run.dir and expanded(str(self.tree.run.dir))
            options = OmegaConf.to_object(self.tree.sweep)
            assert isinstance(options, dict)
            self.options = parse_section(SweepConfig, options | self._stored_options(), "sweep.")
            self.timeout = parse_section(RunConfig, {"timeout": self.tree.run.timeout}, "run.").timeout
        self.submits = "submitit" in hydra.launcher._target_
        if not self.submits and hydra.launcher._target_ != compat.basic_launcher()._target_:
            raise UsageError("Of Hydra's launchers only submitit's are supported; see sweep.parallel.")
        self.is_search = hydra.sweeper.get("n_trials") is not None
        self.remembers_trials = bool(hydra.sweeper.get("storage") and hydra.sweeper.get("study_name"))
        direction = hydra.sweeper.get("direction", "minimize")
        if getattr(direction, "name", direction) != "minimize":
            raise UsageError(
                "A search is told one number, which is better when it is lower; leave out "
                "hydra.sweeper.direction, and choose the metric with sweep.objective."
            )
        self._check_size()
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

    def load(self, proposal: Proposal, sweep_settings: dict[str, Any] | None = None) -> Config:
        return compose_config(
            self.composer, proposal.overrides, proposal.number, sweep_settings=sweep_settings
        )

    def settings_of(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return every key, unresolved, as these options of groups set it with no other override."""
        if not options.keys() <= self.composer.options.keys():
            raise UsageError("The stored sweep names a group that does not exist.")
        lines = tuple(f"{group}={_as_override(option)}" for group, option in options.items())
        if lines not in self._settings:
            tree = self.composer.compose(list(map(parse_override, lines)))
            self._settings[lines] = plain(tree, resolve=False)
        return copy.deepcopy(self._settings[lines])

    def samples(self) -> list[Proposal]:
        """Return jobs that vary one key of a search at a time, over its choices or the ends of its range."""
        swept = [override for override in self._space.values() if override.is_sweep_override()]
        lines = [[f"{key.get_key_element()}={value}" for value in self._sample_values(key)] for key in swept]
        first = [choices[0] for choices in lines]
        jobs = [first]
        for index, choices in enumerate(lines):
            jobs += [[*first[:index], line, *first[index + 1 :]] for line in choices[1:]]
        return [self._proposal(job, 0) for job in jobs]

    def ask(self, root: Path, submit: Submit) -> None:
        """Run the sweeper, which hands each job to `submit`."""
        tree = self.for_plugins(root)
        context = compat.sweep_context(self.composer.loader, tree)
        tree.hydra.launcher = compat.basic_launcher()
        objectives: list[_Objective] = []

        def task(_: DictConfig) -> _Objective:
            hydra = HydraConfig.get()
            objectives.append(_Objective(submit(self._proposal(hydra.overrides.task, hydra.job.num))))
            return objectives[-1]

        with usage_errors():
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

    def for_plugins(self, root: Path) -> DictConfig:
        """Return the config of Hydra's plugins, set so that they write no logs or folders of their own."""
        tree = copy.deepcopy(self.tree)
        tree.hydra.sweep.dir, tree.hydra.sweep.subdir = escaped(str(root.absolute())), "."
        tree.hydra.output_subdir, tree.hydra.job.chdir = None, False
        tree.hydra.hydra_logging = tree.hydra.job_logging = {"version": 1, "root": None}
        return tree

    def _proposal(self, lines: Sequence[str], number: int) -> Proposal:
        fixed = {override.key_or_group for override in self._fixed}
        varied = [override for line in lines if (override := parse_override(line)).key_or_group not in fixed]
        values = {override.key_or_group: override.value() for override in varied}
        overrides = [*self._fixed, *varied]
        chosen = {given.key_or_group: given.value() for given in overrides if not given.is_delete()}
        options = {
            group: option
            for group, option in chosen.items()
            if group in self.composer.options and isinstance(option, str | list)
        }
        return Proposal(without_passwords(values), options, overrides, number)

    def _stored_options(self) -> dict[str, Any]:
        """Return the `sweep` keys of the folder's last command that this one does not state."""
        with suppress(OSError):  # the lock names the cause
            if self.run_dir and Manifest.file(location(self.run_dir)).exists():
                manifest = Manifest.read(location(self.run_dir))
                stored = {**manifest.limits, "objective": manifest.objective}
                return {name: value for name, value in stored.items() if f"sweep.{name}" not in self.stated}
        return {}

    def _sample_values(self, override: Override) -> list[object]:
        if override.is_interval_sweep():
            interval: Any = override.value()
            return [interval.start, interval.end]
        override.config_loader = self.composer.loader  # for glob()
        values = list(islice(override.sweep_string_iterator(), self.options.max_jobs))
        return [values[0], values[-1]] if override.is_range_sweep() else [*values]

    def _check_size(self) -> None:
        limit = self.options.max_jobs
        jobs = self.tree.hydra.sweeper.get("n_trials")
        if jobs is None:
            jobs = math.prod(self._count(key) for key in self._space.values() if key.is_sweep_override())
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
        if self.remembers_trials:
            del better["hydra.sweeper.sampler.seed"]  # that study remembers its trials, and wants new ones
        for key, (theirs, ours) in better.items():
            if key not in stated and OmegaConf.select(self.tree, key, default="absent") == theirs:
                OmegaConf.update(self.tree, key, ours)


def _as_override(option: object) -> str:
    return f"[{','.join(map(str, option))}]" if isinstance(option, list) else str(option)


@dataclass
class _Objective:
    """The lazy result of a job. A search takes `float()` of it, and only then waits for the job."""

    compute: Callable[[], float]
    known: bool = False

    def __float__(self) -> float:
        value, self.known = self.compute(), True
        return value
