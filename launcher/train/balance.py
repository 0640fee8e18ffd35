"""Balancing the load of an MoE's experts, by an auxiliary loss or by a bias, and measuring it.

Neither depends on the mesh. The loss is computed for each sequence, since a sequence is the same however the
batch is split. The bias follows the counts of the whole global batch.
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
    """Counts the tokens that each expert gets, through hooks on one or more stages of a model."""

    def __init__(self, moe: MoeSpec, device: torch.device, sequence_groups: Iterable[Any] = ()) -> None:
        """The ranks of `sequence_groups` hold other parts of this rank's sequences."""
        self.moe, self.sequence_groups = moe, list(sequence_groups)
        self.loads = torch.zeros(len(moe.layers), moe.experts, dtype=torch.int64, device=device)
        self.networks: list[nn.Module] = []
        self.batch: tuple[Layout, Tensor] | None = None  # during a forward pass, and not a recomputed one
        self.is_watching = False
        self.logits: list[Tensor] = []
        self.chosen: list[Tensor] = []

    def watch(self, network: nn.Module, blocks: list[nn.Module]) -> None:
        """Hook the routers and blocks of a stage.

        Call this once the blocks have their other hooks, which then see the terms that are added here.
        """
        self.networks.append(network)
        layers = {}
        for layer_index, layer in enumerate(self.moe.layers):
            if (experts := find(network, layer.experts)) is None:  # another stage has it
                continue
            layers[experts] = layer_index
            experts.register_forward_pre_hook(self._note_choice, with_kwargs=True)
            if self.moe.balance == "loss" and layer.router:
                network.get_submodule(layer.router).register_forward_hook(self._note_logits)
        for block in blocks:
            if own := [layers[module] for module in block.modules() if module in layers]:
                block.register_forward_hook(torch.compiler.disable(self._counting_hook(own)), prepend=True)

    def begin(self, layout: Layout, is_text: Tensor) -> None:
        """Start a forward pass. `is_text` marks the real tokens among those that this rank's routers see."""
        self.batch, self.is_watching = (layout, is_text), torch.is_grad_enabled()

    def end(self) -> None:
        self.batch, self.is_watching = None, False

    def imbalance(self) -> Tensor:
        """Return the fullest expert's load over the mean load, averaged over the layers."""
        loads = self.loads.double()
        return (loads.amax(1) / loads.mean(1).clamp(min=1e-9)).mean()

    def update_biases(self, taken: Tensor) -> None:
        """Move each bias against its expert's load, as DeepSeek-V3 does, if the step was `taken`."""
        if self.moe.balance != "bias":
            return
        shortfalls = self.loads.sum(1, keepdim=True) - self.loads * self.moe.experts
        changes = shortfalls.sign() * (self.moe.weight * taken.to(self.loads.device))
        for layer, change in zip(self.moe.layers, changes, strict=True):
            for network in self.networks:
                if layer.bias and find(network, layer.experts) is not None:
                    network.get_buffer(layer.bias).add_(change)

    def _note_choice(self, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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

    def _counting_hook(self, layers: list[int]) -> Any:
        def count(*_: Any) -> None:
            if self.is_watching:
                for place, layer_index in enumerate(layers):
                    self._count_layer(layer_index, self.chosen[place], self.logits[place : place + 1])
            self.chosen.clear()
            self.logits.clear()

        return count

    def _count_layer(self, layer_index: int, chosen: Tensor, logits: list[Tensor]) -> None:
        """Add one layer's choices to the loads and, if its logits were kept, add its balancing loss."""
        assert self.batch
        (layout, is_text), moe = self.batch, self.moe
        rows = len(is_text)
        counted = is_text.long().repeat_interleave(chosen.shape[-1], dim=1)
        counts = counted.new_zeros(rows, moe.experts).scatter_add_(1, chosen.reshape(rows, -1), counted)
        self.loads[layer_index] += counts.sum(0)
        if not logits:
            return
        for group in self.sequence_groups:
            dist.all_reduce(counts, group=group)
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)  # (rows, experts)
        scores = logits[0].float().view(*is_text.shape, -1)
        if moe.is_sigmoid:
            scores = torch.nn.functional.logsigmoid(scores)
        values = moe.experts * (scores.softmax(-1) * shares.unsqueeze(1)).sum(-1)
        layout.add_loss("moe_loss", values, moe.weight / len(moe.layers))
