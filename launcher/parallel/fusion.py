"""Linear layers that read one input, as one matrix product. Each keeps its own weight, and so its name."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.parallel import compat


def project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output. They are fused on a GPU, unless LoRA, fp8, TP or a hook has a part in one."""
    plain = all(type(layer) is nn.Linear and not compat.has_hooks(layer) for layer in layers)
    if not (x.is_cuda and plain) or torch.is_autocast_enabled():
        return [layer(x) for layer in layers]
    weights = [layer.weight for layer in layers]
    parts = _fused_linear(x, weights).split([weight.shape[0] for weight in weights], dim=-1)
    return [
        part if layer.bias is None else part + layer.bias for part, layer in zip(parts, layers, strict=True)
    ]


# Each pass joins the weights anew. These are operators so that neither autograd nor the compiler keeps the
# joined copy between the passes, which would undo FSDP's sharding.


@torch.library.custom_op("meshlaunch::fused_linear", mutates_args=())
def _fused_linear(x: Tensor, weights: list[Tensor]) -> Tensor:
    return F.linear(x, torch.cat(weights))


@torch.library.custom_op("meshlaunch::fused_linear_backward", mutates_args=())
def _input_gradient(grad: Tensor, weights: list[Tensor]) -> Tensor:
    return grad @ torch.cat(weights)


def _save(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, list[Tensor | None]]:
    x, *weights = ctx.saved_tensors
    dweights: Sequence[Tensor | None] = [None] * len(weights)
    if any(ctx.needs_input_grad[1]):
        dweights = (grad.flatten(0, -2).T @ x.flatten(0, -2)).split([weight.shape[0] for weight in weights])
    return _input_gradient(grad, weights), list(dweights)


_fused_linear.register_fake(lambda x, weights: F.linear(x, torch.cat(weights)))
_input_gradient.register_fake(lambda grad, weights: grad @ torch.cat(weights))
_fused_linear.register_autograd(_differentiate, setup_context=_save)
