"""`log.layers`: each layer's gradient norm, update-to-weight ratio and activation RMS."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.common import compat
from launcher.parallel.mesh import local
from launcher.train.model import ShardedModel
from launcher.train.stage import Stage

VERSION = 1


class LayerProbe:
    """Measures one update. A layer is a block, or a module with weights outside the blocks.

    It adds up sums of squares, of which each rank has a part. So the result does not depend on the mesh.
    """

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.sums: dict[tuple[str, str], Any] = defaultdict(float)  # by the quantity and the layer
        self.before: dict[str, Tensor] = {}

    @contextmanager
    def watching_activations(self) -> Iterator[None]:
        """Hook the blocks for this pass only. The hooks lie outside their compiled graphs."""
        with ExitStack() as hooks:
            for stage in self.model.stages.values():
                blocks = self.model.spec.plan.blocks_of(stage.network)
                for name, module in stage.network.named_modules():
                    if module in blocks:
                        hooks.enter_context(
                            module.register_forward_hook(partial(self._add_output, stage, name))
                        )
            yield

    def before_update(self) -> None:
        """Measure the gradients, which are not clipped yet, and copy the weights."""
        for name, parameter in self.model.trainable.items():
            self.before[name] = local(parameter).clone()
            self._add("weight", name, self.before[name])
            if parameter.grad is not None:
                self._add("gradient", name, local(parameter.grad))

    def record(self, step: int) -> dict[str, Any]:
        """Return the line of layers.jsonl, once the weights are updated. Collective."""
        for name, parameter in self.model.trainable.items():
            self._add("update", name, self.before.pop(name).sub_(local(parameter)))
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for part in self.model.mesh.world.all_gather_object(
            {key: float(total) for key, total in self.sums.items()}
        ):
            for key, total in part.items():
                totals[key] += total

        def roots(of: str, over: str | None, having: str) -> dict[str, float | None]:
            layers = dict.fromkeys(map(self._layer_of, self.model.names))
            found = {
                layer: math.sqrt(totals[of, layer] / (totals[over, layer] if over else 1))
                for layer in layers
                if (having, layer) in totals and (over is None or totals[over, layer])
            }
            return {layer: value if math.isfinite(value) else None for layer, value in found.items()}

        return {
            "version": VERSION,
            "step": step,
            "grad_norm": roots("gradient", None, having="weight"),
            "update_ratio": roots("update", "weight", having="weight"),
            "activation_rms": roots("output", "values", having="values"),
        }

    def _layer_of(self, parameter: str) -> str:
        plan = self.model.spec.plan
        if plan.blocks and parameter.startswith(f"{plan.blocks}."):
            return f"{plan.blocks}.{parameter.removeprefix(f'{plan.blocks}.').partition('.')[0]}"
        ends = (end for end in (plan.embedding, plan.head) if end and parameter.startswith(f"{end}."))
        return next(ends, parameter.rpartition(".")[0] or parameter)

    def _add(self, quantity: str, parameter: str, shard: Tensor) -> None:
        squares = torch.linalg.vector_norm(shard, dtype=torch.float64).square()
        self.sums[quantity, self._layer_of(parameter)] += squares / self.model.copies(parameter)

    def _add_output(self, stage: Stage, layer: str, block: nn.Module, args: Any, output: Any) -> None:
        if stage.terms is None:  # a recomputed pass
            return
        is_text = stage.terms.batch.is_text.chunk(stage.tp_size, dim=1)[stage.tp_rank]
        for hidden in compat.tensors_in(output)[:1]:
            if hidden.shape[:2] == is_text.shape:
                values = local(hidden).reshape(*is_text.shape, -1)
                norms = torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).double()
                self.sums["output", layer] += norms.square().where(is_text, 0).sum()
                self.sums["values", layer] += is_text.sum() * values.shape[-1]
