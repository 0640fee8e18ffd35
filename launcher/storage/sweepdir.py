"""sweep.json: the list of the jobs in a sweep's folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from launcher.common.errors import UsageError
from launcher.storage.files import Location, write_atomically
from launcher.storage.rundir import RunDirectory
from launcher.storage.secrets import without_passwords
from launcher.storage.upgrade import SWEEP_VERSION, upgrade_sweep


@dataclass
class Entry:
    """One job of a sweep."""

    name: str  # of the job's folder
    values: dict[str, Any]  # of the keys that vary
    settings: dict[str, Any]  # the part of its config that tells it from other jobs
    options: dict[str, Any] | None = None  # that its command chose, by group; None if they are unknown
    inputs: dict[str, str] = field(default_factory=dict)  # a hash of each file or folder that it reads
    tokenizer: str | None = None  # a hash of its tokenizer, if that is known


@dataclass
class Manifest:
    """The content of sweep.json, which lists every job that any command has put in the folder."""

    objective: str
    common: dict[str, Any]  # the first command's value of each key that it did not sweep
    jobs: list[Entry] = field(default_factory=list)
    format_version: int = SWEEP_VERSION
    began_afresh: bool = False  # with resume=never, which the same command may then repeat
    latest: list[str] = field(default_factory=list)  # the names of the last command's jobs
    inputs: dict[str, str] = field(default_factory=dict)  # the newest hash of each input of any job
    limits: dict[str, Any] = field(default_factory=dict)  # the other `sweep` keys of the last command

    @staticmethod
    def file(folder: Location) -> Location:
        return folder / "sweep.json"

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        file = cls.file(folder)
        try:
            stored = json.loads(file.read_bytes())
            if not all(_is_folder_name(job["name"]) for job in stored.get("jobs", [])):
                raise ValueError("a job lies outside the folder")
            stored = upgrade_sweep(stored, file, lambda job: RunDirectory(folder / job).newest_checkpoint())
            return TypeAdapter(cls).validate_python(stored)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise UsageError(f"{file} is damaged ({cause}); restore it from a copy.") from None

    def write(self, folder: Location) -> None:
        write_atomically(
            self.file(folder),
            json.dumps(without_passwords(asdict(self)), indent=1, ensure_ascii=False) + "\n",
        )


def changed_input(old: dict[str, str], new: dict[str, str]) -> str | None:
    """Return the name of the first input whose hash differs between `old` and `new`."""
    return next((name for name in old if new.get(name, old[name]) != old[name]), None)


def _is_folder_name(name: str) -> bool:
    return bool(name) and Path(name).name == name and not name.startswith(".") and "\0" not in name
