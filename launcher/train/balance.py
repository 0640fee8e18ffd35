"""Balancing the load of experts, in two ways that no mesh changes, and measuring it.

The loss is reckoned row by row, since a row is the same however the batch is split. The bias follows the
counts of the whole global batch.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.common import compat
from launcher.modeling.moe import MoeSpec
from launcher.parallel.context import Layout
from launcher.parallel.plan import find


class Balancer:
    """Watches the routers of one or more stages of a model, from outside."""

    def __init__(self, moe: MoeSpec, device: torch.device, row_groups: Iterable[Any] = ()) -> None:
        """The ranks of `row_groups` hold other parts of this rank's rows."""
        self.moe, self.row_groups = moe, list(row_groups)
        self.loads = torch.zeros(len(moe.layers), moe.experts, dtype=torch.int64, device=device)
        self.networks: list[nn.Module] = []
        self.batch: tuple[Layout, Tensor] | None = None  # during a forward pass, and not a recomputed one
        self.is_watching = False
        self.logits: list[Tensor] = []
        self.chosen: list[Tensor] = []

    def watch(self, network: nn.Module, blocks: list[nn.Module]) -> None:
        """Call this once the blocks have their other hooks, which then see the terms that are added here."""
        self.networks.append(network)
        numbers = {}
        for number, layer in enumerate(self.moe.layers):
            if (stack := find(network, layer.experts)) is None:  # another stage has it
                continue
            numbers[stack] = number
            stack.register_forward_pre_hook(self._note_choice, with_kwargs=True)
            if self.moe.balance == "loss" and layer.router:
                network.get_submodule(layer.router).register_forward_hook(self._note_logits)
        for block in blocks:
            if own := [numbers[module] for module in block.modules() if module in numbers]:
                block.register_forward_hook(torch.compiler.disable(self._reckoner(own)), prepend=True)

    def begin(self, layout: Layout, is_text: Tensor) -> None:
        """`is_text` is (rows, columns) for the tokens that the routers of this rank will see."""
        self.batch, self.is_watching = (layout, is_text), torch.is_grad_enabled()

    def end(self) -> None:
        self.batch, self.is_watching = None, False

    def imbalance(self) -> Tensor:
        """The fullest expert's load over the mean, averaged over the layers."""
        loads = self.loads.double()
        return (loads.amax(1) / loads.mean(1).clamp(min=1e-9)).mean()

    def update_biases(self, taken: Tensor) -> None:
        """DeepSeek-V3's rule, once `loads` are the global batch's. `taken` is false for a skipped step."""
        if self.moe.balance != "bias":
            return
        shortfalls = self.loads.sum(1, keepdim=True) - self.loads * self.moe.experts
        changes = shortfalls.sign() * (self.moe.weight * taken.to(self.loads.device))
        for layer, change in zip(self.moe.layers, changes, strict=True):
            for network in self.networks:
                if layer.bias and find(network, layer.experts) is not None:
                    network.get_buffer(layer.bias).add_(change)

    def _note_choice(self, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_watching:
            self.chosen.append([*args, *kwargs.values()][1])

    def _note_logits(self, router: nn.Module, args: Any, output: Any) -> None:
        if not self.is_watching:
            return
        # Some routers put the logits first and some last. Their other outputs have one value a choice.
        wide = [
            x for x in compat.tensors_in(output) if x.is_floating_point() and x.shape[-1] == self.moe.experts
        ]
        self.logits.append(wide[0])

    def _reckoner(self, numbers: list[int]) -> Any:
        def reckon(*_: Any) -> None:
            if self.is_watching:
                for place, number in enumerate(numbers):
                    self._reckon(number, self.chosen[place], self.logits[place : place + 1])
            self.chosen.clear()
            self.logits.clear()

        return reckon

    def _reckon(self, number: int, chosen: Tensor, logits: list[Tensor]) -> None:
        assert self.batch
        (layout, is_text), moe = self.batch, self.moe
        rows = len(is_text)
        counted = is_text.long().repeat_interleave(chosen.shape[-1], dim=1)
        counts = counted.new_zeros(rows, moe.experts).scatter_add_(1, chosen.reshape(rows, -1), counted)
        self.loads[number] += counts.sum(0)
        if not logits:
            return
        for group in self.row_groups:
            dist.all_reduce(counts, group=group)
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)  # (rows, experts)
        scores = logits[0].float().view(*is_text.shape, -1)
        if moe.is_sigmoid:
            scores = torch.nn.functional.logsigmoid(scores)
        values = moe.experts * (scores.softmax(-1) * shares.unsqueeze(1)).sum(-1)
        layout.add_loss("moe_loss", values, moe.weight / len(moe.layers))
