"""One plain process in fp32: no sharding, a dense attention mask, all the logits, torch's own AdamW."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import start_weights
from launcher.config.schema import Config
from launcher.data.rows import IGNORE, Rows
from launcher.modeling.spec import ModelSpec, allocate
from launcher.parallel.context import Layout
from launcher.parallel.plan import find
from launcher.train.muon import muon_names, orthogonalise


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Over (rows, length, heads, dim)."""
    index = torch.arange(q.shape[1], device=q.device)
    distance = index[:, None] - index
    visible = ((distance >= 0) & (distance <= positions[:, :, None]) & (distance < (window or len(index))))[
        :, None
    ]
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    if not softcap:  # torch's function never holds all the scores of a long row
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(1, 2)
    scores = softcap * torch.tanh(q @ k.mT * (scale or q.shape[-1] ** -0.5) / softcap)
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(1, 2)


@dataclass(frozen=True)
class _DenseLayout(Layout):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return dense_attention(q, k, v, self.positions, **options)


class PlainTrainer:
    def __init__(
        self, spec: ModelSpec, config: Config, device: torch.device, start: Checkpoint | None
    ) -> None:
        self.spec, self.optim, self.device = spec, config.optim, device
        allocate(spec.network, device)
        self.network = spec.network.to(device).train()
        self.parameters = dict(self.network.named_parameters())
        start_weights(self.parameters, spec, start)

        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        by_muon = muon_names(self.trainable, spec.plan) if self.optim.name == "muon" else []
        self.momenta = {name: torch.zeros_like(self.trainable[name]) for name in by_muon}
        groups = [
            {"params": [p], "weight_decay": self.optim.weight_decay * (p.ndim > 1)}
            for name, p in self.trainable.items()
            if name not in by_muon
        ]
        self.adamw = torch.optim.AdamW(
            groups or [{"params": []}], betas=self.optim.betas, eps=self.optim.eps, foreach=False
        )

    def backward(self, rows: Rows) -> float:
        """The mean loss, leaving its gradient. A row at a time, so that any batch fits."""
        self.network.zero_grad()
        total, labelled = 0.0, max(1, int((rows.labels != IGNORE).sum()))
        for row in zip(rows.tokens, rows.labels, rows.positions, strict=True):
            tokens, labels, positions = (torch.tensor(array[None], device=self.device) for array in row)
            logits = self._logits(tokens, _DenseLayout.whole(positions))
            loss = F.cross_entropy(logits[0], labels[0], reduction="sum") / labelled
            loss.backward()
            total += loss.item()
        return total

    @torch.no_grad()
    def update(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()
        for name, momentum in self.momenta.items():
            weight = self.trainable[name]
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            momentum.lerp_(gradient, 1 - self.optim.momentum)
            direction = orthogonalise(gradient.lerp(momentum, self.optim.momentum), torch.float32)
            size = 0.2 * math.sqrt(max(weight.shape))
            weight.sub_(lr * (self.optim.weight_decay * weight + size * direction))

    def _logits(self, tokens: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        output = spec.forward(self.network, tokens, layout)
        if (head := find(self.network, spec.plan.head)) is None:
            return output
        logits, cap = head(output) * spec.logit_scale, spec.logit_softcap
        return cap * torch.tanh(logits / cap) if cap else logits
