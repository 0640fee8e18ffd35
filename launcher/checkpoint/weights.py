"""Giving a model's parameters and buffers their values."""

from collections.abc import Callable

from torch import nn

from launcher.checkpoint.buffers import Buffers, load_buffers
from launcher.checkpoint.changes import check_same_source
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.modeling.spec import ModelSpec, fill, stored_buffers


def start_weights(
    parameters: dict[str, nn.Parameter],
    spec: ModelSpec,
    checkpoint: Checkpoint | None,
    on_parameter: Callable[[], None] = lambda: None,
    buffers: Buffers | None = None,
) -> None:
    """From the checkpoint what it holds, and the rest from the spec. `buffers` default to the network's."""
    saved = {}
    if checkpoint:
        check_same_source(checkpoint, spec.identity)
        saved = {name: p for name, p in parameters.items() if p.requires_grad or name in spec.frozen}
    for name, parameter in parameters.items():
        if name not in saved:
            fill({name: parameter}, spec.weights)
            on_parameter()
    if checkpoint:
        reader = Reader(checkpoint.path)
        reader.load({"model": saved})
        load_buffers(stored_buffers(spec.network) if buffers is None else buffers, reader)
