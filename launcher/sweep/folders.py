"""Which folder each job of a sweep has, in this command and in every later one."""

import copy
import json
import re
from collections.abc import Collection
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.data import EvalSet, MixPart
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.storage.files import Location, refuse_links
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import restored, storable, without_passwords
from launcher.storage.sweepdir import Entry, Manifest, changed_input
from launcher.sweep.inputs import InputHashes, edited_code
from launcher.tracking.ranking import brief

_NAME_LENGTH = 100
# What is written through an open file or folder, and so would follow a link.
_WRITTEN_IN_PLACE = (".submitit", ".sweep.lease", ".flock", "multirun.yaml", "optimization_results.yaml")


def check_folder(root: Location) -> None:
    """Refuse a folder in which a sweep would overwrite the user's files, or be led to write elsewhere."""
    if RunDirectory(root).config_file.exists():
        raise UsageError(f"{root} holds a single run; give the sweep a run.dir of its own.")
    is_sweep = Manifest.file(root).exists()
    if not is_sweep and (root / "summary.csv").exists():
        raise UsageError(f"A sweep would overwrite {root / 'summary.csv'}; set run.dir to a new folder.")
    if not isinstance(root, Path):
        return
    jobs = [root / entry.name for entry in Manifest.read(root).jobs] if is_sweep else []
    paths = [*(root / name for name in _WRITTEN_IN_PLACE), *jobs, *(job / "console.log" for job in jobs)]
    refuse_links(*paths, complaint="is a link, and a sweep writes only inside its folder; remove the link.")


def settings(config: Config | dict[str, Any], swept: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys that make a job what it is, with values as they read back from JSON."""
    if isinstance(config, Config):
        config = storable(config)
    flat = flatten(without_passwords(config))
    kept = {key: value for key, value in flat.items() if _under(key, swept) or not _is_incidental(key)}
    return json.loads(json.dumps(kept))


class Folders:
    """Gives each job the folder that it had before, or a new one named from what varies."""

    def __init__(
        self, root: Location, objective: str, common: dict[str, Any], stated: Collection[str] | None = None
    ) -> None:
        """`common` has this command's value of each key that it does not sweep. It sets those `stated`."""
        self.root, self.hashes = root, InputHashes()
        self.manifest = Manifest.read(root) if Manifest.file(root).exists() else Manifest(objective, common)
        self.manifest.objective, self.manifest.latest = objective, []
        self.earlier: list[Entry] = []  # the jobs of earlier commands, unless none of them got anywhere
        if all(map(self._empty, self.manifest.jobs)):
            self.manifest.common = common
        else:
            self.earlier = [copy.deepcopy(entry) for entry in self.manifest.jobs if entry.settings]
        self.manifest.common = _with_defaults(self.manifest.common, ("vars",))
        # A key changed since the first command varies too, and must show in names and tables.
        self._changed = {
            key: value
            for key, value in common.items()
            if without_passwords(self.manifest.common.get(key)) != value and (stated is None or key in stated)
        }
        self._taken: dict[str, dict[str, Any]] = {}

    def begin_afresh(self) -> None:
        """For resume=never, which lets only the command that began the sweep go on with it."""
        if self.manifest.jobs and (self._changed or not self.manifest.began_afresh):
            raise UsageError(f"{self.root} holds a sweep, and resume=never; give a new run.dir.")
        self.manifest.began_afresh = True

    def assign(self, values: dict[str, Any], config: Config | None, template: Entry | None = None) -> Entry:
        """Return the job's entry. `config` is None for a job whose overrides do not make one.

        `template` is the earlier job from which it inherits.
        """
        wanted = settings(config, tuple(values)) if config else {}
        inputs = self.hashes.of(config) if config else {}
        shown, as_begun = dict(values), {}
        if template:
            stored = _with_defaults(template.settings, ())
            as_begun = {key: value for key, value in stored.items() if key not in template.values}
        for key, value in self._changed.items():
            is_as_before = key in wanted and key in as_begun and as_begun[key] == wanted[key]
            if not _under(key, (*values,)) and not is_as_before:
                shown[key] = value
        free = [entry for entry in self.manifest.jobs if self._taken.get(entry.name, values) == values]
        alike = [entry for entry in free if self._same_job(entry, values, wanted)]
        for old in alike:
            if config and not old.inputs:
                old.inputs = edited_code(RunDirectory(self.root / old.name), config)
        entry = next((entry for entry in alike if not changed_input(entry.inputs, inputs)), None)
        if not (entry or values) and alike and not self._is_completed(alike[-1]):
            entry = alike[-1]  # one run that was sent to Slurm, which resumes after an edit as any run does
        known, tokenizer = (entry.inputs, entry.tokenizer) if entry else ({}, None)
        entry = entry or next((entry for entry in free if self._replaceable(entry, values)), None)
        if entry is None:
            entry = Entry(self._new_name(shown), shown, wanted)
            self.manifest.jobs.append(entry)
            if alike:
                edited = changed_input(alike[-1].inputs, inputs)
                say(f"{alike[-1].name}: {edited} has changed, so this job runs anew as {entry.name}")
        entry.values, entry.settings, entry.inputs = {**entry.values, **shown}, wanted, known | inputs
        entry.tokenizer = tokenizer or (self.hashes.tokenizer(config) if config else None)
        self.manifest.inputs |= inputs
        if entry.name not in self._taken:
            self.manifest.latest.append(entry.name)
        self._taken[entry.name] = values
        return entry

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

    def _is_completed(self, entry: Entry) -> bool:
        result = RunDirectory(self.root / entry.name).read_result()
        return result is not None and result.status == "completed"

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
        return next(name for name in names if name.lower() not in used and not _is_taken(self.root / name))


def _is_taken(path: Location) -> bool:
    return path.exists() or (isinstance(path, Path) and path.is_symlink())


def _with_defaults(stored: dict[str, Any], swept: tuple[str, ...]) -> dict[str, Any]:
    """A key that the release which wrote these settings did not have counts as having had its default."""
    defaults = settings(Config(), swept)
    mappings = {".".join(key.split(".")[:depth]) for key in stored for depth in (1, 2)}
    filled = {key: value for key, value in defaults.items() if key not in mappings} | stored
    for key, blank in (("data.mix", MixPart(path="x")), ("data.eval_sets", EvalSet(name="x", path="x"))):
        if isinstance(filled.get(key), list):
            filled[key] = [asdict(blank) | entry for entry in filled[key]]
    return filled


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
