"""Giving a model's parameters their values."""

from collections.abc import Callable

from torch import nn

from launcher.checkpoint.changes import check_same_source
from launcher.checkpoint.state import Checkpoint
from launcher.modeling.spec import ModelSpec, fill


def start_weights(
    parameters: dict[str, nn.Parameter],
    spec: ModelSpec,
    checkpoint: Checkpoint | None,
    on_parameter: Callable[[], None] = lambda: None,
) -> None:
    """What trains comes from the checkpoint if there is one, and the rest from the spec."""
    if checkpoint:
        check_same_source(checkpoint, spec.identity)
    saved = {name: p for name, p in parameters.items() if checkpoint and p.requires_grad}
    for name, parameter in parameters.items():
        if name not in saved:
            fill({name: parameter}, spec.weights)
            on_parameter()
    if checkpoint:
        checkpoint.load({"model": saved})
