"""Drawing the next token of each sequence, on the device and with no generator state.

A draw's random numbers are a hash of its sequence's key and of its own number, so they are the same in any
batch and on any device. A token is chosen by the Gumbel-max trick, where rounding changes only a near tie.
With cumulative probabilities it would change most draws from the tail.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

# A block of the vocabulary is drawn first, and then a token in it. That takes far fewer random numbers.
_BLOCK = 256
# SplitMix64's constants, as signed integers.
_STRIDE, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def random_key(*identity: object) -> int:
    """Return the key of the sequence that these values name."""
    return xxhash.xxh64_intdigest(repr(identity).encode()) - 2**63


@dataclass(frozen=True)
class Draw:
    vocab_size: int  # the tokenizer's. The model's further rows are never drawn
    temperature: float
    top_k: int
    top_p: float

    def __call__(self, logits: Tensor, keys: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a token for each row of logits, its log-probability, and the entropy of the row.

        The last two are at the temperature and before any truncation, as the trainer computes them.
        """
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        logprobs = logits.log_softmax(1)
        allowed = logprobs[:, : self.vocab_size]
        if self.temperature:
            tokens = _sample(truncate(allowed, self.top_k, self.top_p), _hash(keys + numbers * _STRIDE))
        else:
            tokens = allowed.argmax(1)
        entropies = -(logprobs.exp() * logprobs).nansum(1)
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0], entropies


def truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Return each row with -inf outside its `top_k` likeliest tokens, and then outside their nucleus."""
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(1).sort(descending=True, stable=True)
        is_outside = probabilities.cumsum(1) - probabilities >= top_p
        logits = logits.masked_fill(is_outside.scatter(1, order, is_outside), -torch.inf)
    return logits


def _sample(logits: Tensor, seeds: Tensor) -> Tensor:
    blocks = F.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    noise = _gumbel(seeds, _BLOCK + blocks.shape[1])
    block = (blocks.logsumexp(2) + noise[:, _BLOCK:]).argmax(1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (inside + noise[:, :_BLOCK]).argmax(1)


def _gumbel(seeds: Tensor, count: int) -> Tensor:
    """Return `count` Gumbel-distributed numbers for each seed."""
    bits = _hash(seeds[:, None] + torch.arange(1, count + 1, device=seeds.device) * _STRIDE)
    uniform = (_shift_right(bits, 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _hash(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 30)) * _FIRST
    x = (x ^ _shift_right(x, 27)) * _SECOND
    return x ^ _shift_right(x, 31)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift as if the integers were unsigned."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
