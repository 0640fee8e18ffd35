"""Loading a model's parameters and buffers, from a checkpoint or from its initial weights."""

from functools import partial

import torch
from torch import Tensor, nn

from launcher.checkpoint.changes import check_same_source
from launcher.checkpoint.components import Buffers, load_buffers
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.common import progress
from launcher.kernels.nf4 import PACKED
from launcher.modeling.init import Grown, draw_and_broadcast, grown_dim
from launcher.modeling.spec import ModelSpec, Region, fill, stored_buffers
from launcher.parallel.mesh import Mesh


def load_parameters(
    parameters: dict[str, nn.Parameter],
    spec: ModelSpec,
    checkpoint: Checkpoint | None,
    buffers: Buffers | None = None,
    mesh: Mesh | None = None,
) -> None:
    """Load the parameters and buffers that the checkpoint holds, and take the rest from the spec.

    `buffers` default to the network's. Collective over `mesh`.
    """
    saved = {}
    if checkpoint:
        check_same_source(checkpoint, spec.identity)
        saved = {name: p for name, p in parameters.items() if p.requires_grad or name in spec.saved_frozen}
    _fill({name: p for name, p in parameters.items() if name not in saved}, spec, mesh)
    if checkpoint:
        reader = Reader(checkpoint.path)
        grown = [name for name in saved if _load_grown(name, saved[name], reader, checkpoint.vocab_size)]
        unpacked = {name: p for name, p in saved.items() if name in spec.quantized}
        fill(unpacked, partial(read_saved, spec, reader))
        reader.load({"model": {name: p for name, p in saved.items() if name not in {*grown, *unpacked}}})
        load_buffers(stored_buffers(spec.network) if buffers is None else buffers, reader)


def read_saved(spec: ModelSpec, reader: Reader, name: str, region: Region) -> Tensor:
    """Return a region of a parameter that the checkpoint holds, dequantised if it is held in 4 bits."""
    if name in spec.quantized:
        return spec.quantized[name].read(partial(reader.read_region, f"model.{name}{PACKED}"), region)
    return reader.read_region(f"model.{name}", region)


def _fill(parameters: dict[str, nn.Parameter], spec: ModelSpec, mesh: Mesh | None) -> None:
    groups = []
    if mesh and mesh.shape.size > mesh.shape.pp and spec.drawn:
        groups = [[name for name in group if name in parameters] for group in spec.drawn]
        groups = [group for group in groups if group]
        draw_and_broadcast(parameters, groups, spec.weights, mesh.stage_group, mesh.device)
    filled = {name for group in groups for name in group}
    for name, parameter in parameters.items():
        if name not in filled:
            with progress.working():
                fill({name: parameter}, spec.weights)


def _load_grown(name: str, parameter: nn.Parameter, reader: Reader, old_vocab_size: int) -> bool:
    """Load a parameter that has more tokens than in the checkpoint. Return False for any other."""
    stored = reader.tensors.get(f"model.{name}")
    dim = grown_dim(stored.size, parameter.shape, old_vocab_size) if stored else None
    if stored is None or dim is None:
        return False
    unsharded = torch.empty(stored.size)
    reader.load({"model": {name: unsharded}})
    grown = Grown(unsharded.__getitem__, tuple(parameter.shape), dim, old_vocab_size)
    fill({name: parameter}, lambda _, region: grown.read(region))
    return True
