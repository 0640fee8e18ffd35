"""One plain process in fp32: no sharding, a dense attention mask, all the logits, torch's own AdamW."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import start_weights
from launcher.config.learning_rate import with_learning_rate
from launcher.config.schema import Config
from launcher.data.rows import IGNORE, Rows
from launcher.modeling.parameters import choose_rates
from launcher.modeling.spec import ModelSpec, allocate
from launcher.parallel.context import Layout
from launcher.parallel.plan import find
from launcher.parallel.scan import Kernel
from launcher.train.balance import Balancer
from launcher.train.custom_objective import CustomObjective, Tokens
from launcher.train.custom_optim import construct
from launcher.train.muon import orthogonalise
from launcher.train.optim import parameter_groups
from launcher.train.stages import load_stage


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Over (rows, length, heads, dim)."""
    if chunk:
        positions = positions % chunk
    index = torch.arange(q.shape[1], device=q.device)
    distance = index[:, None] - index
    visible = ((distance >= 0) & (distance <= positions[:, :, None]) & (distance < (window or len(index))))[
        :, None
    ]
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    if not softcap and sinks is None:  # torch's function never holds all the scores of a long row
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(1, 2)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return (scores.softmax(-1)[..., : len(index)] @ v).transpose(1, 2)


@dataclass(frozen=True)
class _DenseLayout(Layout):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return dense_attention(q, k, v, self.positions, **options)

    def scan(
        self, kernel: Kernel, sequences: Sequence[Tensor], weights: Sequence[Tensor | None] = (), **_: Any
    ) -> Tensor:
        """One call for each document of the one row."""
        cuts = self.starts[0].nonzero().flatten()[1:].tolist()
        documents = zip(*(x.tensor_split(cuts, dim=1) for x in sequences), strict=True)
        return torch.cat([kernel(*document, *weights) for document in documents], dim=1)


class PlainTrainer:
    def __init__(
        self, spec: ModelSpec, config: Config, device: torch.device, start: Checkpoint | None
    ) -> None:
        self.spec, self.optim, self.device = spec, with_learning_rate(config, spec.width).optim, device
        allocate(spec.network, device)
        self.network = spec.network.to(device).train()
        self.parameters = dict(self.network.named_parameters())
        if start:
            load_stage(self.parameters, spec, config, start)
        else:
            start_weights(self.parameters, spec, None)

        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.rates = choose_rates(spec, self.optim)
        self.momenta = {n: torch.zeros_like(p) for n, p in self.trainable.items() if self.rates[n].by_muon}
        rest = {name: p for name, p in self.trainable.items() if name not in self.momenta}
        groups = parameter_groups(rest, self.rates)
        if self.optim.name == "custom":
            self.optimizer = construct(self.optim, groups)
        else:
            self.optimizer = torch.optim.AdamW(
                groups, betas=self.optim.betas, eps=self.optim.eps, foreach=False
            )
        self.balancer = None
        if spec.mixture:
            self.balancer = Balancer(spec.mixture, device)
            self.balancer.watch(self.network, spec.plan.blocks_of(self.network))
        self.z_loss, self.custom = config.objective.z_loss, None
        if config.objective.name == "custom":
            self.custom = CustomObjective(config.objective)

    def forward_backward(self, rows: Rows) -> float:
        """The mean loss, leaving its gradient. A row at a time, so that any batch fits."""
        self.network.zero_grad()
        if self.balancer:
            self.balancer.loads.zero_()
        is_label = rows.labels != IGNORE
        documents = rows.documents + np.arange(len(rows.tokens))[:, None] * rows.tokens.shape[1]
        totals = int(is_label.sum()), len(np.unique(documents[is_label]))
        total = 0.0
        for row in zip(rows.tokens, rows.labels, rows.positions, documents, rows.is_text, strict=True):
            tokens, labels, positions, numbers, is_text = (
                torch.tensor(x[None], device=self.device) for x in row
            )
            layout, chosen = _DenseLayout.whole(positions), labels != IGNORE
            if self.balancer:
                self.balancer.begin(layout, is_text)
            logits = self._logits(tokens, layout)[chosen]
            losses = self._losses(logits, labels[chosen], positions[chosen], numbers[chosen], totals)
            loss = losses.sum() / max(1, totals[0])
            for _, values, weight in layout.terms:
                loss = loss + weight * values[is_text].sum() / int(rows.is_text.sum())
            loss.backward()
            total += loss.item()
        return total

    @torch.no_grad()
    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimizer.step()
        if self.balancer:
            self.balancer.update_biases(torch.tensor(True))
        for name, momentum in self.momenta.items():
            weight, rates = self.trainable[name], self.rates[name]
            if weight.grad is None:
                continue
            momentum.lerp_(weight.grad, 1 - self.optim.momentum)
            direction = orthogonalise(weight.grad.lerp(momentum, self.optim.momentum), torch.float32)
            size = 0.2 * math.sqrt(max(weight.shape[-2:]))
            weight.sub_(lr * rates.lr_scale * (rates.weight_decay * weight + size * direction))

    def _losses(
        self, logits: Tensor, labels: Tensor, positions: Tensor, documents: Tensor, totals: tuple[int, int]
    ) -> Tensor:
        logprob, logsumexp = -F.cross_entropy(logits, labels, reduction="none"), logits.logsumexp(-1)
        if self.custom is None:
            return self.z_loss * logsumexp.square() - logprob

        def document_sum(values: Tensor) -> Tensor:
            return (documents[:, None] == documents).float() @ values.float()

        tokens = Tokens(logprob, logsumexp, labels, positions, documents, *totals, document_sum)
        return self.custom.entries(tokens)["loss"]

    def _logits(self, tokens: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        output = spec.forward(self.network, tokens, layout)
        if (head := find(self.network, spec.plan.head)) is None:
            return output
        logits, cap = head(output) * spec.logit_scale, spec.logit_softcap
        return cap * torch.tanh(logits / cap) if cap else logits
