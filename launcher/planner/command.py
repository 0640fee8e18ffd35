"""The `plan` command: its tables, its JSON, and its dry run of a training step."""

import json
import shlex
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.overrides import TorchFunctionMode

from launcher.checkpoint.state import Progress
from launcher.common import compat
from launcher.common.errors import RunError, UsageError
from launcher.common.messages import reader_may_quit
from launcher.config.schema import Config, TrainConfig
from launcher.config.step import ObjectiveConfig, OptimConfig
from launcher.data.sequences import Sequences
from launcher.parallel.mesh import Mesh
from launcher.parallel.precision import DTYPES
from launcher.parallel.world import World
from launcher.planner.blocks import spec_without_data
from launcher.planner.cluster import GIB, Cluster, present_device
from launcher.planner.search import (
    LARGEST_WORLD,
    OFFLOADS,
    Candidate,
    Planner,
    cheapest_change,
    quicker_than_offload,
)
from launcher.planner.strategy import Setting
from launcher.train.model import shard_model
from launcher.train.step import TrainStep

_LAYOUT_COLUMNS = (
    *("", "mesh", "recompute", "offload", "micro-batch\n× times"),
    *("peak\nGiB", "headroom\nGiB", "host\nGiB", "s/step\n(estimate)"),
)
_DETAIL_COLUMNS = (
    *("", "parameters", "gradients", "optimizer", "activations", "buffers"),
    *("host:\noffload", "host:\ncheckpoint", "sent in\nnode", "sent between\nnodes"),
)
_BILLION = 10**9
_MOST_GROWTH = 8
T = TypeVar("T")
_READS = {torch.Tensor.item: 1, torch.Tensor.__float__: 1.0}


def plan(config: Config, stated: Collection[str], given: Sequence[str]) -> None:
    """`given` are the user's own overrides, which each entry's begin with."""
    world = config.plan.world or config.run.nproc
    cluster = Cluster.described(config.plan, world, present_device(config))
    world = world or cluster.per_node
    planner = Planner(config, cluster, stated)
    print(_heading(planner, world), flush=True)

    entries = planner.best(world, config.plan.top)
    if config.plan.json and "plan.json" in stated:  # a stored config must not choose a file to overwrite
        _write(Path(config.plan.json).expanduser(), [_as_json(planner, entry, given) for entry in entries])
    if not entries:
        raise RunError(_nothing_fits(planner, world))
    with reader_may_quit():
        _print_entries(planner, entries)
    if config.plan.dry_run:
        ranks = dry_run(entries[0].setting)
        print(f"\nThe training step of entry 1 ran on fake ranks {', '.join(map(str, ranks))} of {world}.")


def _print_entries(planner: Planner, entries: list[Candidate]) -> None:
    print(_layouts(planner, entries))
    print("\nIn GiB: the parts of the peak and of a rank's host memory, and what a device sends in a step.\n")
    print(_details(entries))
    print("\nAdd to your overrides:")
    for number, entry in enumerate(entries, 1):
        print(f"{number:>3}  {shlex.join(overrides(entry))}", flush=True)
    if change := quicker_than_offload(planner, entries[0]):
        print(
            f"\nThese settings fit only by offload. The run is quicker with {_describe(*change)}.", flush=True
        )


def overrides(entry: Candidate) -> list[str]:
    setting, config = entry.setting, entry.setting.config
    lines = [f"mesh.{name}={degree}" for name, degree in setting.shape.record().items()]
    if setting.shape.ep == 1 and setting.shares.experts:
        lines.append("mesh.ep=1")
    lines += [f"recompute={config.recompute.mode}", f"offload={_offload_name(config)}"]
    lines += [f"train.micro_batch={config.train.micro_batch}"]
    # Left at `auto`, the trainer would choose these two by the memory that it finds.
    if config.plan.memory_gib or config.fsdp.accumulate != "auto":
        lines += setting.fsdp_overrides()
    return lines


def _offload_name(config: Config) -> str:
    return next(name for name, offload in OFFLOADS.items() if offload == config.offload)


def _heading(planner: Planner, world: int) -> str:
    cluster, train = planner.cluster, planner.config.train
    return (
        f"Model:    {planner.shares.size:,} parameters, computing in "
        f"{str(planner.traces.dtype).removeprefix('torch.')}\n"
        f"Batch:    {train.largest_batch:,} rows of {train.seq_len:,} tokens\n"
        f"Devices:  {world} × {cluster.figures.name}, {cluster.per_node} to a node; "
        f"tensors may take {_gib(planner.budget)} of each one's {_gib(cluster.memory)} GiB\n"
    )


def _run_tokens(train: TrainConfig) -> int | None:
    """Return the tokens of the whole run, or None if only its data can tell."""
    if train.epochs:
        return None
    return train.tokens or train.rows_between(0, train.steps) * train.seq_len


def _layouts(planner: Planner, entries: list[Candidate]) -> str:
    tokens, columns = _run_tokens(planner.config.train), [*_LAYOUT_COLUMNS]
    if planner.cluster.is_gpu:
        columns += ["tokens/s", "MFU", "GPU-hours\nof the run" if tokens else "GPU-hours\nper 1B tokens"]
    rows = []
    for number, entry in enumerate(entries, 1):
        setting = entry.setting
        row = [number, setting.shape, setting.config.recompute.mode, _offload_name(setting.config)]
        row.append(f"{setting.slicing.rows} × {setting.slicing.count}")
        row += map(_gib, (entry.memory.peak, planner.budget - planner.device_bytes(entry), entry.host.total))
        row.append(f"~{_rounded(entry.speed.seconds)}")
        if entry.tokens_per_s and (hours := entry.gpu_hours(tokens or _BILLION)):
            row += [f"~{_rounded(entry.tokens_per_s)}", f"~{entry.mfu:.0%}", f"~{_rounded(hours)}"]
        rows.append(row)
    return _table(rows, columns, text_columns=4)


def _details(entries: list[Candidate]) -> str:
    rows = []
    for number, entry in enumerate(entries, 1):
        sizes = (
            *astuple(entry.memory),
            *astuple(entry.host),
            entry.speed.inside_nodes,
            entry.speed.between_nodes,
        )
        rows.append([number, *map(_gib, sizes)])
    return _table(rows, _DETAIL_COLUMNS, text_columns=1)


def _table(rows: list[list[object]], columns: Sequence[str], text_columns: int) -> str:
    alignments = ["left"] * text_columns + ["right"] * (len(columns) - text_columns)
    return tabulate(rows, columns, disable_numparse=True, colalign=alignments)


def _as_json(planner: Planner, entry: Candidate, given: Sequence[str]) -> dict[str, Any]:
    tokens = _run_tokens(planner.config.train)
    chosen = overrides(entry)
    keys = {line.partition("=")[0] for line in chosen}
    return {
        "overrides": [*(line for line in given if line.partition("=")[0].lstrip("+") not in keys), *chosen],
        "mesh": entry.setting.shape.record(),
        "peak_memory_bytes": entry.memory.peak,
        "memory_bytes": asdict(entry.memory),
        "host_memory_bytes": entry.host.total,
        "host_memory_parts": asdict(entry.host),
        "headroom_bytes": planner.budget - planner.device_bytes(entry),
        "bytes_sent_inside_nodes": entry.speed.inside_nodes,
        "bytes_sent_between_nodes": entry.speed.between_nodes,
        "estimated_step_seconds": entry.speed.seconds,
        "estimated_tokens_per_s": entry.tokens_per_s,
        "estimated_mfu": entry.mfu,
        "estimated_gpu_hours": entry.gpu_hours(tokens) if tokens else None,
    }


def _write(path: Path, entries: list[dict[str, Any]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Set another plan.json.") from None


def _nothing_fits(planner: Planner, world: int) -> str:
    nearest = planner.leanest(world)
    needs = f"the leanest, {nearest.setting.shape}, needs {planner.needs(nearest)}"
    lines = [f"Nothing fits a world of {world}: {needs}."]
    if change := cheapest_change(planner, world):
        lines.append(f"It fits these devices with {_describe(*change)}.")
    # Once a change of settings is known to fit, a far larger cluster is no useful advice.
    if smallest := planner.smallest_world(
        above=world, most=_MOST_GROWTH * world if change else LARGEST_WORLD
    ):
        lines.append(f"As it is, the smallest world that would fit is {smallest}: plan.world={smallest}.")
    elif not change:
        lines.append(
            f"No world up to {LARGEST_WORLD:,} would fit either; fix fewer keys, or use a larger device."
        )
    return " ".join(lines)


def _describe(changed: list[str], entry: Candidate) -> str:
    cost = f"{_gib(entry.memory.peak)} GiB and about {_rounded(entry.speed.seconds)} s a step"
    return f"{shlex.join(changed)}, in {cost}"


def _rounded(estimate: float) -> str:
    """Format a number to three significant digits, with no exponent."""
    return f"{float(f'{estimate:.3g}'):,.10f}".rstrip("0").rstrip(".")


def _gib(size: int) -> str:
    gib = size / GIB
    if size == 0:
        return "0"
    if gib < 0.001:
        return "<0.001"
    if gib < 1:
        return f"{gib:.3f}"
    return f"{gib:,.1f}"


class _FakeWorld(World):
    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        return [value] * (group or self.host_group).size()

    def highest(self, number: int) -> int:
        return number


class _WithoutValues(TorchFunctionMode):
    """Makes the weights fake as they are given memory, and answers the step when it reads a number."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = compat.fake_tensors()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].untyped_storage().device.type == "meta":
            return _READS[func]  # as a metric, or the stages' vote that their shapes are known
        with self.fake if func is torch.empty_like else nullcontext():
            return func(*args, **(kwargs or {}))


def dry_run(setting: Setting) -> list[int]:
    """Take a step as one rank of each pipeline stage that differs, and return those ranks."""
    shape = setting.shape
    places = [share.place for share in setting.shares.of(shape.tp, shape.pp)]
    ranks = [(place + 1) * (shape.size // shape.pp) - 1 for place in places]  # the last gets what is uneven
    for rank in ranks:
        compat.join_fake_world(rank, shape.size)
        try:
            _step(setting, rank)
        finally:
            dist.destroy_process_group()
    return ranks


def _step(setting: Setting, rank: int) -> None:
    """On fake CPU tensors, and so without what only a GPU or a compiler can do, or a user's code."""
    config, cluster, store = setting.config, setting.traces.cluster, dist.HashStore()
    dtype: Any = next(name for name, dtype in DTYPES.items() if dtype == setting.traces.dtype)
    config = replace(
        config,
        precision=replace(config.precision, param_dtype=dtype, fp8=False),
        offload=replace(config.offload, activations=False),
        train=replace(config.train, compile=False),
        objective=ObjectiveConfig(),
        optim=OptimConfig() if config.optim.name == "custom" else config.optim,
    )
    assert dist.group.WORLD is not None
    world = _FakeWorld(
        rank, setting.shape.size, cluster.per_node, torch.device("cpu"), dist.group.WORLD, store, store
    )
    spec, mesh = replace(spec_without_data(config), branches=False), Mesh(setting.shape, world)
    with _WithoutValues() as mode:  # building reads the mesh's own tensors, which must stay real
        model = shard_model(spec, config, mesh, cluster.memory)
    ones = np.ones((len(model.slicer.rows), config.train.seq_len), dtype=np.int64)
    batch = model.slicer.cut(Sequences(ones, ones, ones.cumsum(1) - 1), None)
    if setting.shape.pp == 1:  # those between the first and the last would be more of the same
        batch = replace(batch, micro_batches=batch.micro_batches[-2:])
    with mode.fake, mode:
        TrainStep(model, config)(batch, Progress())
