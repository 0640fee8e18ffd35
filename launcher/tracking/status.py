"""The `status` command: the state of each run under a folder or a URL."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.common.errors import LauncherError, UsageError
from launcher.common.messages import duration
from launcher.storage import journal
from launcher.storage.files import Location
from launcher.storage.lock import is_in_use
from launcher.storage.rundir import RunDirectory, read_stored_config
from launcher.tracking.ranking import as_table, is_number

VERSION = 1
_AT_ONCE = 32  # runs, since each may wait some seconds for a sign of life
_KILLED = "It was killed: no process holds it, and it wrote no result."
_MARKS = {"starts.jsonl", "result.json", "metrics.jsonl", ".lock", ".lease", "config.yaml"}
_REASON_SHOWN = 100  # characters


@dataclass(frozen=True)
class RunStatus:
    dir: str
    status: str  # running, stopped, failed, completed or damaged
    step: int = 0
    steps: int | None = None  # of the whole run
    loss: float | None = None
    tokens_per_s: float | None = None
    checkpoint_step: int | None = None
    checkpoint_age_seconds: float | None = None
    reason: str | None = None


def find_runs(folder: Location) -> Iterator[RunDirectory]:
    """Yield the runs in a folder or below it. Hidden folders and links are passed over."""
    try:
        children = {child.name: child for child in folder.iterdir()}
    except OSError:
        return
    if _MARKS & children.keys() and _is_run(RunDirectory(folder), set(children)):
        yield RunDirectory(folder)
        return
    for name, child in sorted(children.items()):
        is_link = isinstance(child, Path) and child.is_symlink()
        if not name.startswith(".") and not is_link and child.is_dir():
            yield from find_runs(child)


def _is_run(run: RunDirectory, names: set[str]) -> bool:
    """Tell a run from a folder of the user's that has a file of the same name."""
    if "starts.jsonl" in names or {"config.yaml", "metrics.jsonl"} <= names or run.read_result():
        return True
    return bool({".lock", ".lease"} & names) and is_in_use(run.path)  # it is still reading its data


def statuses(folder: Location) -> list[RunStatus]:
    try:
        is_folder = folder.is_dir()
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    if not is_folder:
        raise UsageError(f"{folder} is not a folder; give one that holds runs or sweeps.")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(status_of, find_runs(folder)))


def status_of(run: RunDirectory) -> RunStatus:
    try:
        return _read_status(run)
    except (LauncherError, OSError) as error:
        return RunStatus(str(run.path), "damaged", reason=str(error))


def _read_status(run: RunDirectory) -> RunStatus:
    is_live = is_in_use(run.path)  # first, since a run writes its result before it lets go
    result, last = run.read_result(), journal.last_record(run.metrics_file, having="loss")
    found = RunStatus(
        str(run.path),
        "running",
        int(_number(last.get("step")) or 0),
        loss=_number(last.get("loss")),
        tokens_per_s=_number(last.get("tokens_per_s")),
    )
    for step, checkpoint in list(run.checkpoints().items())[-1:]:
        found = replace(found, checkpoint_step=step)
        with suppress(OSError):  # a live run may have removed it
            found = replace(
                found, checkpoint_age_seconds=max(0, time.time() - _written(checkpoint / "manifest.json"))
            )
    if run.config_file.exists() or not (is_live or result):
        try:
            train = read_stored_config(run.path).get("train")
        except (UsageError, AttributeError, KeyError, TypeError):
            return replace(found, status="damaged", reason="Its config.yaml is missing or cannot be read.")
        found = replace(found, steps=_number(train.get("steps")) if isinstance(train, dict) else None)
    if is_live:
        return found
    if result is None and not run.result_file.exists():
        return replace(found, status="failed", reason=_KILLED)
    if (
        result is None
        or result.status not in ("completed", "stopped", "failed")
        or not is_number(result.step)
    ):
        return replace(found, status="damaged", reason="Its result.json cannot be read.")
    reason = result.reason and str(result.reason)
    return replace(found, status=result.status, step=result.step, loss=_number(result.loss), reason=reason)


def _written(file: Location) -> float:
    return file.stat().st_mtime if isinstance(file, Path) else file.modified()


def _number(value: Any) -> Any:
    return value if is_number(value) else None


def status_table(runs: list[RunStatus]) -> str:
    rows: list[list[Any]] = [["run", "status", "step", "loss", "tokens/s", "last checkpoint", "reason"]]
    for run in runs:
        step = f"{run.step}/{run.steps}" if run.steps else run.step
        saved = None
        if run.checkpoint_age_seconds is not None:
            saved = f"step {run.checkpoint_step}, {duration(run.checkpoint_age_seconds)} ago"
        reason = run.reason or ""
        if len(reason) > _REASON_SHOWN:
            reason = f"{reason[:_REASON_SHOWN]}..."
        speed = run.tokens_per_s and f"{run.tokens_per_s:,.0f}"
        rows.append([run.dir, run.status, step, run.loss, speed, saved, reason])
    return as_table(rows)
