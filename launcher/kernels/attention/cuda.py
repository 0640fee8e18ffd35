"""The fused attention kernels of a GPU, behind the interface of `Tiled`."""

from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from launcher.common import compat
from launcher.kernels.attention.tiled import Gradients, Pair, Tiled, as_batch, from_batch

Ragged = tuple[Tensor | None, int, int]  # where the sequences begin; the most queries and keys in one
Window = tuple[int, int]  # how many keys a query sees before and after its diagonal; -1 is all

PLAIN_MATMULS = "plain matmuls"  # the name of `Tiled` in the log

_HALVES = (torch.bfloat16, torch.float16)


class CudaKernel(Tiled):
    NAME: str

    def describe(self) -> str:
        """Return the name of each kernel that this one runs, for the log."""
        return self.NAME

    def fits(self, q: Tensor, k: Tensor) -> bool:
        """Return True if this device has the kernel, for heads of this size and dtype."""
        raise NotImplementedError


class CudaFlash(CudaKernel):
    """torch's FlashAttention-2, in one call for all documents. Its window counts from the last key."""

    NAME = "FlashAttention-2"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        return not _uses_aotriton() and self._torch_takes(q, k)

    def _torch_takes(self, q: Tensor, k: Tensor) -> bool:
        return not self.softcap and q.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(_training(q, k))

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        out, lse = self._forward(q, k, v, _upload(bounds, q.device), self._window(q, k, 0))
        return out, lse.T

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        inputs = [dout, q, k, v, out, lse.T.contiguous()]
        return self._backward(inputs, _upload(bounds, q.device), self._window(q, k, 0))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        if cut := self._split(q, k, offset):
            parts = self.forward(q[:cut], k, v, offset), self.forward(q[cut:], k, v, offset + cut)
            out, lse = map(torch.cat, zip(*parts, strict=True))
            return out, lse
        out, lse = self._forward(
            q[None], k[None], v[None], (None, len(q), len(k)), self._window(q, k, offset)
        )
        return out[0], lse[0].T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        if cut := self._split(q, k, offset):
            early = self.backward(dout[:cut], q[:cut], k, v, out[:cut], lse[:cut], offset)
            late = self.backward(dout[cut:], q[cut:], k, v, out[cut:], lse[cut:], offset + cut)
            return torch.cat([early[0], late[0]]), early[1] + late[1], early[2] + late[2]
        inputs = [tensor[None] for tensor in (dout, q, k, v, out, lse.T.contiguous())]
        dq, dk, dv = self._backward(inputs, (None, len(q), len(k)), self._window(q, k, offset))
        return dq[0], dk[0], dv[0]

    def _split(self, q: Tensor, k: Tensor, offset: int) -> int:
        """Return how many of the first queries need a call of their own, which is usually 0.

        Under a window, the kernel takes no more queries than keys. The window hides nothing from the surplus
        ones.
        """
        if not self._window_cuts(q, offset):
            return 0
        return max(0, len(q) - len(k))

    def _window(self, q: Tensor, k: Tensor, offset: int) -> Window:
        ahead = 0 if offset == 0 else -1
        if self.window is None or not self._window_cuts(q, offset):
            return -1, ahead
        return self.window - 1 - offset + len(k) - len(q), ahead

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, window: Window) -> Pair:
        out, lse, *_ = compat.cuda_flash(
            q, k, v, ragged[0], *ragged, 0.0, return_debug_mask=False, **self._options(window)
        )
        return out, lse

    def _backward(self, inputs: list[Tensor], ragged: Ragged, window: Window) -> Gradients:
        state, unused = inputs[0].new_empty(2, dtype=torch.uint64), inputs[0].new_empty(0)  # for dropout
        return compat.cuda_flash_backward(
            *inputs, ragged[0], *ragged, 0.0, rng_state=state, unused=unused, **self._options(window)
        )

    def _options(self, window: Window) -> dict[str, Any]:
        return {"scale": self.scale, "is_causal": window[1] == 0, **_sides(window)}


class RocmFlash(CudaFlash):
    """AOTriton's kernel, which torch runs behind the FlashAttention-2 operators on AMD GPUs.

    Its window counts from the diagonal of the first key, and some releases take a side of -1 literally.
    """

    NAME = "AOTriton"
    PADS_LSE = False

    def fits(self, q: Tensor, k: Tensor) -> bool:
        return _uses_aotriton() and self._torch_takes(q, k) and self._pads_lse(q, k) == self.PADS_LSE

    def _pads_lse(self, q: Tensor, k: Tensor) -> bool:
        """Return True if this build pads the log-sum-exp of each document. Only a call can tell."""
        _, lse = self._forward(q, k, k, _upload((0, 1, len(q)), q.device), (-1, 0))
        return lse.ndim == 3

    def _split(self, q: Tensor, k: Tensor, offset: int) -> int:
        return 0

    def _window(self, q: Tensor, k: Tensor, offset: int) -> Window:
        if self.window is None or not self._window_cuts(q, offset):
            return super()._window(q, k, offset)
        return self.window - 1 - offset, 0 if offset == 0 else len(k)

    def _options(self, window: Window) -> dict[str, Any]:
        if window[0] < 0:
            return {"scale": self.scale, "is_causal": window[1] == 0}
        # The sides replace the causal mask, but the backward pass may ignore them without `is_causal`.
        return {"scale": self.scale, "is_causal": True, **_sides(window)}


class RocmPaddedFlash(RocmFlash):
    """AOTriton as in torch 2.11, whose log-sum-exp for packed documents is (documents, heads, longest)."""

    PADS_LSE = True

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        out, padded = self._forward(q, k, v, _upload(bounds, q.device), self._window(q, k, 0))
        documents, positions = _token_places(bounds, q.device)
        return out, padded[documents, :, positions]

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        ragged = _upload(bounds, q.device)
        documents, positions = _token_places(bounds, q.device)
        padded = lse.new_full((len(bounds) - 1, q.shape[1], ragged[1]), torch.inf)
        padded[documents, :, positions] = lse
        return self._backward([dout, q, k, v, out, padded], ragged, self._window(q, k, 0))


class CudaFlash3(CudaFlash):
    """FlashAttention-3, from its own package, for Hopper. It can also cap scores."""

    NAME = "FlashAttention-3"
    PACKAGE = "flash_attn_interface"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        sized = q.dtype in _HALVES and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        return sized and _nvidia_generation(q) == 9 and find_spec(self.PACKAGE) is not None

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, window: Window) -> Pair:
        import_module(self.PACKAGE)  # which registers the operators
        out, lse, *_ = torch.ops.flash_attn_3.fwd(q, k, v, **self._options(window), **_lengths(ragged))
        return out, lse

    def _backward(self, inputs: list[Tensor], ragged: Ragged, window: Window) -> Gradients:
        dq, dk, dv = map(torch.empty_like, inputs[1:4])
        torch.ops.flash_attn_3.bwd(*inputs, dq, dk, dv, **self._options(window), **_lengths(ragged))
        return dq, dk, dv

    def _options(self, window: Window) -> dict[str, Any]:
        scores = {"softmax_scale": self.scale, "softcap": self.softcap or 0.0}
        return {**scores, "is_causal": window[1] == 0, **_sides(window)}


class CudaFlash4(CudaFlash):
    """The kernels of the package flash-attn-4, for Hopper and data-centre Blackwell. They also cap scores.

    Its public functions hide the backward pass in autograd, where a ring could not give it the merged
    log-sum-exp. So this calls the two functions below them, as torch's own binding does.
    """

    NAME = "FlashAttention-4"
    MODULE = "flash_attn.cute.interface"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        dim, generation = q.shape[-1], _nvidia_generation(q)
        on_hopper = generation == 9 and dim <= 256
        on_blackwell = generation in (10, 11) and (dim <= 128 or dim == 256)
        if q.dtype not in _HALVES or dim % 8 or not (on_hopper or on_blackwell):
            return False
        # The module alone proves nothing, since FlashAttention-2's package has an early draft of it.
        return any(metadata.distributions(name="flash-attn-4"))

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, window: Window) -> Pair:
        forward = import_module(self.MODULE)._flash_attn_fwd
        out, lse, *_ = forward(q, k, v, return_lse=True, **self._options(window), **_lengths(ragged))
        return out, lse

    def _backward(self, inputs: list[Tensor], ragged: Ragged, window: Window) -> Gradients:
        dout, q, k, v, out, lse = inputs
        backward = import_module(self.MODULE)._flash_attn_bwd
        dq, dk, dv = backward(q, k, v, out, dout, lse, **self._options(window), **_lengths(ragged))
        return dq, dk, dv

    def _options(self, window: Window) -> dict[str, Any]:
        # Some releases take a single side of -1 literally. All of them read None as no limit.
        sides = {name: None if size < 0 else size for name, size in _sides(window).items()}
        scores = {"softmax_scale": self.scale, "softcap": self.softcap or 0.0}
        return {**scores, "causal": window[1] == 0, **sides}


@dataclass(frozen=True, kw_only=True)
class CudaCudnn(CudaKernel):
    """cuDNN's kernel for the shapes that recur, with `fallback` for the rest.

    cuDNN builds a plan for each shape. The shapes that recur are sequences that hold one document each, and
    whole chunks of a ring.
    """

    fallback: Tiled

    NAME = "cuDNN"

    def describe(self) -> str:
        other = self.fallback.describe() if isinstance(self.fallback, CudaKernel) else PLAIN_MATMULS
        return (
            f"{other} for packed documents, and cuDNN for unpacked ones of a multiple of {self.TILE} tokens"
        )

    def fits(self, q: Tensor, k: Tensor) -> bool:
        quicker = _nvidia_generation(q) in (9, 10) and not isinstance(self.fallback, CudaFlash3 | CudaFlash4)
        plain_causal = self.window is None and not self.softcap
        return quicker and plain_causal and cuda.can_use_cudnn_attention(_training(q, k))

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        if self._recurs(bounds):
            return self._dense(q, k, v, len(bounds) - 1, causal=True)
        return self.fallback.forward_packed(q, k, v, bounds)

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        if self._recurs(bounds):
            return self._dense_backward([dout, q, k, v, out, lse], len(bounds) - 1, causal=True)
        return self.fallback.backward_packed(dout, q, k, v, out, lse, bounds)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        if self._recurs((0, len(q), len(q) + len(k))):
            return self._dense(q, k, v, 1, causal=offset == 0)
        return self.fallback.forward(q, k, v, offset)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        if self._recurs((0, len(q), len(q) + len(k))):
            return self._dense_backward([dout, q, k, v, out, lse], 1, causal=offset == 0)
        return self.fallback.backward(dout, q, k, v, out, lse, offset)

    def _recurs(self, bounds: tuple[int, ...]) -> bool:
        return bounds[1] % self.TILE == 0 and all(b - a == bounds[1] for a, b in pairwise(bounds))

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, rows: int, *, causal: bool) -> Pair:
        inputs = (_by_row(tensor, rows) for tensor in (q, k, v))
        out, lse, *_ = compat.cudnn(*inputs, None, True, 0.0, causal, False, scale=self.scale)
        return _end_to_end(out), _end_to_end(lse.flatten(2))

    def _dense_backward(self, tensors: list[Tensor], rows: int, *, causal: bool) -> Gradients:
        *inputs, lse = (_by_row(tensor, rows) for tensor in tensors)
        seed, length = lse.new_empty((), dtype=torch.int64), lse.shape[2]
        unused = (seed, seed, None, None, None)  # dropout's state, a bias, and the bounds of ragged rows
        grads = compat.cudnn_backward(
            *inputs, lse.contiguous()[..., None], *unused, length, length, 0.0, causal, scale=self.scale
        )
        dq, dk, dv = map(_end_to_end, grads)
        return dq, dk, dv


class CudaEfficient(CudaKernel):
    """The memory-efficient kernel, for fp32 and GPUs before Ampere. It takes one document a call."""

    NAME = "the memory-efficient kernel"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        return not self.softcap and cuda.can_use_efficient_attention(_training(q, q))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        if self._window_cuts(q, offset):
            return super().forward(q, k, v, offset)
        inputs = as_batch(q, *_ungroup(q, k, v))
        out, lse, *_ = compat.cuda_efficient(*inputs, None, True, 0.0, offset == 0, scale=self.scale)
        return from_batch(out), from_batch(lse)[: len(q)]

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        if self._window_cuts(q, offset):
            return super().backward(dout, q, k, v, out, lse, offset)
        missing = 0 if torch.version.hip else -len(q) % 32  # NVIDIA's forward kernel pads it, AMD's does not
        padded = F.pad(lse.T, (0, missing), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.int64)
        inputs = (*as_batch(dout, q, *_ungroup(q, k, v)), None, *as_batch(out), padded[None], seed, seed)
        *grads, _ = compat.cuda_efficient_backward(
            *inputs, 0.0, [True, True, True, False], offset == 0, scale=self.scale
        )
        dq, dk, dv = map(from_batch, grads)
        return dq, dk.unflatten(1, (k.shape[1], -1)).sum(2), dv.unflatten(1, (k.shape[1], -1)).sum(2)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without making the host wait."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _training(q: Tensor, k: Tensor) -> cuda.SDPAParams:
    """Return the parameters for torch's `can_use_*` checks, as for a call that has a backward pass."""
    q, k = (tensor.detach().requires_grad_() for tensor in as_batch(q, k))
    return cuda.SDPAParams(q, k, k, None, 0.0, True, q.shape != k.shape)


def _nvidia_generation(q: Tensor) -> int | None:
    return None if torch.version.hip else torch.cuda.get_device_capability(q.device)[0]


def _uses_aotriton() -> bool:
    """Return True on ROCm, unless torch was told to use Composable Kernel, which follows NVIDIA's rules."""
    if not torch.version.hip:
        return False
    return cuda.preferred_rocm_fa_library().name != "Ck"  # type: ignore[attr-defined]


def _sides(window: Window) -> dict[str, int]:
    return {"window_size_left": window[0], "window_size_right": window[1]}


def _lengths(ragged: Ragged) -> dict[str, Any]:
    cuts, queries, keys = ragged
    return {"cu_seqlens_q": cuts, "cu_seqlens_k": cuts, "max_seqlen_q": queries, "max_seqlen_k": keys}


def _by_row(tensor: Tensor, rows: int) -> Tensor:
    """(tokens, heads, ...) -> (rows, heads, tokens / rows, ...)"""
    return tensor.unflatten(0, (rows, -1)).transpose(1, 2)


def _end_to_end(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _ungroup(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in tensors]


@lru_cache(maxsize=64)
def _upload(bounds: tuple[int, ...], device: torch.device) -> Ragged:
    longest = max(b - a for a, b in pairwise(bounds))
    return to_device(torch.tensor(bounds, dtype=torch.int32), device), longest, longest


@lru_cache(maxsize=64)
def _token_places(bounds: tuple[int, ...], device: torch.device) -> Pair:
    """Return the document of each token, and its position in that document."""
    edges = torch.tensor(bounds)
    documents = torch.repeat_interleave(edges.diff())
    return to_device(documents, device), to_device(torch.arange(bounds[-1]) - edges[documents], device)
