"""One plain process in fp32: no sharding, a dense attention mask, all the logits, torch's own AdamW."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from launcher.batching.batch import BatchCounts
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import load_parameters
from launcher.config.schema import Config, with_learning_rate
from launcher.data.sequences import IGNORE, Sequences
from launcher.kernels.scan import Kernel
from launcher.modeling.spec import ModelSpec, allocate
from launcher.objectives.base import LOGITS, TEACHER_LOGITS, Tokens, build_objective
from launcher.objectives.reference import REFERENCE_LOGPROB
from launcher.objectives.teacher import Teacher
from launcher.optim.groups import choose_rates
from launcher.optim.muon import orthogonalise
from launcher.optim.optimizer import build_custom_optimizer, parameter_groups
from launcher.parallel.context import Layout
from launcher.parallel.plan import find
from launcher.train.balance import Balancer
from launcher.train.init_from import load_stage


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
    """Compute causal attention within documents by a dense mask, on (batch, length, heads, dim) tensors."""
    if chunk:
        positions = positions % chunk
    index, positions = torch.arange(q.shape[1], device=q.device), positions.int()
    # A query sees a key if every position after the key, up to the query's own, is higher than the key's.
    following = positions.roll(-1, 1)[:, None].masked_fill(index[:, None] <= index, len(index))
    visible = (following.flip(2).cummin(2).values.flip(2) > positions[:, None]) & (index[:, None] >= index)
    if window:
        visible &= positions[:, :, None] - positions[:, None] < window
    visible = visible[:, None]
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    if not softcap and sinks is None:  # torch's function never holds all the scores of a long sequence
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
        """Run a recurrence on a single sequence, with one call of the kernel for each document."""
        cuts = self.starts[0].nonzero().flatten()[1:].tolist()
        documents = zip(*(x.tensor_split(cuts, dim=1) for x in sequences), strict=True)
        return torch.cat([kernel(*document, *weights) for document in documents], dim=1)


class PlainTrainer:
    """Trains a model in one process with plain torch, as the reference for any mesh."""

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        device: torch.device,
        start: Checkpoint | None,
        teacher: Teacher | None = None,
    ) -> None:
        self.spec, self.optim, self.device = spec, with_learning_rate(config, spec.width).optim, device
        allocate(spec.network, device)
        self.network = spec.network.to(device).train()
        self.parameters = dict(self.network.named_parameters())
        if start:
            load_stage(self.parameters, spec, config, start)
        else:
            load_parameters(self.parameters, spec, None)

        self.teacher = teacher
        if teacher:
            allocate(teacher.spec.network, device)
            load_parameters(
                dict(teacher.spec.network.to(device).eval().named_parameters()), teacher.spec, None
            )

        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.rates = choose_rates(spec, self.optim)
        self.momenta = {n: torch.zeros_like(p) for n, p in self.trainable.items() if self.rates[n].by_muon}
        rest = {name: p for name, p in self.trainable.items() if name not in self.momenta}
        groups = parameter_groups(rest, self.rates)
        if self.optim.name == "custom":
            self.optimizer = build_custom_optimizer(self.optim, groups)
        else:
            self.optimizer = torch.optim.AdamW(
                groups, betas=self.optim.betas, eps=self.optim.eps, foreach=False
            )
        self.balancer = None
        if spec.moe:
            self.balancer = Balancer(spec.moe, device)
            self.balancer.watch(self.network, spec.plan.blocks_of(self.network))
        self.objective = build_objective(config)
        self.network.train(self.objective.uses_dropout)
        self.initial: dict[str, Tensor] = {}
        if config.objective.needs_reference:
            self.initial = {name: tensor.detach().clone() for name, tensor in self._changing().items()}

    def forward_backward(self, batch: Sequences) -> float:
        """Compute the gradient and return the mean loss, one sequence at a time so that any batch fits."""
        self.network.zero_grad()
        is_label = batch.labels != IGNORE
        documents = batch.documents + np.arange(len(batch.tokens))[:, None] * batch.tokens.shape[1]
        counts = int(batch.is_text.sum()), int(is_label.sum()), len(np.unique(documents[is_label]))
        totals = BatchCounts(*counts, attention_pairs=0)
        indices = range(len(batch.tokens))
        references = []
        if self.initial:
            with self._initial_weights():
                references = [self._score(batch, index, documents, totals)[0].logprob for index in indices]
        if self.balancer:
            self.balancer.loads.zero_()
        total = 0.0
        for index in indices:
            tokens, terms = self._score(batch, index, documents, totals)
            if references:
                tokens = replace(tokens, columns={**tokens.columns, REFERENCE_LOGPROB: references[index]})
            loss = self.objective.plain_loss(tokens) / max(1, self.objective.count(totals)) + terms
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

    def _score(
        self, batch: Sequences, index: int, documents: NDArray, totals: BatchCounts
    ) -> tuple[Tokens, Tensor | int]:
        """Return the labelled tokens of one sequence, and its share of the terms that the model adds."""

        def take(array: NDArray) -> Tensor:
            return torch.tensor(array[index][None], device=self.device)

        labels, positions, is_text = take(batch.labels), take(batch.positions), take(batch.is_text)
        layout, chosen = _DenseLayout.whole(positions), labels != IGNORE
        if self.balancer:
            self.balancer.begin(layout, is_text)
        logits, numbers = _logits(self.spec, take(batch.tokens), layout)[chosen], take(documents)[chosen]
        logits = logits / self.objective.temperature
        columns = {name: take(values)[chosen] for name, values in batch.columns.items()}
        if self.teacher:
            of_teacher = _logits(self.teacher.spec, take(batch.tokens), _DenseLayout.whole(positions))[chosen]
            columns |= {LOGITS: logits, TEACHER_LOGITS: of_teacher[:, : self.teacher.shared_ids]}
        tokens = Tokens(
            logprob=-F.cross_entropy(logits, labels[chosen], reduction="none"),
            logsumexp=logits.logsumexp(-1),
            labels=labels[chosen],
            positions=positions[chosen],
            documents=numbers,
            batch_tokens=totals.labelled,
            batch_documents=totals.documents,
            document_sum=lambda values: (numbers[:, None] == numbers).float() @ values.float(),
            columns=columns,
        )
        return tokens, sum(
            weight * values[is_text].sum() / totals.tokens for _, values, weight in layout.terms
        )

    def _changing(self) -> dict[str, Tensor]:
        """Return the tensors that training changes."""
        return {**self.trainable, **dict(self.network.named_buffers())}

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        """Give the model its initial weights within this block, with gradients turned off."""
        with torch.no_grad():
            held = {name: tensor.clone() for name, tensor in self._changing().items()}
            for name, tensor in self._changing().items():
                tensor.copy_(self.initial[name])
            yield
            for name, tensor in self._changing().items():
                tensor.copy_(held[name])


def _logits(spec: ModelSpec, tokens: Tensor, layout: Layout) -> Tensor:
    output = spec.forward(spec.network, tokens, layout)
    head = find(spec.network, spec.plan.head)
    if head is None:
        return output
    logits, cap = head(output) * spec.logit_scale, spec.logit_softcap
    return cap * torch.tanh(logits / cap) if cap else logits
