"""Make the plain process choose the experts that the GPU chose.

In 16 bits, rounding sends a few tokens to other experts. That would change the gradients by far more than the
rounding itself does, and so hide a real fault.
"""

from collections import defaultdict
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from launcher.train.balance import Balancer


class SameRouting(TorchFunctionMode):
    """Records the choices of a model on one rank. As a context, it replays them to a `PlainTrainer`."""

    def __init__(self, balancer: Balancer) -> None:
        super().__init__()
        self.moe, self.calls = balancer.moe, count()
        self.chosen: dict[int, list[Tensor]] = defaultdict(list)  # by layer, for each micro-batch
        self.changed: list[Tensor] = []  # for each token and layer, whether its experts were replaced
        count_choices = balancer._count_layer

        def record(layer: int, chosen: Tensor, logits: list[Tensor]) -> None:
            self.chosen[layer].append(chosen.flatten(0, -2).cpu())
            count_choices(layer, chosen, logits)

        balancer._count_layer = record

    def rerouted_share(self) -> float:
        return torch.cat(self.changed).float().mean().item()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self.moe.experts,):
            return result
        # The plain process takes one sequence at a time through all the layers.
        sequence, layer = divmod(next(self.calls), len(self.moe.layers))
        chosen = torch.cat(self.chosen[layer]).split(len(args[0]))[sequence]
        self.changed.append((chosen.sort().values != result.indices.sort().values).any(1))
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
