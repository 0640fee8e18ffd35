"""The module that FSDP and the pipeline call: a network, then the loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch.nn.functional as F
from torch import Tensor, nn

from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find
from launcher.parallel.tensor import share_vocabulary
from launcher.train.batches import MicroBatch
from launcher.train.loss import LossOptions, linear_cross_entropy


class Objective(nn.Module):
    """The loss is inside FSDP's root because it uses the head's weight without calling the head."""

    def __init__(self, network: nn.Module, spec: ModelSpec, *, is_last: bool, compile: bool) -> None:
        super().__init__()
        self.network, self.is_last = network, is_last
        self.run_network, self.head = spec.forward, spec.plan.head
        self.options = LossOptions(spec.logit_scale, spec.logit_softcap, compile)
        self.saving: Callable[[], AbstractContextManager[None]] = nullcontext  # where activations are kept

    def forward(self, inputs: Tensor, batch: MicroBatch, factor: float) -> Tensor:
        """`factor` × the summed loss; on an earlier pipeline stage, the input of the next."""
        with self.saving():
            output = self.run_network(self.network, inputs, batch.layout)
        if not self.is_last:
            return output
        head = find(self.network, self.head)
        if not isinstance(head, nn.Linear):
            logits = _labelled(output, batch).float()
            return factor * F.cross_entropy(logits, batch.labels, reduction="sum")
        hidden, vocabulary = share_vocabulary(output, head)
        return linear_cross_entropy(_labelled(hidden, batch), vocabulary, batch.labels, factor, self.options)


def _labelled(output: Tensor, batch: MicroBatch) -> Tensor:
    return output.flatten(0, 1).index_select(0, batch.labelled)
