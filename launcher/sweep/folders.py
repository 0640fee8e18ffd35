"""Matching a sweep's jobs to their folders, and what a job inherits from the sweep's earlier commands."""

import copy
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.data import EvalSet, MixPart
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten, schema_keys
from launcher.config.schema import Config
from launcher.config.stored import read_inherited
from launcher.storage.files import Location, refuse_links
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import restored, storable, without_passwords
from launcher.storage.sweepdir import Entry, Manifest, changed_input
from launcher.sweep.inputs import InputHashes, edited_code
from launcher.sweep.proposals import Proposal, Proposals
from launcher.tracking.ranking import brief

_NAME_LENGTH = 100
_NOT_STORED = object()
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
    """Return the dotted keys that identify a job, with their values as they read back from JSON."""
    if isinstance(config, Config):
        config = storable(config)
    flat = flatten(without_passwords(config))
    kept = {key: value for key, value in flat.items() if _is_under(key, swept) or not _is_incidental(key)}
    return json.loads(json.dumps(kept))


class Folders:
    """Gives each job the folder that it had before, or a new one named after the values that vary."""

    def __init__(
        self, root: Location, objective: str, common: dict[str, Any], stated: Collection[str] | None = None
    ) -> None:
        """Read or begin the manifest.

        `common` has this command's value of each key that it does not sweep, and `stated` are the keys that
        it sets itself.
        """
        self.root, self.hashes = root, InputHashes()
        self.manifest = Manifest.read(root) if Manifest.file(root).exists() else Manifest(objective, common)
        self.manifest.objective, self.manifest.latest = objective, []
        self.earlier: list[Entry] = []  # the jobs of earlier commands, unless none of them got anywhere
        if all(map(self._saved_nothing, self.manifest.jobs)):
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
        """Apply resume=never, which refuses an existing sweep unless the same command began it."""
        if self.manifest.jobs and (self._changed or not self.manifest.began_afresh):
            raise UsageError(f"{self.root} holds a sweep, and resume=never; give a new run.dir.")
        self.manifest.began_afresh = True

    def assign(self, values: dict[str, Any], config: Config | None, template: Entry | None = None) -> Entry:
        """Return the job's entry. `config` is None for a job whose overrides do not make one.

        `template` is the earlier job from which it inherits.
        """
        wanted = settings(config, tuple(values)) if config else {}
        inputs = self.hashes.of(config) if config else {}
        shown = self._varying_values(values, wanted, template)
        free = [entry for entry in self.manifest.jobs if self._taken.get(entry.name, values) == values]
        alike = [entry for entry in free if self._is_same_job(entry, values, wanted)]
        for old in alike:
            if config and not old.inputs:
                old.inputs = edited_code(RunDirectory(self.root / old.name), config)
        entry = next((entry for entry in alike if not changed_input(entry.inputs, inputs)), None)
        if not (entry or values) and alike and not self._is_completed(alike[-1]):
            entry = alike[-1]  # one run that was sent to Slurm, which resumes after an edit as any run does
        known, tokenizer = (entry.inputs, entry.tokenizer) if entry else ({}, None)
        entry = entry or next((entry for entry in free if self._is_replaceable(entry, values)), None)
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

    def _varying_values(
        self, values: dict[str, Any], wanted: dict[str, Any], template: Entry | None
    ) -> dict[str, Any]:
        """Return the swept `values`, and those that this command changes from the sweep's first command."""
        varying, original = dict(values), {}
        if template:
            stored = _with_defaults(template.settings, ())
            original = {key: value for key, value in stored.items() if key not in template.values}
        for key, value in self._changed.items():
            is_as_before = key in wanted and key in original and original[key] == wanted[key]
            if not _is_under(key, tuple(values)) and not is_as_before:
                varying[key] = value
        return varying

    def _is_same_job(self, entry: Entry, values: dict[str, Any], wanted: dict[str, Any]) -> bool:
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

    def _is_replaceable(self, entry: Entry, values: dict[str, Any]) -> bool:
        """Return True if this job had the same values and saved nothing, so a fixed one may replace it."""
        same = all(key in entry.values and entry.values[key] == values[key] for key in values)
        return same and self._saved_nothing(entry)

    def _is_completed(self, entry: Entry) -> bool:
        result = RunDirectory(self.root / entry.name).read_result()
        return result is not None and result.status == "completed"

    def _saved_nothing(self, entry: Entry) -> bool:
        run = RunDirectory(self.root / entry.name)
        result = run.read_result()
        return not run.checkpoints() and (result is None or result.was_cut_short)

    def _new_name(self, values: dict[str, Any]) -> str:
        """Return an unused folder name that needs no quotes in a shell, an override or a job script."""
        keys = [key.rpartition(".")[2] for key in values]
        if len(set(keys)) < len(keys):
            keys = list(values)
        parts = [f"{key}-{_name_part(value)}" for key, value in zip(keys, values.values(), strict=True)]
        stem = re.sub(r"[^A-Za-z0-9._-]+", "_", "_".join(parts))[:_NAME_LENGTH].strip("._") or "run"
        used = {entry.name.lower() for entry in self.manifest.jobs}
        names = chain([stem], (f"{stem}_{number}" for number in count(2)))
        return next(name for name in names if name.lower() not in used and not _is_taken(self.root / name))


def _is_taken(path: Location) -> bool:
    return path.exists() or (isinstance(path, Path) and path.is_symlink())


def _with_defaults(stored: dict[str, Any], swept: tuple[str, ...]) -> dict[str, Any]:
    """Return stored settings with the default of each key that the release which wrote them lacked."""
    defaults = settings(Config(), swept)
    mappings = {".".join(key.split(".")[:depth]) for key in stored for depth in (1, 2)}
    filled = {key: value for key, value in defaults.items() if key not in mappings} | stored
    for key, blank in (("data.mix", MixPart(path="x")), ("data.eval_sets", EvalSet(name="x", path="x"))):
        if isinstance(filled.get(key), list):
            filled[key] = [asdict(blank) | entry for entry in filled[key]]
    return filled


def _is_incidental(key: str) -> bool:
    """Return True if the key leaves a job the same job, as the mesh and the micro-batch size do."""
    return Trait.INCIDENTAL in traits(key)


def _is_under(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _name_part(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        return brief(Path(value).name)
    return brief(value)


class Inheritance:
    """Composes the jobs of a repeated sweep, in which a key that the command omits keeps its stored value.

    The stored values come from a job that the folder holds. They are those in which that job differs from
    what its options give today, so they cover the keys that the user set and the defaults that have changed
    since.
    """

    def __init__(self, proposals: Proposals, folders: Folders) -> None:
        self._proposals, self._folders = proposals, folders
        self._earlier = folders.earlier
        self._configs: dict[str, dict[str, Any]] = {}

    def template(self, proposal: Proposal) -> Entry | None:
        """Return the stored job that is most like this one, and of equal ones the first."""

        def similarity(entry: Entry) -> tuple[bool, int]:
            shaping = [
                key for key in proposal.values if key in (*proposal.options, "resume", "train.init_from")
            ]
            agreeing = sum(entry.values.get(key) == proposal.values[key] for key in shaping)
            return entry.values == proposal.values, agreeing

        return max(self._earlier, key=similarity, default=None)

    def options(self, proposal: Proposal) -> dict[str, Any]:
        """Return the job's option of each group: the command's, or else the one that the sweep began with."""
        template = self.template(proposal)
        return (self._options_of(template, proposal) if template else {}) | proposal.options

    def load(self, proposal: Proposal, own: RunDirectory | None = None) -> Config:
        """Return the job's config. Given its `own` run, it keeps the incidental keys of that run."""
        template = self.template(proposal)
        if template is None:
            return self._proposals.load(proposal)
        try:
            baseline = self._proposals.settings_of(self._options_of(template, proposal))
            inherited = self._proposals.settings_of(self.options(proposal))
        except UsageError:  # an option of the first command is gone
            baseline, inherited = (self._proposals.settings_of(proposal.options) for _ in range(2))
        has_same_options = baseline == inherited
        runs = [RunDirectory(self._folders.root / entry.name) for entry in (template, *self._earlier)]
        stored_config = self._first_stored_config([own, *runs] if own else runs)
        for key in schema_keys():
            value = self._stored_value(key, template, stored_config, proposal, baseline)
            if value is not _NOT_STORED and value != _get(baseline, key):
                _set(inherited, key, value)
            elif value is _NOT_STORED and has_same_options and Trait.INCIDENTAL not in traits(key):
                _remove(inherited, key)  # its release lacked the key, so a recipe that has gained it yields
        return self._proposals.load(proposal, inherited)

    def _options_of(self, entry: Entry, proposal: Proposal) -> dict[str, Any]:
        """Return a stored job's options. Version 1 kept only swept ones, so the rest are the command's."""
        if entry.options is not None:
            return entry.options
        return {group: entry.values.get(group, option) for group, option in proposal.options.items()}

    def _stored_value(
        self, key: str, template: Entry, config: dict[str, Any], proposal: Proposal, baseline: dict[str, Any]
    ) -> Any:
        """Return the value that a key had in the sweep. Incidental keys come from `config`, a run's."""
        if Trait.INCIDENTAL in traits(key):
            return _get(config, key)
        common = self._folders.manifest.common
        if template.values != proposal.values:
            if Trait.DERIVED in traits(key) and common.get(key) is None:
                return _get(baseline, key)  # this job may derive another value
            if key in template.values and key in common and "${" not in str(common[key]):
                return common[key]
        if key in template.settings:
            return template.settings[key]
        entries = {name: value for name, value in template.settings.items() if name.startswith(f"{key}.")}
        stored = _get(config, key)
        if isinstance(stored, dict) and flatten(stored, f"{key}.") == entries:
            return stored  # which keeps the dots in a name
        mapping: dict[str, Any] = {}
        for name, value in entries.items():
            _set(mapping, name.removeprefix(f"{key}."), value)
        return mapping or _NOT_STORED

    def _first_stored_config(self, runs: Sequence[RunDirectory]) -> dict[str, Any]:
        for run in runs:
            name = run.path.name
            if name not in self._configs:
                self._configs[name] = {}
                with suppress(UsageError):  # it has not started
                    self._configs[name] = read_inherited(str(run.path))
            if self._configs[name]:
                return self._configs[name]
        return {}


def _get(data: Any, key: str) -> Any:
    for name in key.split("."):
        if not isinstance(data, dict) or name not in data:
            return _NOT_STORED
        data = data[name]
    return data


def _set(data: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(data.get(section), dict):
            data[section] = {}
        data = data[section]
    data[name] = value


def _remove(data: dict[str, Any], key: str) -> None:
    section, _, name = key.rpartition(".")
    holder = _get(data, section) if section else data
    if isinstance(holder, dict):
        holder.pop(name, None)
