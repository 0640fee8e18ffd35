"""The real training step as a rank of a world that is not there, on tensors that have no values."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from launcher.checkpoint.state import Progress
from launcher.common import compat
from launcher.config.step import ObjectiveConfig, OptimConfig
from launcher.data.sequences import Sequences
from launcher.parallel.mesh import Mesh
from launcher.parallel.precision import DTYPES
from launcher.parallel.world import World
from launcher.planner.blocks import spec_without_data
from launcher.planner.setting import Setting
from launcher.train.model import shard_model
from launcher.train.step import TrainStep

T = TypeVar("T")

_READS = {torch.Tensor.item: 1, torch.Tensor.__float__: 1.0}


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
