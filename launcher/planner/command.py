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
from launcher.config.model import TeacherConfig
from launcher.config.rollout import RolloutConfig
from launcher.config.schema import Config, TrainConfig
from launcher.config.step import ObjectiveConfig, OptimConfig
from launcher.data.sequences import Sequences
from launcher.parallel.mesh import Mesh
from launcher.parallel.precision import DTYPES
from launcher.parallel.world import World
from launcher.planner.blocks import spec_without_data
from launcher.planner.cluster import GIB, Cluster, present_device
from launcher.planner.search import (
    OFFLOADS,
    Candidate,
    Planner,
    cheapest_change,
    memory_saving_change,
    quicker_than_offload,
)
from launcher.planner.strategy import Strategy
from launcher.rollouts.memory import SamplingMemory
from launcher.train.model import shard_model
from launcher.train.step import TrainStep

_MAIN_COLUMNS = (
    *("", "mesh", "recompute", "offload", "micro-batch\n× times"),
    *("peak\nGiB", "headroom\nGiB", "host\nGiB", "s/step\n(estimate)"),
)
_DETAIL_COLUMNS = (
    *("", "parameters", "gradients", "optimizer", "activations", "buffers"),
    *("host:\noffload", "host:\ncheckpoint", "sent in\nnode", "sent between\nnodes"),
)
_LARGEST_WORLD = 2**14
_MOST_GROWTH = 8

T = TypeVar("T")
_READS = {torch.Tensor.item: 1, torch.Tensor.__float__: 1.0}


def plan(config: Config, stated: Collection[str], given: Sequence[str]) -> None:
    """Print the best strategies for the config, without changing the `stated` keys.

    `given` are the user's own overrides, which the JSON repeats before those of each strategy.
    """
    world = config.plan.world or config.run.nproc
    cluster = Cluster.from_plan(config.plan, world, present_device(config))
    world = world or cluster.per_node
    planner = Planner(config, cluster, stated)
    print(_heading(planner, world), flush=True)

    candidates = planner.search(world, config.plan.top)
    if config.plan.json and "plan.json" in stated:  # a stored config must not choose a file to overwrite
        _write_json(Path(config.plan.json).expanduser(), [_as_json(one, given) for one in candidates])
    if not candidates:
        raise RunError(_nothing_fits(planner, world))
    with reader_may_quit():
        _print_candidates(planner, candidates)
    if config.plan.dry_run:
        ranks = _dry_run(candidates[0].strategy)
        print(f"\nThe training step of entry 1 ran on fake ranks {', '.join(map(str, ranks))} of {world}.")


def _print_candidates(planner: Planner, candidates: list[Candidate]) -> None:
    print(_main_table(planner, candidates))
    print("\nIn GiB: the parts of the peak and of a rank's host memory, and what a device sends in a step.\n")
    print(_detail_table(candidates))
    if planner.config.objective.samples_rollouts:
        print(f"\n{_describe_sampling(planner, candidates[0].strategy)}")
    print("\nAdd to your overrides:")
    for number, candidate in enumerate(candidates, 1):
        print(f"{number:>3}  {shlex.join(_overrides(candidate))}", flush=True)
    change = quicker_than_offload(planner, candidates[0])
    if change:
        print(
            f"\nThese settings fit only by offload. The run is quicker with {_describe(*change)}.", flush=True
        )
    elif candidates[0].strategy.offloads_state:
        change = memory_saving_change(planner, candidates[0].strategy.shape.size)
        if change:
            print(f"\nThe weights fit only by offload. They stay on the devices with {_describe(*change)}.")


def _describe_sampling(planner: Planner, strategy: Strategy) -> str:
    """Return what the tables leave out for online RL, and how the first entry would sample."""
    cluster, teacher = planner.cluster, planner.teacher.spec if planner.teacher else None
    memory = SamplingMemory.choose(
        strategy.config,
        planner.spec,
        teacher,
        strategy.shape,
        planner.traces.dtype,
        cluster.device_type,
        cluster.memory,
    )
    how = f"holds {_gib(int(memory.weights))} GiB of gathered weights"
    if memory.gathers_each_token:
        how = "gathers each block for each token, which is slow"
    return (
        "The times are those of the updates alone, with one sequence for each prompt. Sampling comes on "
        f"top of them.\nWith entry 1, the sampler {how}, and has {_gib(int(max(0, memory.free)))} GiB free "
        "for its KV cache."
    )


def _overrides(candidate: Candidate) -> list[str]:
    """Return the overrides that select this candidate."""
    strategy, config = candidate.strategy, candidate.strategy.config
    lines = [f"mesh.{name}={degree}" for name, degree in strategy.shape.record().items()]
    if strategy.shape.ep == 1 and strategy.partition.experts:
        lines.append("mesh.ep=1")
    lines += [f"recompute={config.recompute.mode}", f"offload={_offload_name(config)}"]
    lines += [f"train.micro_batch={config.train.micro_batch}"]
    # Left at `auto`, the trainer would choose these two by the memory that it finds.
    if config.plan.memory_gib or config.fsdp.accumulate != "auto":
        lines += strategy.fsdp_overrides()
    return lines


def _offload_name(config: Config) -> str:
    return next(name for name, offload in OFFLOADS.items() if offload == config.offload)


def _heading(planner: Planner, world: int) -> str:
    cluster, train = planner.cluster, planner.config.train
    teacher = f"Teacher:  {planner.teacher.size:,} parameters\n" if planner.teacher else ""
    return (
        f"Model:    {planner.partition.size:,} parameters, computing in "
        f"{str(planner.traces.dtype).removeprefix('torch.')}\n"
        f"{teacher}"
        f"Batch:    {train.largest_batch:,} sequences of {train.seq_len:,} tokens\n"
        f"Devices:  {world} × {cluster.gpu.name}, {cluster.per_node} to a node; "
        f"tensors may take {_gib(planner.budget)} of each one's {_gib(cluster.memory)} GiB\n"
    )


def _run_tokens(train: TrainConfig) -> int | None:
    """Return the number of tokens in the run, or None if only its data can tell."""
    if train.epochs:
        return None
    return train.tokens or train.rows_between(0, train.steps) * train.seq_len


def _main_table(planner: Planner, candidates: list[Candidate]) -> str:
    tokens, columns = _run_tokens(planner.config.train), [*_MAIN_COLUMNS]
    if planner.cluster.is_gpu:
        columns += ["tokens/s", "MFU", "GPU-hours\nof the run" if tokens else "GPU-hours\nper 1B tokens"]
    rows = []
    for number, candidate in enumerate(candidates, 1):
        strategy = candidate.strategy
        row = [number, strategy.shape, strategy.config.recompute.mode, _offload_name(strategy.config)]
        row.append(f"{strategy.micro_shape.rows} × {strategy.micro_shape.count}")
        row += map(_gib, (candidate.memory.peak, candidate.headroom, candidate.host.total))
        row.append(f"~{_rounded(candidate.speed.seconds)}")
        hours = candidate.gpu_hours(tokens or 10**9)
        if candidate.tokens_per_s and hours:
            row += [f"~{_rounded(candidate.tokens_per_s)}", f"~{candidate.mfu:.0%}", f"~{_rounded(hours)}"]
        rows.append(row)
    return _table(rows, columns, text_columns=4)


def _detail_table(candidates: list[Candidate]) -> str:
    rows = []
    for number, candidate in enumerate(candidates, 1):
        sent = candidate.speed.inside_nodes, candidate.speed.between_nodes
        sizes = (*astuple(candidate.memory), *astuple(candidate.host), *sent)
        rows.append([number, *map(_gib, sizes)])
    return _table(rows, _DETAIL_COLUMNS, text_columns=1)


def _table(rows: list[list[object]], columns: Sequence[str], text_columns: int) -> str:
    alignments = ["left"] * text_columns + ["right"] * (len(columns) - text_columns)
    return tabulate(rows, columns, disable_numparse=True, colalign=alignments)


def _as_json(candidate: Candidate, given: Sequence[str]) -> dict[str, Any]:
    tokens = _run_tokens(candidate.strategy.config.train)
    chosen = _overrides(candidate)
    keys = {line.partition("=")[0] for line in chosen}
    return {
        "overrides": [*(line for line in given if line.partition("=")[0].lstrip("+") not in keys), *chosen],
        "mesh": candidate.strategy.shape.record(),
        "peak_memory_bytes": candidate.memory.peak,
        "memory_bytes": asdict(candidate.memory),
        "host_memory_bytes": candidate.host.total,
        "host_memory_parts": asdict(candidate.host),
        "headroom_bytes": candidate.headroom,
        "bytes_sent_inside_nodes": candidate.speed.inside_nodes,
        "bytes_sent_between_nodes": candidate.speed.between_nodes,
        "estimated_step_seconds": candidate.speed.seconds,
        "estimated_tokens_per_s": candidate.tokens_per_s,
        "estimated_mfu": candidate.mfu,
        "estimated_gpu_hours": candidate.gpu_hours(tokens) if tokens else None,
    }


def _write_json(path: Path, candidates: list[dict[str, Any]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(candidates, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Set another plan.json.") from None


def _nothing_fits(planner: Planner, world: int) -> str:
    """Return the message that no strategy fits, with advice on what would."""
    lines = [f"Nothing fits a world of {world}: {planner.leanest(world).describe_need()}."]
    change = cheapest_change(planner, world)
    if change:
        lines.append(f"It fits these devices with {_describe(*change)}.")
    saving = memory_saving_change(planner, world)
    if saving:
        lines.append(f"It {'also ' if change else ''}fits them with {_describe(*saving)}.")
        change = change or saving
    # Once a change of settings is known to fit, a far larger cluster is no useful advice.
    smallest = planner.smallest_world(above=world, most=_MOST_GROWTH * world if change else _LARGEST_WORLD)
    if smallest:
        lines.append(f"As it is, the smallest world that would fit is {smallest}: plan.world={smallest}.")
    elif not change:
        lines.append(
            f"No world up to {_LARGEST_WORLD:,} would fit either; fix fewer keys, or use a larger device."
        )
    return " ".join(lines)


def _describe(changed: list[str], candidate: Candidate) -> str:
    cost = f"{_gib(candidate.memory.peak)} GiB and about {_rounded(candidate.speed.seconds)} s a step"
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
    """A world whose other ranks do not exist, and are taken to agree with this one."""

    def all_gather_object(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        return [value] * (group or self.host_group).size()

    def all_reduce_max(self, number: int) -> int:
        return number


class _WithoutValues(TorchFunctionMode):
    """Allocates the weights as fake tensors, and returns 1 wherever the step reads a tensor's value."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = compat.fake_tensors()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].untyped_storage().device.type == "meta":
            return _READS[func]  # as a metric, or the stages' vote that their shapes are known
        with self.fake if func is torch.empty_like else nullcontext():
            return func(*args, **(kwargs or {}))


def _dry_run(strategy: Strategy) -> list[int]:
    """Run a training step on fake tensors as one rank of each distinct stage, and return those ranks."""
    shape = strategy.shape
    # The last rank of each stage, because an uneven shard falls to it.
    ranks = [(stage.pp_rank + 1) * (shape.size // shape.pp) - 1 for stage in strategy.stages()]
    for rank in ranks:
        compat.join_fake_world(rank, shape.size)
        try:
            _fake_step(strategy, rank)
        finally:
            dist.destroy_process_group()
    return ranks


def _fake_step(strategy: Strategy, rank: int) -> None:
    """Run one step on fake CPU tensors, leaving out what needs a GPU, a compiler or the user's code."""
    config, cluster, store = strategy.config, strategy.traces.cluster, dist.HashStore()
    dtype: Any = next(name for name, dtype in DTYPES.items() if dtype == strategy.traces.dtype)
    config = replace(
        config,
        precision=replace(config.precision, param_dtype=dtype, fp8=False),
        offload=replace(config.offload, activations=False),
        train=replace(config.train, compile=False),
        objective=ObjectiveConfig(),
        rollout=RolloutConfig(),
        teacher=TeacherConfig(),
        optim=OptimConfig() if config.optim.name == "custom" else config.optim,
    )
    assert dist.group.WORLD is not None
    world = _FakeWorld(
        rank, strategy.shape.size, cluster.per_node, torch.device("cpu"), dist.group.WORLD, store, store
    )
    spec, mesh = replace(spec_without_data(config), branches=False), Mesh(strategy.shape, world)
    with _WithoutValues() as mode:  # building reads the mesh's own tensors, which must stay real
        model = shard_model(spec, config, mesh, cluster.memory)
    ones = np.ones((len(model.batcher.rows), config.train.seq_len), dtype=np.int64)
    batch = model.batcher.cut(Sequences(ones, ones, ones.cumsum(1) - 1), None)
    if strategy.shape.pp == 1:  # two micro-batches take every code path
        batch = replace(batch, micro_batches=batch.micro_batches[-2:])
    with mode.fake, mode:
        TrainStep(model, config)(batch, Progress())
