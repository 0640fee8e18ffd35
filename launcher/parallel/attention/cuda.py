"""The fused attention kernels of a GPU, behind the interface of `Tiled`."""

from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from launcher.parallel import compat
from launcher.parallel.attention.kernels import Gradients, Pair, Tiled, as_batch, from_batch

Ragged = tuple[Tensor | None, int, int]  # where the sequences begin; the most queries and keys in one
Window = tuple[int, int]  # how many keys a query sees before and after its diagonal; -1 is all

_HALVES = (torch.bfloat16, torch.float16)


class CudaKernel(Tiled):
    NAME: str

    def fits(self, q: Tensor, k: Tensor) -> bool:
        """Whether this device has the kernel, for heads like these."""
        raise NotImplementedError


class CudaFlash(CudaKernel):
    """One call for all the documents of a rank. Its window counts from the diagonal of the last key."""

    NAME = "FlashAttention-2"

    def fits(self, q: Tensor, k: Tensor) -> bool:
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
        """Under a window, the kernel lets no query see further ahead than there are keys.

        So the queries that are too many go first, on their own. The window hides nothing from them.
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
            q, k, v, ragged[0], *ragged, 0.0, window[1] == 0, False, **self._mask(window)
        )
        return out, lse

    def _backward(self, inputs: list[Tensor], ragged: Ragged, window: Window) -> Gradients:
        no_dropout = inputs[0].new_empty(2, dtype=torch.uint64), inputs[0].new_empty(0)
        return compat.cuda_flash_backward(
            *inputs, ragged[0], *ragged, 0.0, window[1] == 0, *no_dropout, **self._mask(window)
        )

    def _mask(self, window: Window) -> dict[str, Any]:
        return {"scale": self.scale, "window_size_left": window[0], "window_size_right": window[1]}


class CudaFlash3(CudaFlash):
    """From its own package, for Hopper. It also caps scores."""

    NAME = "FlashAttention-3"
    PACKAGE = "flash_attn_interface"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        sized = q.dtype in _HALVES and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        return sized and _nvidia_generation(q) == 9 and find_spec(self.PACKAGE) is not None

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, window: Window) -> Pair:
        import_module(self.PACKAGE)  # which registers the operators
        out, lse, *_ = torch.ops.flash_attn_3.fwd(q, k, v, **self._options(ragged, window))
        return out, lse

    def _backward(self, inputs: list[Tensor], ragged: Ragged, window: Window) -> Gradients:
        dq, dk, dv = map(torch.empty_like, inputs[1:4])
        torch.ops.flash_attn_3.bwd(*inputs, dq, dk, dv, **self._options(ragged, window))
        return dq, dk, dv

    def _options(self, ragged: Ragged, window: Window) -> dict[str, Any]:
        cuts, queries, keys = ragged
        return {
            "cu_seqlens_q": cuts,
            "cu_seqlens_k": cuts,
            "max_seqlen_q": queries,
            "max_seqlen_k": keys,
            "softmax_scale": self.scale,
            "is_causal": window[1] == 0,
            "window_size_left": window[0],
            "window_size_right": window[1],
            "softcap": self.softcap or 0.0,
        }


class CudaCudnn(CudaFlash):
    """cuDNN builds a plan for each shape, so it gets only those that recur, and FlashAttention the rest.

    They are rows that hold one document each, and whole chunks of a ring.
    """

    NAME = "cuDNN"

    def fits(self, q: Tensor, k: Tensor) -> bool:
        quicker = _nvidia_generation(q) in (9, 10) and self.window is None
        return quicker and super().fits(q, k) and cuda.can_use_cudnn_attention(_training(q, k))

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> Pair:
        if self._recurs(bounds):
            return self._dense(q, k, v, len(bounds) - 1, causal=True)
        return super().forward_packed(q, k, v, bounds)

    def backward_packed(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        if self._recurs(bounds):
            return self._dense_backward([dout, q, k, v, out, lse], len(bounds) - 1, causal=True)
        return super().backward_packed(dout, q, k, v, out, lse, bounds)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offset: int) -> Pair:
        if self._recurs((0, len(q), len(q) + len(k))):
            return self._dense(q, k, v, 1, causal=offset == 0)
        return super().forward(q, k, v, offset)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, offset: int
    ) -> Gradients:
        if self._recurs((0, len(q), len(q) + len(k))):
            return self._dense_backward([dout, q, k, v, out, lse], 1, causal=offset == 0)
        return super().backward(dout, q, k, v, out, lse, offset)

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
    """For fp32 and for GPUs before Ampere, one call a document. It has no grouped heads and no window."""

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
        padded = F.pad(lse.T, (0, -len(q) % 32), value=torch.inf).contiguous()  # as the forward kernel has it
        seed = torch.zeros((), dtype=torch.int64)
        inputs = (*as_batch(dout, q, *_ungroup(q, k, v)), None, *as_batch(out), padded[None], seed, seed)
        *grads, _ = compat.cuda_efficient_backward(
            *inputs, 0.0, [True, True, True, False], offset == 0, scale=self.scale
        )
        dq, dk, dv = map(from_batch, grads)
        return dq, dk.unflatten(1, (k.shape[1], -1)).sum(2), dv.unflatten(1, (k.shape[1], -1)).sum(2)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _training(q: Tensor, k: Tensor) -> cuda.SDPAParams:
    """The question that torch's own checks answer. Some limits hold only where a backward pass follows."""
    q, k = (tensor.detach().requires_grad_() for tensor in as_batch(q, k))
    return cuda.SDPAParams(q, k, k, None, 0.0, True, q.shape != k.shape)


def _nvidia_generation(q: Tensor) -> int | None:
    return None if torch.version.hip else torch.cuda.get_device_capability(q.device)[0]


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
