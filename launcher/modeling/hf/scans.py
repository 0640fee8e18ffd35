"""Routing the convolutions, delta rules and Mamba-2 scans of transformers' models through the layout.

transformers has no interface for them, as it has for attention. But each family's file has its own copy of
the same few functions, which pick a fused kernel if one is installed, and which receive the keywords that the
model was called with. Those copies are wrapped here. A call without `layout` goes through unchanged.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from launcher.common import compat
from launcher.common.errors import first_line
from launcher.parallel.context import Layout

log = logging.getLogger(__name__)

Function = Callable[..., Any]

_CHANNELS = 8  # the fused convolution keeps documents apart only in a multiple of this many, stored last

Signature = tuple[tuple[torch.Size, torch.dtype], ...]  # of one token of q, k, v, g and beta

_BOUNDS = (0, 70, 200)  # the documents of the self-test, each longer than a chunk of the kernel
_TOLERANCE = 0.05  # of the error's norm over the result's


def route_scans(network: nn.Module) -> None:
    for file in {sys.modules.get(type(module).__module__) for module in network.modules()}:
        for name, route in _ROUTES.items():
            function = getattr(file, name, None)
            if function is not None and not isinstance(function, _Routed):
                setattr(file, name, _Routed(function, route))


def scanning_layer(network: nn.Module) -> str | None:
    """Return the class name of a recurrent or convolutional layer, if any. All such layers have a Conv1d."""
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
    """Run a causal convolution of (batch, channels, tokens) through the layout, one head per channel."""

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None, **boundaries: Tensor) -> Tensor:
        channels = len(weight)
        missing = -channels % _CHANNELS
        if missing:
            x, weight = F.pad(x, (0, missing)), F.pad(weight, (0, 0, 0, missing))
            if bias is not None:
                bias = F.pad(bias, (0, missing))
        return function(x.contiguous().mT, weight, bias, **options | boundaries).mT[..., :channels]

    return layout.scan(kernel, [x.mT], [weight, bias], boundaries="seq_idx").mT


def _delta_rule(
    function: Function, layout: Layout, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Run a delta rule through the layout. The final state, which only a cache needs, is returned as None."""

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
    """Return None in place of Mamba-2's fused kernel, so that the layer calls the convolution and the scan.

    The fused kernel also applies the norm, which spans heads, and the output layer's bare weight, which would
    leave out its LoRA.
    """


_ROUTES: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "mamba2_split_conv1d_scan_combined": _decline,
}


def working_delta_rule(function: Function, inputs: Sequence[Tensor], *, packed: bool) -> Function:
    """Return transformers' delta rule `function`, or its plain torch form if the fused kernel is faulty.

    transformers calls flash-linear-attention's kernel whenever that package is installed. On Hopper, Triton
    from 3.4 to 3.7.0 miscompiles its backward pass. Releases of the package before 0.5 then return wrong
    gradients, and later ones may raise an error in the middle of the first step.

    `inputs` are q, k, v, g and beta. The plain form cannot keep `packed` documents apart, so it is then
    refused with the ValueError by which transformers reports a missing kernel.
    """
    device = inputs[0].device
    if device.type != "cuda" or compat.is_fake(inputs[0]):
        return function
    signature = tuple((x.shape[2:], x.dtype) for x in inputs)
    if _is_right(function, signature, device, packed):
        return function
    if packed:
        raise ValueError("The plain delta rule cannot keep packed documents apart.")
    return _plain_form(function)


def _plain_form(function: Function) -> Function:
    if isinstance(function, nn.Module):  # the package `kernels` wraps the function in a module
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    return inspect.unwrap(function)


@cache
def _is_right(function: Function, signature: Signature, device: torch.device, packed: bool) -> bool:
    if find_spec("fla") is None:  # transformers takes the plain form by itself
        return True
    fault = _known_fault(signature, device)
    if fault is None:
        # A new thread is outside the caller's grad mode, autocast and activation checkpointing.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_self_test, function, signature, device, packed).result()
    if fault:
        _warn_once(fault)
    return fault is None


@cache
def _warn_once(fault: str) -> None:
    log.warning(
        "flash-linear-attention's delta rule is not used, because %s. The plain one is right but slow. "
        "Upgrade that package; on Hopper it also needs tilelang, or Triton 3.7.1 or later.",
        fault,
    )


def _known_fault(signature: Signature, device: torch.device) -> str | None:
    """Describe Triton's miscompilation if it applies here. Its error can be too small for a self-test."""
    gate_shape, _ = signature[3]
    is_hopper = not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    if not is_hopper or len(gate_shape) > 1:  # Kimi's gate for each channel has other kernels
        return None
    if _version("fla") < "0.5" and "3.4" <= _version("triton") < "3.7.1":
        return f"Triton {_version('triton')} miscompiles its backward pass on this GPU"
    return None


def _version(package: str) -> TorchVersion:
    """Return 0 for a package that does not import, which transformers then leaves unused."""
    try:
        return TorchVersion(import_module(package).__version__)
    except Exception:
        return TorchVersion("0")


def _self_test(function: Function, signature: Signature, device: torch.device, packed: bool) -> str | None:
    """Compare the kernel's output and gradients with the plain form's on the CPU, and describe any fault."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, g, beta = (torch.randn(1, _BOUNDS[-1], *shape, generator=generator) for shape, _ in signature)
    values = (q, k, v, F.logsigmoid(g) / 16, beta.sigmoid())
    inputs = [x.to(dtype) for x, (_, dtype) in zip(values, signature, strict=True)]
    dout = torch.randn(v.shape, generator=generator).to(inputs[2].dtype)

    def both_passes(rule: Function, dout: Tensor, *inputs: Tensor, **boundaries: Tensor) -> list[Tensor]:
        q, k, v, g, beta = leaves = [x.detach().requires_grad_() for x in inputs]
        out, _ = rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **boundaries)
        return [x.detach().float().cpu() for x in (out, *torch.autograd.grad(out, leaves, dout))]

    torch.cuda.set_device(device)
    boundaries = {"cu_seqlens": torch.tensor(_BOUNDS, device=device)} if packed else {}
    try:
        found = both_passes(function, *(x.to(device) for x in (dout, *inputs)), **boundaries)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails on this GPU ({first_line(error)})"

    documents = pairwise(_BOUNDS) if packed else [(0, _BOUNDS[-1])]
    parts = [
        both_passes(_plain_form(function), *(x[:, start:stop].float() for x in (dout, *inputs)))
        for start, stop in documents
    ]
    expected = [torch.cat(results, dim=1) for results in zip(*parts, strict=True)]
    worst = torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max()
    return None if worst <= _TOLERANCE else f"it differs from the plain one by {worst:.1e} on this GPU"
