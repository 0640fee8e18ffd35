"""sweep.json: the list of the jobs in a sweep's folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launcher.errors import UsageError
from launcher.storage.files import Location
from launcher.storage.rundir import FORMAT_VERSION, write_atomically
from launcher.storage.secrets import without_passwords


@dataclass
class Entry:
    name: str  # of the job's folder
    values: dict[str, Any]  # of the keys that vary
    settings: dict[str, Any]  # the part of its config that tells it from other jobs


@dataclass
class Manifest:
    """Every job that any command has put in this folder."""

    objective: str
    common: dict[str, Any]  # the first command's value of each key that it did not sweep
    jobs: list[Entry] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    began_afresh: bool = False  # with resume=never, which the same command may then repeat

    @staticmethod
    def file(folder: Location) -> Location:
        return folder / "sweep.json"

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        try:
            stored = json.loads(cls.file(folder).read_bytes())
            manifest = cls(**{**stored, "jobs": [Entry(**entry) for entry in stored["jobs"]]})
            if manifest.objective not in ("eval_loss", "loss"):
                raise ValueError(f"no objective is called {manifest.objective!r}")
            if any(Path(job.name).name != job.name or job.name == ".." for job in manifest.jobs):
                raise ValueError("a job lies outside the folder")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{cls.file(folder)} is damaged ({error}); restore it from a copy.") from None
        return manifest

    def write(self, folder: Location) -> None:
        write_atomically(
            self.file(folder),
            json.dumps(without_passwords(asdict(self)), indent=1, ensure_ascii=False) + "\n",
        )
