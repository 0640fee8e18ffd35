"""The `report` command: one page for any runs and sweeps, finished or not, which works offline."""

import base64
import hashlib
import json
import math
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from launcher.common.errors import LauncherError, UsageError
from launcher.common.messages import duration
from launcher.common.redaction import redact
from launcher.config.keys import Trait, traits
from launcher.config.mesh import DIMENSIONS
from launcher.config.parse import flatten
from launcher.storage.files import Location, write_atomically
from launcher.storage.results import (
    TaskScore,
    best_steps,
    phase_starts,
    read_scores,
    read_task_records,
    read_wall_time,
)
from launcher.storage.rollouts import read_rollouts
from launcher.storage.rundir import RunDirectory, locate, read_records, read_stored_config
from launcher.storage.secrets import without_passwords
from launcher.storage.sweepdir import Manifest
from launcher.tracking.curves import axes_of, read_series
from launcher.tracking.diagnosis import QUANTITIES, BlowUp, Spike, find_blow_ups, find_spikes, read_layers
from launcher.tracking.ranking import Ranking, brief, is_number, rank_jobs
from launcher.tracking.seeds import Settings
from launcher.tracking.sinks import FIELDS
from launcher.tracking.status import RunStatus, find_runs, status_of

_GROUPS_SHOWN, _SAMPLES_SHOWN = 3, 8  # of a step's rollouts, and of each group
_SHOWN_PER_DIMENSION = 4  # of a mesh
_DETAILED_RUNS = 10  # with more, the maps of their layers get coarser
_COLOURS = ("#0b62d6", "#e8710a", "#1a9850", "#d6336c", "#7048e8", "#0ca6b8", *qualitative.Dark24)
_TRAINING = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Throughput (tokens per second)",
    "peak_memory_bytes": "Peak memory (bytes)",
}
_VALIDATION = {
    "eval_loss": "Validation loss",
    "eval_bits_per_byte": "Validation bits per byte",
    "eval_accuracy": "Validation token accuracy",
    "eval_reward": "Validation reward",
}
_FINAL = ("loss", *_VALIDATION, "eval_cross_entropy", "eval_reward_accuracy", "tokens")


@dataclass(frozen=True)
class Box:
    """A box in the drawing of a mesh: one rank, or the boxes along `dimension`. None stands for a gap."""

    dimension: str = ""
    inside: tuple["Box | None", ...] = ()
    rank: int = 0


@dataclass
class Run:
    """What the page shows of one run."""

    directory: RunDirectory
    name: str
    colour: str
    status: RunStatus
    problem: str | None = None  # why it could not be read in full
    config: dict[str, Any] = field(default_factory=dict)
    final: dict[str, Any] = field(default_factory=dict)  # the last value of each score
    drawn: dict[str, Any] = field(default_factory=dict)  # for the script
    spikes: list[Spike] = field(default_factory=list)
    blow_ups: list[BlowUp] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    tasks: list[tuple[int, TaskScore]] = field(default_factory=list)
    starts: list[dict[str, Any]] = field(default_factory=list)
    groups: list[tuple[int, list[dict[str, Any]]]] = field(default_factory=list)

    @property
    def preview(self) -> str:
        """The command that shows a step's data, without the step."""
        return redact(shlex.join(["python", "-m", "launcher", "preview", str(self.directory.path), "--step"]))


def write_report(*folders: Location, out: Location | None = None) -> Location:
    """Write one page for runs, sweeps and folders of them. By default it is report.html in the first."""
    sweeps, directories, problems = _find(folders)
    with ThreadPoolExecutor(32) as pool:
        statuses = list(pool.map(status_of, directories))
    runs = [
        Run(*parts)
        for parts in zip(directories, _names(directories), cycle(_COLOURS), statuses, strict=False)
    ]
    for run in runs:
        try:
            _read(run, len(runs))
        except (LauncherError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            run.problem = f"It is damaged, and is shown only in part ({error})."
    if out is None:
        out = (
            directories[0].path if not sweeps and len(folders) == len(runs) == 1 else folders[0]
        ) / "report.html"
    page = _render(", ".join(folder.resolve().name for folder in folders), runs, sweeps, problems)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page)
    except OSError as error:
        raise UsageError(
            f"{out} cannot be written ({error.strerror}); name another file with --out."
        ) from None
    return out


def _find(folders: Sequence[Location]) -> tuple[dict[str, Ranking], list[RunDirectory], list[str]]:
    """Return the sweeps by name, each run once, and what is wrong with the folders that gave none."""
    runs: dict[str, RunDirectory] = {}
    sweeps, errors = {}, []
    for folder in folders:
        try:
            if Manifest.file(folder).exists():
                sweeps[str(folder)] = rank_jobs(folder)
                found = [job.run for job in sweeps[str(folder)].jobs if job.run.path.exists()]
            else:
                found = list(find_runs(folder)) or [locate(folder)[0]]
        except UsageError as error:
            if len(folders) == 1 or not folder.exists():
                raise
            errors.append(error)
            found = list(find_runs(folder))
        runs |= {str(run.path.resolve()): run for run in found}
    if errors and not runs:
        raise errors[0]
    return sweeps, list(runs.values()), list(map(str, errors))


def _names(directories: list[RunDirectory]) -> list[str]:
    """Return each run's folder, with as many of those above it as it takes to tell the runs apart."""
    parts = [PurePosixPath(str(directory.path.resolve())).parts for directory in directories]

    def name(own: tuple[str, ...]) -> str:
        depth = 1
        while depth < len(own) and sum(other[-depth:] == own[-depth:] for other in parts) > 1:
            depth += 1
        return "/".join(own[-depth:])

    return list(map(name, parts))


def _read(run: Run, runs: int) -> None:
    """Fill in a run's fields, the most useful first, so that damage to one file loses little."""
    directory = run.directory
    series = read_series(directory.metrics_file)
    names = [*_FINAL, *(name for name in series if name.startswith("task/") and not name.endswith("_stderr"))]
    run.final = {name: float(series[name].values[-1]) for name in names if name in series}
    if "eval_reward" in series:  # then the validation loss is only its negative
        run.final.pop("eval_loss", None)
        series = {name: one for name, one in series.items() if not name.startswith("eval_loss")}
    hidden = set(FIELDS) - {*_TRAINING, *_VALIDATION, "worst_loss", "worst_grad_norm"}
    curves = {
        name: one.drawn()
        for name, one in series.items()
        if name not in hidden and not name.endswith("_stderr")
    }
    run.drawn = {"curves": curves, "axes": axes_of(series)}
    run.spikes = find_spikes(series)
    with suppress(UsageError):  # its status says so
        run.config = flatten(without_passwords(read_stored_config(directory.path)))
    run.starts, run.seconds = read_records(directory.starts_file), read_wall_time(directory)
    phases = list(filter(is_number, phase_starts(directory)))
    resumes = {start["step"] for start in run.starts if is_number(start.get("step"))} - {0, *phases}
    run.drawn |= {"phases": phases, "resumes": sorted(resumes)}
    best = best_steps(read_scores(directory))
    if best:
        run.final["best step"] = best[0]
    histories = read_layers(directory)
    run.drawn["layers"] = {name: one.drawn(min(1, _DETAILED_RUNS / runs)) for name, one in histories.items()}
    run.blow_ups = find_blow_ups(histories)
    run.tasks = [(record.step, score) for record in read_task_records(directory) for score in record.scores]
    run.final |= {score.name: score.value for _, score in sorted(run.tasks, key=lambda entry: entry[0])}
    if runs <= _DETAILED_RUNS:
        run.groups = _sample_groups(directory)


def _render(title: str, runs: list[Run], sweeps: dict[str, Ranking], problems: list[str]) -> str:
    names = sorted({name for run in runs for name in run.drawn.get("curves", ())})
    scored = [name for name in names if name.startswith(("eval_", "task/"))]
    training = _TRAINING | {name: name for name in names if name not in (*scored, *FIELDS)}
    scored.sort(key=lambda name: [*_VALIDATION, name.partition("/")[0]].index(name.partition("/")[0]))
    data = {
        "runs": [
            {"name": run.name, "colour": run.colour, "preview": run.preview, **run.drawn} for run in runs
        ],
        "scatters": [_scatter(ranking, key, runs) for ranking in sweeps.values() for key in ranking.keys],
    }
    folder = Path(__file__).parent
    scripts = [get_plotlyjs().replace("</script", r"<\/script"), (folder / "report.js").read_text("utf-8")]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"brief": brief, "duration": duration}
    return environment.from_string((folder / "report.html.jinja").read_text("utf-8")).render(
        title=title,
        runs=runs,
        problems=problems,
        finals=list(dict.fromkeys(name for run in runs for name in run.final)),
        differing=_differing_keys(runs),
        sweeps=[(name, ranking, Settings(ranking)) for name, ranking in sweeps.items()],
        training=sorted(training.items(), key=lambda chart: chart[0].partition("/")[0] != "reward"),
        validation=[(name, _validation_title(name)) for name in scored or ["eval_loss"]],
        logged=names,
        quantities=QUANTITIES,
        activities=list(dict.fromkeys(name for run in runs for name in run.seconds)),
        meshes=_meshes(runs),
        scatters=data["scatters"],
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _validation_title(name: str) -> str:
    key, _, part = name.partition("/")
    if key == "task":
        return part.replace("/", ": ", 1)
    return _VALIDATION.get(key, key) + (f": {part}" if part else "")


def _differing_keys(runs: list[Run]) -> list[str]:
    """Return the keys in which the runs differ, those that decide the result first."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("run.dir", "resume"))
    differing = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    return sorted(differing, key=lambda key: Trait.INCIDENTAL in traits(key))


def _scatter(ranking: Ranking, key: str, runs: list[Run]) -> dict[str, Any]:
    """Return the points of a sweep's metric against one swept key."""
    numbers = {str(run.directory.path.resolve()): number for number, run in enumerate(runs)}
    jobs = [job for job in ranking.jobs if job.objective is not None]
    values = [job.values[key] for job in jobs]
    return {
        "title": f"{ranking.objective} against {key}",
        "values": values if all(map(is_number, values)) else list(map(brief, values)),
        "scores": [job.objective for job in jobs],
        "runs": [numbers[str(job.run.path.resolve())] for job in jobs],
    }


def _sample_groups(run: RunDirectory) -> list[tuple[int, list[dict[str, Any]]]]:
    """Return the step and the samples of a few groups, from the latest and the earliest saved rollouts."""
    steps, groups = list(run.rollout_files()), []
    for step in dict.fromkeys(steps[-1:] + steps[:1]):
        with suppress(UsageError):  # a running job may have replaced the file
            samples = read_rollouts(run, step)
            for place in range(_GROUPS_SHOWN):
                group = [sample for sample in samples if sample.get("place") == place][:_SAMPLES_SHOWN]
                if group:
                    groups.append(
                        (step, [{**sample, "prompt": _last_turn(sample["prompt"])} for sample in group])
                    )
    return groups


def _last_turn(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content", prompt[-1]))


def _meshes(runs: list[Run]) -> list[tuple[dict[str, int], Box, list[str]]]:
    """Return each distinct mesh once, with its degrees above 1, its drawing, and who used it."""
    users: dict[tuple[tuple[str, int], ...], dict[str, None]] = {}
    for run in runs:
        for start in run.starts:
            mesh = start.get("mesh")
            if isinstance(mesh, dict):
                degrees = tuple((d, mesh[d]) for d in DIMENSIONS if type(mesh.get(d)) is int and mesh[d] > 1)
                users.setdefault(degrees, {})[run.name if runs[1:] else f"from step {start.get('step')}"] = (
                    None
                )
    return [(dict(degrees), _box(degrees), list(names)) for degrees, names in users.items()]


def _box(degrees: tuple[tuple[str, int], ...], first_rank: int = 0) -> Box:
    if not degrees:
        return Box(rank=first_rank)
    (name, size), inner = degrees[0], degrees[1:]
    stride = math.prod(degree for _, degree in inner)
    shown = range(size) if size <= _SHOWN_PER_DIMENSION else (0, 1, None, size - 1)
    return Box(name, tuple(None if i is None else _box(inner, first_rank + i * stride) for i in shown))
