"""One plain process to compare with: no sharding, a dense attention mask, and all the logits at once."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from launcher.common import compat
from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.spec import allocate, fill
from launcher.parallel.mesh import local


def plain_attention(q, k, v, positions, *, scale=None, window=None, softcap=None):
    """Over (rows, length, heads, dim)."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    index = torch.arange(q.shape[1], device=q.device)
    distance = index[:, None] - index
    visible = (distance >= 0) & (distance <= positions[:, :, None]) & (distance < (window or len(index)))
    weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@dataclass
class PlainLayout:
    positions: torch.Tensor

    def attend(self, q, k, v, **options):
        return plain_attention(q, k, v, self.positions, **options)


def random_rows(count, length, vocab_size, seed=0):
    """Documents of uneven lengths. The first row is one document, and the second has no label at all."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, vocab_size, (count, length))
    starts = rng.random((count, length)) < 0.12
    starts[0], starts[:, 0] = False, True
    index = np.arange(length)
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
    labels = np.where(
        np.roll(starts, -1, 1) | (rng.random(tokens.shape) < 0.2), IGNORE, np.roll(tokens, -1, 1)
    )
    labels[1:2] = IGNORE
    return Sequences(tokens, labels, positions)


def part_of(rows, which):
    return Sequences(rows.tokens[which], rows.labels[which], rows.positions[which])


def plain_network(spec):
    allocate(spec.network, torch.device("cpu"))
    fill(dict(spec.network.named_parameters()), spec.weights)
    return spec.network


def plain_loss(network, rows):
    hidden = network(torch.from_numpy(rows.tokens), PlainLayout(torch.from_numpy(rows.positions)))
    return F.cross_entropy(network.lm_head(hidden).flatten(0, 1), torch.from_numpy(rows.labels).flatten())


def squared_norms(part, whole):
    """Of this rank's part of a sharded tensor, of the same part of the whole, and of their difference."""
    found, expected = local(part).cpu(), whole.detach()[compat.local_region(part)]
    return np.array([x.double().square().sum().item() for x in (found, expected, found - expected)])


def relative_error(part, whole):
    """Of this rank's part of a sharded tensor, against the largest value of the whole."""
    difference = local(part).cpu() - whole.detach()[compat.local_region(part)]
    return (difference.abs().max() / whole.abs().max().clamp(min=1e-30)).item() if difference.numel() else 0.0
