"""The fused loss of distillation: the divergence between two models' next-token distributions.

Like cross-entropy, it knows its gradient in advance. One pass makes both models' logits for a chunk of
tokens, turns them into the student's gradient, and multiplies that out.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from launcher.common import compat
from launcher.kernels.loss import Logits, LossOptions, Projection, WithKnownGradients


@dataclass(frozen=True)
class Divergence:
    kind: Literal["forward_kl", "reverse_kl", "jsd"]
    temperature: float = 1.0
    teacher_share: float = 0.5  # of JSD's mixture
    ce_weight: float = 0.0

    def __call__(self, student: Logits, teacher: Logits, factor: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return `factor` × the summed loss, and each token's detached divergence and cross-entropy.

        Under TP, both heads must begin at the same token id. The divergence is over the ids that both have.
        In training, the cross-entropy is zero unless it has a weight.
        """
        if not torch.is_grad_enabled():
            return self.compute(student, teacher, factor, None)[0]
        return _Divergence.apply(self, student, teacher, factor, *student.operands())

    def compute(
        self, student: Logits, teacher: Logits, factor: float, wanted: tuple[bool, ...] | None
    ) -> tuple[tuple[Tensor, Tensor, Tensor], list[Tensor | None]]:
        """Return the results of a call, and in training the `wanted` gradients of the student's operands."""
        own, other = Projection(student, wanted or ()), Projection(teacher)
        divergences, logprobs = student.hidden.new_zeros(2, len(student.hidden), dtype=torch.float32)
        gains = torch.full_like(divergences, factor)[:, None]
        scales = own.options.at_temperature(self.temperature), other.options.at_temperature(self.temperature)
        size, compare = min(own.size, other.size), _compiled_compare if student.options.compile else _compare
        for rows in own.chunks():
            chunk, gain = own.multiply(rows), gains[rows] if wanted else None
            divergences[rows], dlogits = compare(
                chunk, other.multiply(rows), gain, size, own.group, *scales, self.kind, self.teacher_share
            )
            if self.ce_weight or not wanted:
                of_label = None if gain is None else F.pad(-self.ce_weight * gain, (0, 2))
                logprobs[rows], _, of_cross_entropy = own.softmax(chunk, rows, of_label)
                if dlogits is not None:
                    dlogits += of_cross_entropy
            del chunk
            if dlogits is not None:
                own.add_gradients(rows, dlogits)
            del dlogits
        loss = factor * (divergences - self.ce_weight * logprobs).sum(dtype=torch.float64)
        return (loss.float(), divergences, -logprobs), own.gradients()


class _Divergence(WithKnownGradients):
    @staticmethod
    def forward(
        ctx: Any, divergence: Divergence, student: Logits, teacher: Logits, factor: float, *operands: Any
    ) -> tuple[Tensor, ...]:
        results, ctx.gradients = divergence.compute(student, teacher, factor, ctx.needs_input_grad[4:])
        ctx.mark_non_differentiable(*results[1:])
        return results


def _compare(
    student: Tensor,
    teacher: Tensor,
    gains: Tensor | None,
    size: int,
    group: dist.ProcessGroup | None,
    of_student: LossOptions,
    of_teacher: LossOptions,
    kind: str,
    share: float,
) -> tuple[Tensor, Tensor | None]:
    """Return each token's divergence over the first `size` columns, and the student's gradient."""
    log_q, log_p = _treated(student[:, :size], of_student), _treated(teacher[:, :size], of_teacher)
    if of_student.softcap:
        slope = 1 - (log_q / of_student.softcap).square()
    totals = torch.stack([log_q.logsumexp(1, keepdim=True), log_p.logsumexp(1, keepdim=True)])
    if group is not None:
        top = totals.clone()
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
        totals = top + _summed((totals - top).exp(), group).log()
    log_q, log_p = log_q.sub_(totals[0]), log_p.sub_(totals[1])

    q = log_q.exp()
    if kind == "forward_kl":
        p = log_p.exp()
        divergence = _expectation(p, log_p.sub_(log_q), group)
        gradient = q.sub_(p)
    elif kind == "reverse_kl":
        ratio = log_q.sub_(log_p)
        divergence = _expectation(q, ratio, group)
        gradient = q.mul_(ratio.sub_(divergence))
    else:
        log_mixture = torch.logaddexp(log_p + math.log(share), log_q + math.log(1 - share))
        of_p = _expectation(log_p.exp(), log_p.sub_(log_mixture), group)
        ratio = log_q.sub_(log_mixture)
        of_q = _expectation(q, ratio, group)
        divergence = share * of_p + (1 - share) * of_q
        gradient = q.mul_(ratio.sub_(of_q)).mul_(1 - share)
    if gains is None:
        return divergence[:, 0], None
    gradient.mul_(gains * of_student.logit_scale)
    if of_student.softcap:
        gradient.mul_(slope)
    if size < student.shape[1]:
        gradient = F.pad(gradient, (0, student.shape[1] - size))
    return divergence[:, 0], gradient.to(student.dtype)


def _treated(logits: Tensor, options: LossOptions) -> Tensor:
    """Return a copy of the logits in fp32, after their scale and any softcap."""
    scaled = logits.float() * options.logit_scale
    if options.softcap:
        return scaled.div_(options.softcap).tanh_().mul_(options.softcap)
    return scaled


def _expectation(probabilities: Tensor, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return _summed((probabilities * values).sum(1, keepdim=True), group)


def _summed(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is not None:
        dist.all_reduce(values, group=group)
    return values


def _compiled_compare(student: Tensor, teacher: Tensor, gains: Tensor | None, *options: Any) -> Any:
    """Run `_compare` as one graph for any number of tokens."""
    compat.mark_rows_dynamic(*compat.tensors_in((student, teacher, gains)))
    return _compiled()(student, teacher, gains, *options)


@cache
def _compiled() -> Any:
    return torch.compile(_compare, dynamic=False)
