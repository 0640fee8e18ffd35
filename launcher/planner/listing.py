"""The `plan` command's answer, as text and as JSON."""

import json
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from launcher.config.schema import Config
from launcher.errors import RunError, UsageError
from launcher.planner.cluster import GIB, Cluster, present_device
from launcher.planner.dry_run import dry_run
from launcher.planner.search import LARGEST_WORLD, OFFLOADS, Candidate, Planner

_COLUMNS = (
    *("", "mesh", "recompute", "offload", "rows\n× times", "peak\nGiB", "= para-\nmeters", "gradi-\nents"),
    *("opti-\nmizer", "activa-\ntions", "buffers", "host\nGiB", "sent in\nnode", "between\nnodes"),
    "s/step\n(estimate)",
)


def plan(config: Config, stated: Collection[str], given: Sequence[str]) -> None:
    """`given` are the user's own overrides, which each entry's begin with."""
    world = config.plan.world or config.run.nproc
    cluster = Cluster.described(config.plan, world, present_device(config))
    world = world or cluster.per_node
    planner = Planner(config, cluster, stated)
    print(_heading(planner, world), flush=True)

    entries = planner.best(world, config.plan.top)
    if config.plan.json:
        _write(Path(config.plan.json).expanduser(), [_as_json(entry, given) for entry in entries])
    if not entries:
        raise RunError(_nothing_fits(planner, world))
    rows = [_row(number, entry) for number, entry in enumerate(entries, 1)]
    print(tabulate(rows, _COLUMNS, disable_numparse=True, colalign=["left"] * 4 + ["right"] * 11))
    print("\nTraffic is the GiB that one device sends in a step. Add to your overrides:")
    for number, entry in enumerate(entries, 1):
        print(f"{number:>3}  {shlex.join(overrides(entry))}", flush=True)
    if config.plan.dry_run:
        ranks = dry_run(entries[0].setting)
        print(f"\nThe training step of entry 1 ran on fake ranks {', '.join(map(str, ranks))} of {world}.")


def overrides(entry: Candidate) -> list[str]:
    setting, config = entry.setting, entry.setting.config
    lines = [f"mesh.{name}={degree}" for name, degree in setting.shape.record().items()]
    if setting.shape.ep == 1 and setting.shares.experts:
        lines.append("mesh.ep=1")
    lines += [f"recompute={config.recompute.mode}", f"offload={_offload_name(config)}"]
    lines += [f"train.micro_batch={config.train.micro_batch}"]
    # Left at `auto`, the trainer would choose these two by the memory that it finds.
    if config.plan.memory_gib or config.fsdp.accumulate != "auto":
        lines += [
            f"fsdp.reshard_after_forward={str(setting.reshard_policy.reshard_after_forward).lower()}",
            f"fsdp.accumulate={'whole' if setting.reshard_policy.whole_gradients else 'sharded'}",
        ]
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


def _row(number: int, entry: Candidate) -> list[object]:
    setting, speed = entry.setting, entry.speed
    sizes = (entry.memory.peak, *asdict(entry.memory).values(), entry.host_bytes)
    return [
        *(number, setting.shape, setting.config.recompute.mode, _offload_name(setting.config)),
        f"{setting.slicing.rows} × {setting.slicing.count}",
        *map(_gib, (*sizes, speed.inside_nodes, speed.between_nodes)),
        f"~{speed.seconds:.3g}",
    ]


def _as_json(entry: Candidate, given: Sequence[str]) -> dict[str, Any]:
    chosen = overrides(entry)
    keys = {line.partition("=")[0] for line in chosen}
    return {
        "overrides": [*(line for line in given if line.partition("=")[0].lstrip("+") not in keys), *chosen],
        "mesh": entry.setting.shape.record(),
        "peak_memory_bytes": entry.memory.peak,
        "memory_bytes": asdict(entry.memory),
        "host_memory_bytes": entry.host_bytes,
        "bytes_sent_inside_nodes": entry.speed.inside_nodes,
        "bytes_sent_between_nodes": entry.speed.between_nodes,
        "estimated_step_seconds": entry.speed.seconds,
    }


def _write(path: Path, entries: list[dict[str, Any]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Set another plan.json.") from None


def _nothing_fits(planner: Planner, world: int) -> str:
    nearest, smallest = planner.leanest(world), planner.smallest_world(above=world)
    needs = f"{_gib(nearest.memory.peak)} GiB a device"
    if nearest.host_bytes:
        needs += f" and {_gib(nearest.host_bytes)} a rank on the host"
    cure = f"No world up to {LARGEST_WORLD:,} would fit either; fix fewer keys, or use a larger device."
    if smallest:
        cure = f"The smallest world that would fit is {smallest}: plan.world={smallest}."
    return f"Nothing fits a world of {world}: the leanest, {nearest.setting.shape}, needs {needs}. {cure}"


def _gib(size: int) -> str:
    gib = size / GIB
    if size == 0:
        return "0"
    if gib < 0.001:
        return "<0.001"
    if gib < 1:
        return f"{gib:.3f}"
    return f"{gib:,.1f}"
