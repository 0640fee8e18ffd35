"""The module that FSDP and the pipeline call: a network, or a part of one, and then the objective."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from launcher.batching.batch import MicroBatch
from launcher.common import progress
from launcher.common.errors import RankError
from launcher.kernels.loss import Logits, LossOptions
from launcher.modeling.lora.updates import base_linear, update_inputs, update_weight
from launcher.modeling.spec import ModelSpec
from launcher.objectives.base import LossFunction, Objective
from launcher.parallel.plan import find
from launcher.parallel.tensor import share_vocabulary
from launcher.tracking.metrics import Metrics
from launcher.tracking.sinks import FIELDS
from launcher.train.balance import Balancer


class Stage(nn.Module):
    """Runs a network, or one pipeline stage of it, and on the last stage computes the loss.

    The objective runs inside FSDP's root because it uses the head's weight without calling the head.
    """

    def __init__(
        self, network: nn.Module, spec: ModelSpec, objective: Objective, *, is_last: bool, compile: bool
    ) -> None:
        super().__init__()
        self.network, self.objective, self.is_last = network, objective, is_last
        self.loss: LossFunction = objective.loss
        self.run_network, self.head = spec.forward, spec.plan.head
        self.options = LossOptions(spec.logit_scale, spec.logit_softcap, compile)
        self.saving: Callable[[], AbstractContextManager[None]] = nullcontext  # where activations are kept
        self.tp_rank, self.tp_size = 0, 1
        self.balancer: Balancer | None = None
        self.terms: LossTerms | None = None  # during a forward pass, and so not while one is recomputed

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.objective.uses_dropout:
            for name, module in self.network.named_modules():
                module.training = mode and ".lora_dropout" in name  # which only the user turns on
        return self

    def forward(self, inputs: Tensor, batch: MicroBatch, scale: float, metrics: Metrics) -> Tensor:
        """Return `scale` × this micro-batch's share of the loss, or on an earlier stage the hidden states."""
        progress.tick()
        count = max(1, self.objective.count(batch.counts))
        self.terms = LossTerms(batch, scale, count, metrics, self.tp_rank, self.tp_size)
        if self.balancer:
            self.balancer.begin(batch.layout, batch.is_text.chunk(self.tp_size, dim=1)[self.tp_rank])
        with self.saving():
            output = self.terms.attach(self.run_network(self.network, inputs, batch.layout))
        self.terms = None
        if self.balancer:
            self.balancer.end()
        if self.is_last:
            if self.tp_rank:  # the ranks of a TP group all score the same tokens
                metrics = Metrics()
            output = self.loss(self._logits(output, batch), batch, scale / count, metrics)
        if torch.is_grad_enabled() and not output.requires_grad:  # all that it came from is frozen
            output = output.detach().requires_grad_()
        return output

    @torch.compiler.disable
    def attach_terms(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Apply the loss terms that a module added. It is a forward hook of the blocks and FSDP's units."""
        return self.terms.attach(output) if self.terms else output

    def _logits(self, output: Tensor, batch: MicroBatch) -> Logits:
        head, vocabulary = find(self.network, self.head), None
        if (linear := base_linear(head)) is not None:
            output, vocabulary = share_vocabulary(output, linear, update_weight(head))
        labelled = output.flatten(0, 1).index_select(0, batch.labelled)
        if vocabulary and vocabulary.update is not None:
            labelled = torch.cat([labelled, update_inputs(head, labelled)], dim=1)
        return Logits(labelled, vocabulary, batch.labels, self.options)


@dataclass(frozen=True)
class LossTerms:
    """Applies the terms that a model adds to the loss with `layout.add_loss`, for one micro-batch.

    A term is not added to the loss as a tensor. Its gradient is known, and is injected when the backward pass
    reaches the output of the block that made it. FSDP has gathered that block's weights again by then, and a
    pipeline stage needs no path to the last one.
    """

    batch: MicroBatch
    scale: float
    count: int  # what the summed loss is divided by
    metrics: Metrics
    tp_rank: int
    tp_size: int

    def attach(self, output: Any) -> Any:
        """Return `output`, connected in autograd to the terms that were added since the last call."""
        terms = self.batch.layout.terms
        if terms and type(output) is tuple:
            return self.attach(output[0]), *output[1:]
        if not terms or not isinstance(output, Tensor):  # an enclosing module will take them
            return output
        is_text = self.batch.is_text.chunk(self.tp_size, dim=1)[self.tp_rank]
        tokens = max(1, self.batch.counts.tokens)
        for name, values, weight in terms:
            self._check(name, values, is_text)
            total = values.detach().where(is_text, 0).sum(dtype=torch.float64)
            self.metrics.add(name, total, is_text.sum(dtype=torch.float64))
            if weight and torch.is_grad_enabled():  # the validation loss stays the objective's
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
    """Passes `output` through, and gives `values` a fixed gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient  # not saved, since a recomputed pass would have to save the same
        return output.clone()  # a write into a view would lose FSDP's hook

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.gradient, None
