"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from launcher.common.errors import UsageError

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {  # what each type needs, and what else it takes
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", _ORIGINAL), ("low_freq_factor", "high_freq_factor")),
    "yarn": (("factor", _ORIGINAL), ("beta_fast", "beta_slow", "attention_factor")),
}
_DEFAULTS = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
YARN_BETAS: dict[str, float] = {"beta_fast": 32, "beta_slow": 1}  # the defaults


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self, dim: int, theta: float, scaling: dict[str, Any] | None) -> None:
        super().__init__()
        frequencies, self.amplitude = _frequencies(dim, theta, scaling or {"rope_type": "default"})
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines in fp32, as (batch, tokens, 1, dim / 2)."""
        angles = positions[..., None, None] * self.frequencies
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `x`. Feature i is paired with feature i + dim / 2, as in transformers."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def _frequencies(dim: int, theta: float, scaling: dict[str, Any]) -> tuple[Tensor, float]:
    """Return the frequency of each pair of features, and the amplitude of the cosines and sines."""
    scaling = complete_scaling(scaling)
    kind = scaling["rope_type"]
    base = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    factor = scaling.get("factor", 1.0)
    if kind in ("default", "linear"):
        return base / factor, 1.0

    # Both slow down the pairs that turn only a few times over the original context, and keep the quick ones.
    if kind == "llama3":
        few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
        turns = scaling[_ORIGINAL] * base / (2 * math.pi)
        return torch.lerp(base / factor, base, ((turns - few) / (many - few)).clamp(0, 1)), 1.0

    def pair_that_turns(times: float) -> float:
        return dim * math.log(scaling[_ORIGINAL] / (times * 2 * math.pi)) / (2 * math.log(theta))

    scaling = YARN_BETAS | scaling
    low = max(math.floor(pair_that_turns(scaling["beta_fast"])), 0)
    high = min(math.ceil(pair_that_turns(scaling["beta_slow"])), dim - 1)
    slowed = ((torch.arange(dim // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
    amplitude = scaling.get("attention_factor", yarn_amplitude(factor))
    return torch.lerp(base, base / factor, slowed), amplitude


def yarn_amplitude(factor: float) -> float:
    """Return the number by which YaRN multiplies queries and keys, unless `attention_factor` is given."""
    return 1 + 0.1 * math.log(max(factor, 1))


def complete_scaling(scaling: dict[str, Any]) -> dict[str, Any]:
    """Validate `model.rope_scaling`, and return it with the defaults that transformers requires."""
    kind = scaling.get("rope_type")
    if kind not in _KEYS:
        raise UsageError(f"model.rope_scaling.rope_type is {kind}; use one of {', '.join(_KEYS)}.")
    needed, optional = _KEYS[kind]
    given = {key: value for key, value in scaling.items() if key != "rope_type"}
    missing = [key for key in needed if key not in given]
    if missing:
        raise UsageError(f"model.rope_scaling of type {kind} lacks {' and '.join(missing)}; add that.")
    for key, value in given.items():
        if key not in needed + optional:
            raise UsageError(f"model.rope_scaling of type {kind} takes no {key}; remove it.")
        if not isinstance(value, int | float) or value <= 0:
            raise UsageError(f"model.rope_scaling.{key} is {value!r}; give a positive number.")
        if key != _ORIGINAL:
            given[key] = float(value)
    return {"rope_type": kind, **_DEFAULTS.get(kind, {}), **given}
