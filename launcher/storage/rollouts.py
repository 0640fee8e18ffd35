"""The files in a run's rollouts/ folder: one for each step, with a line of JSON for each sample."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.common.errors import UsageError
from launcher.storage.files import write_atomically, writing
from launcher.storage.rundir import RunDirectory

VERSION = 1


def write_rollouts(run: RunDirectory, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
    """Save a step's rollouts, and first remove those of later steps, which came from other weights."""
    lines = [json.dumps({"version": VERSION, **sample}, default=str) + "\n" for sample in samples]
    with writing(run.rollouts_file(step)):
        run.rollouts_dir.mkdir(parents=True, exist_ok=True)
        for saved, file in run.rollout_files().items():
            if saved > step:
                file.unlink(missing_ok=True)
        write_atomically(run.rollouts_file(step), "".join(lines))


def read_rollouts(run: RunDirectory, step: int) -> list[dict[str, Any]]:
    """Return the saved samples of a step, which are none if it has no file."""
    file = run.rollouts_file(step)
    try:
        samples = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
        versions = {sample.pop("version") for sample in samples}
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        raise UsageError(
            f"{file} is damaged or cannot be read; delete it to sample that step again."
        ) from None
    if versions - {VERSION}:
        raise UsageError(f"{file} was written by a later release; upgrade meshlaunch, or delete that file.")
    return samples


def prune_rollouts(run: RunDirectory, last_step: int) -> None:
    """Remove the rollouts up to that step."""
    with writing(run.rollouts_dir):
        for step, file in run.rollout_files().items():
            if step <= last_step:
                file.unlink(missing_ok=True)
