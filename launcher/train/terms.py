"""The terms that a model adds to the loss, by `layout.add_loss`.

A term is not added to the loss as a tensor. Its gradient is known, and sets out when the backward pass
reaches the output of the block that made it. So FSDP has gathered that block's weights again by then, and a
pipeline stage needs no path to the last one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.errors import RankError
from launcher.objectives.batch import MicroBatch
from launcher.tracking.metrics import Metrics
from launcher.tracking.sinks import FIELDS


@dataclass(frozen=True)
class LossTerms:
    batch: MicroBatch
    scale: float
    count: int  # what the summed loss is divided by
    metrics: Metrics
    tp_rank: int
    tp_size: int

    def attach(self, output: Any) -> Any:
        """`output`, now leading to the terms that were added since the last call."""
        terms = self.batch.layout.terms
        if terms and type(output) is tuple:
            return self.attach(output[0]), *output[1:]
        if not terms or not isinstance(output, Tensor):  # an enclosing module will take them
            return output
        is_text = self.batch.is_text.chunk(self.tp_size, dim=1)[self.tp_rank]
        tokens = max(1, self.batch.totals.tokens)
        for name, values, weight in terms:
            self._check(name, values, is_text)
            total = values.detach().where(is_text, 0).sum(dtype=torch.float64)
            self.metrics.add(name, total, is_text.sum(dtype=torch.float64))
            if weight and torch.is_grad_enabled():  # the held-out loss stays the objective's
                self.metrics.add("loss", total * (weight * self.count / tokens), 0)
                output = _WithTerm.apply(output, values, is_text * (self.scale * weight / tokens))
        terms.clear()
        return output

    def _check(self, name: str, values: Tensor, is_text: Tensor) -> None:
        if name in FIELDS:
            raise RankError(
                f"layout.add_loss is given the name {name!r}, which is the trainer's; use another."
            )
        if isinstance(values, DTensor) or values.shape != is_text.shape:
            raise RankError(
                f"layout.add_loss({name!r}) is given a {type(values).__name__} of {tuple(values.shape)}, and "
                f"takes a value for each token, {tuple(is_text.shape)}. Leave the mean to the trainer; with "
                "mesh.tp, add the term outside the attention and feed-forward layers."
            )


class _WithTerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient  # not saved, since a recomputed pass would have to save the same
        return output.clone()  # a write into a view would lose FSDP's hook

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.gradient, None
