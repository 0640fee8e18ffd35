"""The fused loss: token scores computed together with the output projection, in chunks of tokens.

So the logits of a whole batch never exist. A pass makes the logits of one chunk, turns them into their own
gradient in place, and multiplies that out. Cross-entropy knows its gradient in advance, and needs one such
pass. Any other loss takes one for the scores and a second for the gradient.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from launcher.common import compat
from launcher.kernels.matmul import add_matmul, linear, matmul, matmul_dtype

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}
_ALIGNMENT = 16  # Triton vectorises the loads of a row only if this divides its length


@dataclass(frozen=True)
class Vocabulary:
    """The part of the output projection that this rank applies."""

    weight: Tensor
    bias: Tensor | None
    widest: int  # the rows of the largest part, the same number on every rank
    first: int = 0  # the token id of the weight's first row
    group: dist.ProcessGroup | None = None  # the ranks that hold the other parts
    update: Tensor | None = None  # LoRA's B. Its inputs are then the last columns of the hidden states


class Scores(NamedTuple):
    """One fp32 value for each labelled token."""

    logprob: Tensor  # of the label
    logsumexp: Tensor


@dataclass(frozen=True)
class LossOptions:
    logit_scale: float = 1.0
    softcap: float | None = None
    compile: bool = False

    def at_temperature(self, temperature: float) -> "LossOptions":
        """Return the options that also divide the logits by a temperature, after any softcap."""
        softcap = self.softcap and self.softcap / temperature
        return replace(self, logit_scale=self.logit_scale / temperature, softcap=softcap)


@dataclass(frozen=True)
class Logits:
    """The logits of a micro-batch's labelled tokens, not yet computed. Under TP, using them is collective."""

    hidden: Tensor  # (tokens, dim); with no vocabulary, the logits themselves
    vocabulary: Vocabulary | None
    labels: Tensor
    options: LossOptions = LossOptions()

    def at_temperature(self, temperature: float) -> "Logits":
        """Return these logits divided by a temperature, which applies after any softcap."""
        if temperature == 1:
            return self
        if self.vocabulary is None:
            return replace(self, hidden=self.hidden.float() / temperature)
        return replace(self, options=self.options.at_temperature(temperature))

    def scores(self) -> Scores:
        """Return the scores, which any differentiable loss can use."""
        if self.vocabulary is None:
            logits = self.hidden.float()
            logsumexp = logits.logsumexp(1)
            return Scores(logits.gather(1, self.labels[:, None])[:, 0] - logsumexp, logsumexp)
        return Scores(*_Scores.apply(self, *self.operands()))

    def cross_entropy(self, factor: float, z_loss: float = 0) -> tuple[Tensor, Scores]:
        """Return `factor` × the sum of cross-entropy and `z_loss` × logsumexp², and detached scores."""
        if self.vocabulary is None or not torch.is_grad_enabled():
            scores = self.scores()
            return _summed_loss(scores, factor, z_loss), scores
        loss, *scores = _CrossEntropy.apply(self, factor, z_loss, *self.operands())
        return loss, Scores(*scores)

    @torch.no_grad()
    def scores_and_hits(self) -> tuple[Scores, Tensor]:
        """Return detached scores, and whether each label is the argmax of its logits."""
        if self.vocabulary is None:
            return self.scores(), self.hidden.argmax(1) == self.labels
        tops = self.hidden.new_empty(len(self.hidden), dtype=torch.float32), torch.empty_like(self.labels)
        scores, _ = _project(self, None, (), tops)
        return scores, _argmax_over_ranks(*tops, self.vocabulary) == self.labels

    def operands(self) -> tuple[Tensor | None, ...]:
        """Return the tensors that autograd must see, in the order of `Projection.gradients`."""
        if self.vocabulary is None:
            return self.hidden, None, None, None
        return self.hidden, self.vocabulary.weight, self.vocabulary.bias, self.vocabulary.update


def tokens_at_once(vocab_size: int, device_type: str) -> int:
    """Return the number of tokens in a chunk."""
    return max(1, _LOGITS_AT_ONCE[device_type] // vocab_size // 128) * 128


def _argmax_over_ranks(logits: Tensor, places: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return the ids of the likeliest tokens, given each rank's top logits and their places. Collective."""
    ids = places + vocabulary.first
    if vocabulary.group is not None:
        highest = logits.clone()
        dist.all_reduce(highest, dist.ReduceOp.MAX, vocabulary.group)
        ids.masked_fill_(logits < highest, torch.iinfo(ids.dtype).max)
        dist.all_reduce(ids, dist.ReduceOp.MIN, vocabulary.group)
    return ids


def _summed_loss(scores: Scores, factor: float, z_loss: float) -> Tensor:
    losses = z_loss * scores.logsumexp.square() - scores.logprob
    return (losses.sum(dtype=torch.float64) * factor).float()


class WithKnownGradients(torch.autograd.Function):
    """A loss whose forward pass leaves the gradients of its last inputs in `ctx.gradients`."""

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(upstream)
        return *[None] * (len(ctx.needs_input_grad) - len(gradients)), *gradients


class _CrossEntropy(WithKnownGradients):
    @staticmethod
    def forward(ctx: Any, logits: Logits, factor: float, z_loss: float, *operands: Any) -> tuple[Tensor, ...]:
        gains = logits.hidden.new_zeros(len(logits.hidden), 3, dtype=torch.float32)
        gains[:, 0].fill_(-factor)
        gains[:, 2].fill_(2 * z_loss * factor)
        scores, ctx.gradients = _project(logits, gains, ctx.needs_input_grad[3:])
        ctx.mark_non_differentiable(*scores)
        return _summed_loss(scores, factor, z_loss), *scores


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits, *operands: Any) -> tuple[Tensor, ...]:
        ctx.logits = logits
        scores, _ = _project(logits, None, ())
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlogprob: Tensor, dlogsumexp: Tensor) -> tuple[Tensor | None, ...]:
        logits, ctx.logits = ctx.logits, None
        gains = torch.stack([dlogprob, dlogsumexp, torch.zeros_like(dlogprob)], dim=1)
        _, gradients = _project(logits, gains, ctx.needs_input_grad[1:])
        return None, *gradients


def _project(
    logits: Logits, gains: Tensor | None, wanted: tuple[bool, ...], tops: tuple[Tensor, Tensor] | None = None
) -> tuple[Scores, list[Tensor | None]]:
    """Return the scores, and the `wanted` gradients of the hidden states, weight, bias and LoRA update.

    `gains` is (tokens, 3): the gradient of logprob, and a and b, where that of logsumexp is a + b ×
    logsumexp. `tops` are filled with the highest of this rank's logits for each token, and its place among
    them.
    """
    head = Projection(logits, wanted)
    scores = Scores(*(head.hidden.new_empty(len(head.hidden), dtype=torch.float32) for _ in Scores._fields))
    for rows in head.chunks():
        chunk = head.multiply(rows)
        if tops is not None:  # the scale and the softcap keep the order
            tops[0][rows], tops[1][rows] = chunk[:, : head.size].max(1)
        scores.logprob[rows], scores.logsumexp[rows], dlogits = head.softmax(
            chunk, rows, None if gains is None else gains[rows]
        )
        del chunk
        if dlogits is not None:
            head.add_gradients(rows, dlogits)
        del dlogits
    return scores, head.gradients()


class Projection:
    """Makes logits a chunk of tokens at a time, and adds up the gradients that follow from theirs."""

    def __init__(self, logits: Logits, wanted: tuple[bool, ...] = ()) -> None:
        """`wanted` says which of `Logits.operands` need a gradient."""
        vocabulary, self.dtype = logits.vocabulary, logits.hidden.dtype
        wide = matmul_dtype(self.dtype, logits.hidden.device)
        self.hidden = logits.hidden.detach().to(wide)
        self.weight, self.bias, self.update = (
            None if operand is None else _aligned(operand, wide) for operand in logits.operands()[1:]
        )
        self.size = self.widest = self.hidden.shape[1]  # of this rank's vocabulary, without the padding
        self.labels, self.group, self.options = logits.labels, None, LossOptions()
        if vocabulary:
            self.size, self.widest = len(vocabulary.weight), vocabulary.widest
            self.labels, self.group = logits.labels - vocabulary.first, vocabulary.group
            self.options = logits.options
        wanted = wanted or (False,) * 4
        self.dhidden = torch.empty_like(self.hidden) if wanted[0] else None
        self.is_written = False  # the first chunk overwrites the gradients, which saves zeroing them
        self.dweight, self.dbias, self.dupdate = (
            torch.empty_like(operand, dtype=torch.float32) if is_wanted and operand is not None else None
            for operand, is_wanted in zip((self.weight, self.bias, self.update), wanted[1:], strict=True)
        )

    def chunks(self) -> list[slice]:
        step = tokens_at_once(self.widest, self.hidden.device.type)
        return [slice(start, start + step) for start in range(0, len(self.hidden), step)]

    def multiply(self, rows: slice) -> Tensor:
        """Return new logits for those tokens, before any scale or softcap."""
        hidden = self.hidden[rows]
        if self.weight is None:
            return hidden.clone()
        if self.update is None:
            return linear(hidden, self.weight, self.bias)
        own, low_rank = (part.contiguous() for part in hidden.tensor_split([self.weight.shape[1]], dim=1))
        return linear(own, self.weight, self.bias).addmm_(low_rank, self.update.T)

    def softmax(self, chunk: Tensor, rows: slice, gains: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        """Return a chunk's logprob, its logsumexp, and with `gains` its gradient, which may overwrite it."""
        options = self.options
        # A single token would get a graph of its own.
        softmax: Any = _compiled_softmax if options.compile and len(chunk) > 1 else _softmax
        return softmax(
            chunk, self.labels[rows], gains, self.size, self.group, options.logit_scale, options.softcap
        )

    def add_gradients(self, rows: slice, dlogits: Tensor) -> None:
        if self.weight is None:
            if self.dhidden is not None:
                self.dhidden[rows] = dlogits
            return
        own, low_rank = slice(0, self.weight.shape[1]), slice(self.weight.shape[1], None)  # of the columns
        if self.dhidden is not None:
            self.dhidden[rows, own] = matmul(dlogits, self.weight)
            if self.update is not None:
                self.dhidden[rows, low_rank] = matmul(dlogits, self.update)
        is_first, self.is_written = not self.is_written, True
        if self.dweight is not None:
            add_matmul(self.dweight, dlogits.T, self.hidden[rows, own], overwrite=is_first)
        if self.dbias is not None:
            (self.dbias.copy_ if is_first else self.dbias.add_)(dlogits.sum(0, dtype=torch.float32))
        if self.dupdate is not None:
            add_matmul(self.dupdate, dlogits.T, self.hidden[rows, low_rank].contiguous(), overwrite=is_first)

    def gradients(self) -> list[Tensor | None]:
        of_head = map(self._finished, (self.dweight, self.dbias, self.dupdate))
        return [None if total is None else total.to(self.dtype) for total in (self.dhidden, *of_head)]

    def _finished(self, total: Tensor | None) -> Tensor | None:
        """Return a gradient without its padding. Autograd can add to it in place only if it is no view."""
        if total is None:
            return None
        if not self.is_written:
            total.zero_()
        return total[: self.size] if len(total) > self.size else total


def _aligned(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a parameter of the head in `dtype`, padded with zeros so that a GPU's logits are aligned.

    With an odd vocabulary, as after adding a token, cuBLAS and Triton would read one value at a time.
    """
    parameter = parameter.detach().to(dtype)
    missing = -len(parameter) % _ALIGNMENT
    if not parameter.is_cuda or not missing:
        return parameter
    return torch.cat([parameter, parameter.new_zeros(missing, *parameter.shape[1:])])


def _softmax(
    logits: Tensor,
    labels: Tensor,
    gains: Tensor | None,
    size: int,
    group: dist.ProcessGroup | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return logprob, logsumexp and the logits' gradient.

    The columns from `size` on are padding. `labels` may fall in another rank's part of the vocabulary.
    """
    x = logits.float()
    if scale != 1:
        x.mul_(scale)
    if softcap:
        slope = 1 - x.div_(softcap).tanh_().square()
        x.mul_(softcap)
    if size < x.shape[1]:
        x.masked_fill_(torch.arange(x.shape[1], device=x.device) >= size, -torch.inf)
    here = ((labels >= 0) & (labels < size))[:, None]
    index = labels.clamp(0, size - 1)[:, None]

    top = x.amax(1, keepdim=True)
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    chosen = (x.gather(1, index) - top) * here
    sums = torch.cat([x.sub_(top).exp_().sum(1, keepdim=True), chosen], dim=1)
    if group is not None:
        dist.all_reduce(sums, group=group)
    mass, chosen = sums[:, :1], sums[:, 1:]
    logprob, logsumexp = chosen - mass.log(), top + mass.log()
    if gains is None:
        return logprob[:, 0], logsumexp[:, 0], None

    dlogprob, constant, slope_of_sum = (gains * scale).split(1, dim=1)
    spread = (constant + slope_of_sum * logsumexp - dlogprob) / mass
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, where a scatter would not
        x = x * spread + here * dlogprob * (torch.arange(x.shape[1], device=x.device) == index)
    else:
        x.mul_(spread).scatter_add_(1, index, here * dlogprob)
    if softcap:
        x.mul_(slope)
    return logprob[:, 0], logsumexp[:, 0], x.to(logits.dtype)


def _compiled_softmax(logits: Tensor, labels: Tensor, gains: Tensor | None, *options: Any) -> Any:
    """Run `_softmax` as one graph for any number of tokens.

    The vocabulary's size stays static, so that Triton knows how rows are aligned and vectorises its loads.
    """
    compat.mark_rows_dynamic(*compat.tensors_in((logits, labels, gains)))
    return _compiled()(logits, labels, gains, *options)


@cache
def _compiled() -> Any:
    return torch.compile(_softmax, dynamic=False)
