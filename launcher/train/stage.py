"""The module that FSDP and the pipeline call: a network, or a part of one, and then the objective."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from launcher import progress
from launcher.modeling.head import base_linear, update_inputs, update_weight
from launcher.modeling.spec import ModelSpec
from launcher.objectives.base import LossFunction, Objective
from launcher.objectives.batch import MicroBatch
from launcher.objectives.logits import Logits, LossOptions
from launcher.parallel.plan import find
from launcher.parallel.tensor import share_vocabulary
from launcher.tracking.metrics import Metrics
from launcher.train.balance import Balancer
from launcher.train.terms import LossTerms


class Stage(nn.Module):
    """The objective is inside FSDP's root because it uses the head's weight without calling the head."""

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
        """`scale` × this micro-batch's share of the loss; on an earlier stage, the input of the next."""
        progress.tick()
        count = max(1, self.objective.count(batch.totals))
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
        """A forward hook for the blocks and FSDP's units."""
        return self.terms.attach(output) if self.terms else output

    def _logits(self, output: Tensor, batch: MicroBatch) -> Logits:
        head, vocabulary = find(self.network, self.head), None
        if (linear := base_linear(head)) is not None:
            output, vocabulary = share_vocabulary(output, linear)
        labelled = output.flatten(0, 1).index_select(0, batch.labelled)
        if vocabulary and (update := update_weight(head)) is not None:
            vocabulary = replace(vocabulary, update=update)
            labelled = torch.cat([labelled, update_inputs(head, labelled)], dim=1)
        return Logits(labelled, vocabulary, batch.labels, self.options)
