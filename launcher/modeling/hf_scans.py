"""Sending the convolutions, delta rules and Mamba-2 scans of transformers' models through the layout.

transformers has no interface for them, as it has for attention. But each family's file has its own copy of
the same few functions, which pick a fused kernel if one is installed, and which receive the keywords that
the model was called with. Those copies are wrapped here. A call without `layout` goes through unchanged.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.modeling.delta_rule import working_delta_rule
from launcher.parallel.context import Layout

Function = Callable[..., Any]

_CHANNELS = 8  # the fused convolution keeps documents apart only in a multiple of this many, stored last


def route_scans(network: nn.Module) -> None:
    for file in {sys.modules.get(type(module).__module__) for module in network.modules()}:
        for name, route in _ROUTES.items():
            function = getattr(file, name, None)
            if function is not None and not isinstance(function, _Routed):
                setattr(file, name, _Routed(function, route))


def scanning_layer(network: nn.Module) -> str | None:
    """The class of a layer that scans. Each such kind has a convolution over the tokens."""
    for module in network.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            return type(module).__name__
    return None


@dataclass(frozen=True)
class _Routed:
    function: Function
    route: Function

    @torch.compiler.disable
    def __call__(self, *args: Any, layout: Layout | None = None, **options: Any) -> Any:
        if layout is None:
            return self.function(*args, **options)
        return self.route(self.function, layout, *args, **options)


def _convolve(
    function: Function, layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """Over (rows, channels, columns). Each channel is a head."""

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None, **boundaries: Tensor) -> Tensor:
        channels = len(weight)
        if missing := -channels % _CHANNELS:
            x, weight = F.pad(x, (0, missing)), F.pad(weight, (0, 0, 0, missing))
            if bias is not None:
                bias = F.pad(bias, (0, missing))
        return function(x.contiguous().mT, weight, bias, **options | boundaries).mT[..., :channels]

    return layout.scan(kernel, [x.mT], [weight, bias], boundaries="seq_idx").mT


def _delta_rule(
    function: Function, layout: Layout, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The second result would be the last state, which only a cache wants."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **boundaries: Tensor) -> Tensor:
        rule = working_delta_rule(function, (q, k, v, g, beta), packed=bool(boundaries))
        return rule(q, k, v, g=g, beta=beta, **options | boundaries)[0]

    return layout.scan(kernel, [*qkv, g, beta], boundaries="cu_seqlens"), None


def _state_space(
    function: Function, layout: Layout, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    weights = [A, options.pop("D", None), options.pop("dt_bias", None)]

    def kernel(*tensors: Tensor, **boundaries: Tensor) -> Tensor:
        x, dt, B, C, A, D, dt_bias = tensors
        return function(x, dt, A, B, C, D=D, dt_bias=dt_bias, **options | boundaries)

    return layout.scan(kernel, [x, dt, B, C], weights, boundaries="seq_idx")


def _decline(*_: Any, **__: Any) -> None:
    """A Mamba-2 layer then calls the convolution and the scan in turn.

    The kernel that joins them also applies the norm, which spans heads, and the output layer's bare weight,
    which would leave out its LoRA.
    """


_ROUTES: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "mamba2_split_conv1d_scan_combined": _decline,
}
