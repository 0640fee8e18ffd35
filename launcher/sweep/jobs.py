"""The jobs of a sweep: which folder each has, whether it is done, and running one."""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from launcher.config.hydra.rivals import began_by_steps
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.errors import Interrupted, LauncherError, UsageError
from launcher.launch import processes
from launcher.launch.ranks import Placement, supervise
from launcher.launch.training import train_as_rank
from launcher.redaction import redact
from launcher.storage.failure import record_failure
from launcher.storage.files import Location
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import restored, storable, without_passwords
from launcher.storage.sweepdir import Entry, Manifest
from launcher.tracking.report_sweep import brief

_NAME_LENGTH = 100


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


def settings(config: Config | dict[str, Any], swept: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys that make a job what it is, with values as they read back from JSON."""
    if isinstance(config, Config):
        config = storable(config)
    flat = flatten(without_passwords(config))
    kept = {key: value for key, value in flat.items() if _under(key, swept) or not _is_incidental(key)}
    return json.loads(json.dumps(kept))


class Folders:
    """Gives each job the folder that it had before, or a new one named from what varies."""

    def __init__(self, root: Location, objective: str, common: dict[str, Any]) -> None:
        self.root = root
        if RunDirectory(root).config_file.exists():
            raise UsageError(f"{root} holds a single run; give the sweep a run.dir of its own.")
        self.manifest = Manifest.read(root) if Manifest.file(root).exists() else Manifest(objective, common)
        self.manifest.objective = objective
        if began_by_steps(self.manifest.common, common.get("train.steps")):
            common = common | {"train.epochs": None}
        if all(map(self._empty, self.manifest.jobs)):
            self.manifest.common = common
        self.manifest.common = _with_defaults(self.manifest.common, ("vars",))
        # A key changed since the first command varies too, and must show in names and tables.
        self._changed = {
            key: value
            for key, value in common.items()
            if without_passwords(self.manifest.common.get(key)) != value
        }
        self._taken: dict[str, dict[str, Any]] = {}

    def begin_afresh(self) -> None:
        """For resume=never, which lets only the command that began the sweep go on with it."""
        if self.manifest.jobs and (self._changed or not self.manifest.began_afresh):
            raise UsageError(f"{self.root} holds a sweep, and resume=never; give a new run.dir.")
        self.manifest.began_afresh = True

    def assign(self, values: dict[str, Any], config: Config | None) -> RunDirectory:
        """`config` is None for a job whose overrides do not make one."""
        wanted = settings(config, tuple(values)) if config else {}
        shown = {
            **values,
            **{key: value for key, value in self._changed.items() if not _under(key, (*values,))},
        }
        free = [entry for entry in self.manifest.jobs if self._taken.get(entry.name, values) == values]
        entry = next((entry for entry in free if self._same_job(entry, values, wanted)), None)
        entry = entry or next((entry for entry in free if self._replaceable(entry, values)), None)
        if entry is None:
            entry = Entry(self._new_name(shown), shown, wanted)
            self.manifest.jobs.append(entry)
        entry.values, entry.settings = {**entry.values, **shown}, wanted
        self._taken[entry.name] = values
        return RunDirectory(self.root / entry.name)

    def _same_job(self, entry: Entry, values: dict[str, Any], wanted: dict[str, Any]) -> bool:
        agrees = all(entry.values.get(key, value) == value for key, value in values.items())
        if not (agrees and wanted and entry.settings):
            return False
        # An incidental key that is swept only now: the old job does not say which value it had.
        if any(_is_incidental(key) and key not in entry.values for key in values):
            return False
        stored = _with_defaults(entry.settings, tuple(values))
        keys = {*wanted, *settings(stored)}
        # Version 0.1 stored what came from the environment as it was.
        stored, wanted = without_passwords(restored(stored)), without_passwords(restored(wanted))
        return all(stored.get(key) == wanted.get(key) for key in keys)

    def _replaceable(self, entry: Entry, values: dict[str, Any]) -> bool:
        """Whether this job had the same values, and got nowhere with a config that has since been mended."""
        same = all(key in entry.values and entry.values[key] == values[key] for key in values)
        return same and self._empty(entry)

    def _empty(self, entry: Entry) -> bool:
        run = RunDirectory(self.root / entry.name)
        result = run.read_result()
        return not run.checkpoints() and (result is None or result.was_cut_short)

    def _new_name(self, values: dict[str, Any]) -> str:
        """A name that needs no quotes in a shell, an override or a job script."""
        keys = [key.rpartition(".")[2] for key in values]
        if len(set(keys)) < len(keys):
            keys = list(values)
        parts = [f"{key}-{_in_a_name(value)}" for key, value in zip(keys, values.values(), strict=True)]
        stem = re.sub(r"[^A-Za-z0-9._-]+", "_", "_".join(parts))[:_NAME_LENGTH].strip("._") or "run"
        used = {entry.name.lower() for entry in self.manifest.jobs}
        names = chain([stem], (f"{stem}_{number}" for number in count(2)))
        return next(name for name in names if name.lower() not in used and not (self.root / name).exists())


def _with_defaults(stored: dict[str, Any], swept: tuple[str, ...]) -> dict[str, Any]:
    """A key that the release which wrote these settings did not have counts as having had its default."""
    defaults = settings(Config(), swept)
    mappings = {".".join(key.split(".")[:depth]) for key in stored for depth in (1, 2)}
    return {key: value for key, value in defaults.items() if key not in mappings} | stored


def _is_incidental(key: str) -> bool:
    """So a sweep can be restarted on other hardware, or with a smaller micro-batch."""
    return Trait.INCIDENTAL in traits(key)


def _under(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _in_a_name(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        return brief(Path(value).name)
    return brief(value)
