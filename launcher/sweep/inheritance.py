"""The config of a job in a sweep that has begun: a key that the command leaves out keeps its stored value.

The stored values come from a job that the folder holds. They are those in which that job differs from what
its options give today, so they cover the keys that the user set and the defaults that have changed since.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.hydra.stored import inherited
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten, schema_keys
from launcher.config.schema import Config
from launcher.storage.rundir import RunDirectory
from launcher.storage.sweepdir import Entry
from launcher.sweep.folders import Folders
from launcher.sweep.proposals import Proposal, Proposals

_NOT_STORED = object()


class Inheritance:
    def __init__(self, proposals: Proposals, folders: Folders) -> None:
        self._proposals, self._folders = proposals, folders
        self._earlier = folders.earlier
        self._configs: dict[str, dict[str, Any]] = {}

    def template(self, proposal: Proposal) -> Entry | None:
        """Return the stored job that is most like this one, and of equal ones the first."""

        def likeness(entry: Entry) -> tuple[bool, int]:
            shaping = [
                key for key in proposal.values if key in (*proposal.options, "resume", "train.init_from")
            ]
            agreeing = sum(entry.values.get(key) == proposal.values[key] for key in shaping)
            return entry.values == proposal.values, agreeing

        return max(self._earlier, key=likeness, default=None)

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
            begun = self._proposals.settings_of(self.options(proposal))
        except UsageError:  # an option of the first command is gone
            baseline, begun = (self._proposals.settings_of(proposal.options) for _ in range(2))
        has_same_options = baseline == begun
        runs = [RunDirectory(self._folders.root / entry.name) for entry in (template, *self._earlier)]
        stored_config = self._first_stored_config([own, *runs] if own else runs)
        for key in schema_keys():
            value = self._stored_value(key, template, stored_config, proposal, baseline)
            if value is not _NOT_STORED and value != _get(baseline, key):
                _set(begun, key, value)
            elif value is _NOT_STORED and has_same_options and Trait.INCIDENTAL not in traits(key):
                _remove(begun, key)  # its release lacked the key, so a recipe that has gained it yields
        return self._proposals.load(proposal, begun)

    def _options_of(self, entry: Entry, proposal: Proposal) -> dict[str, Any]:
        """Version 1 stored only the swept options, so the others are taken to be the command's."""
        if entry.options is not None:
            return entry.options
        return {group: entry.values.get(group, option) for group, option in proposal.options.items()}

    def _stored_value(
        self, key: str, template: Entry, config: dict[str, Any], proposal: Proposal, baseline: dict[str, Any]
    ) -> Any:
        """Return the key's first value. `config` is a stored run's, for the incidental keys."""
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
        if isinstance(whole := _get(config, key), dict) and flatten(whole, f"{key}.") == entries:
            return whole  # which keeps the dots in a name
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
                    self._configs[name] = inherited(str(run.path))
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
