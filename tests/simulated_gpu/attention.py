"""The fused attention kernels in plain torch, with the checks, masks and layouts of the real ones.

Those are in aten/src/ATen/native/transformers/cuda (attention.cu, attention_backward.cu, sdp_utils.cpp,
flash_attn/flash_api.cpp), and in FlashAttention's csrc/flash_attn/src/mask.h and hopper/flash_api.cpp.
FlashAttention-4's are in flash_attn/cute/interface.py. AMD's are in ATen's hip/flash_attn/aot/mha_all_aot.hip
and in AOTriton's masked_load_store.py and fwd_kernel.py.
"""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torch.nn.functional as F

from tests.simulated_gpu.device import add_kernel, from_host, host, note, require, values_wanted
from tests.simulated_gpu.runtime import amd_architecture, capability, model

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Softmax:
    """Over one sequence on the host: (tokens, heads, dim), with the log-sum-exp as (heads, tokens)."""

    scale: float | None
    left: int | None = None  # how far a query sees from its diagonal, if there is a limit
    right: int | None = None
    from_the_end: bool = True  # the diagonal meets the last key; otherwise the first
    softcap: float = 0.0

    def scores(self, q, k):
        scores = torch.einsum("qhd,khd->hqk", q.float(), ungrouped(k, q)) * self.factor(q)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        diagonal = torch.arange(len(q))[:, None] + (len(k) - len(q)) * self.from_the_end
        ahead = torch.arange(len(k)) - diagonal
        left, right = (torch.inf if side is None else side for side in (self.left, self.right))
        return scores, (ahead > right) | (-ahead > left)

    def factor(self, q):
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def forward(self, q, k, v):
        scores, hidden = self.scores(q, k)
        lse = scores.masked_fill(hidden, -torch.inf).logsumexp(-1)
        lse[lse.isneginf()] = torch.inf  # of a query that sees nothing, whose output is zero
        weights = (scores - lse[..., None]).exp().masked_fill(hidden, 0)
        return torch.einsum("hqk,khd->qhd", weights, ungrouped(v, q)), lse

    def backward(self, dout, q, k, v, out, lse):
        scores, hidden = self.scores(q, k)
        dout, weights = dout.float(), (scores - lse[..., None]).exp().masked_fill(hidden, 0)
        dweights = torch.einsum("qhd,khd->hqk", dout, ungrouped(v, q))
        dscores = weights * (dweights - (dout * out).sum(-1).T[..., None]) * self.factor(q)
        if self.softcap:
            dscores *= 1 - (scores / self.softcap).square()
        dq = torch.einsum("hqk,khd->qhd", dscores, ungrouped(k, q))
        dk, dv = (torch.einsum("hqk,qhd->khd", a, b) for a, b in ((dscores, q.float()), (weights, dout)))
        return dq, *(grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in (dk, dv))


def limit(side):
    """Return None for a side of a window that is negative, which most kernels take as no limit."""
    return None if side is None or side < 0 else side


def ungrouped(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def sequences(q, k, cuts=(None, None), longest=(0, 0)):
    """For each sequence, the index of its queries, of its keys, and of its log-sum-exp."""
    if cuts[0] is None:
        require(q.ndim == 4 and len(q) == len(k), "query and key must be (batch, tokens, heads, dim)")
        return [(row, row, row) for row in range(len(q))]
    spans = []
    for tensor, cut, most in zip((q, k), cuts, longest, strict=True):
        require(cut.is_cuda and cut.is_contiguous(), "cu_seqlens must be contiguous and on CUDA")
        require(cut.dtype == torch.int32, "cu_seqlens must have dtype int32")
        spans.append([slice(*ends) for ends in pairwise(host(cut).tolist())])
        require(tensor.ndim == 3 and spans[-1][-1].stop == len(tensor), "cu_seqlens must end at the total")
        require(max(span.stop - span.start for span in spans[-1]) <= most, "max_seqlen is too small")
    return [(rows, keys, (slice(None), rows)) for rows, keys in zip(*spans, strict=True)]


def check_inputs(q, *others):
    for tensor in (q, *others):
        require(tensor.dtype == q.dtype, "query, key and value must have the same dtype")
        require(tensor.device == q.device, "query, key and value must be on one device")
        require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        steps = (tensor.storage_offset(), *tensor.stride()[:-1])
        require(all(step * tensor.itemsize % 16 == 0 for step in steps), "CUDA error: misaligned address")
    require(q.shape[-2] % others[0].shape[-2] == 0, "Number of heads in key/value must divide that in query")


def forward(name, softmax, q, k, v, *ragged):
    check_inputs(q, k, v)
    note(f"attention: {name}", launches=1)
    out, lse = q.new_empty(q.shape), q.new_empty(lse_shape(q), dtype=torch.float32)
    for rows, keys, place in sequences(q, k, *ragged) if values_wanted() else ():
        host(out)[rows], host(lse)[place] = softmax.forward(host(q)[rows], host(k)[keys], host(v)[keys])
    return out, lse


def backward(name, softmax, dout, q, k, v, out, lse, *ragged):
    check_inputs(q, k, v, out, dout)
    require(lse.dtype == torch.float32 and lse.shape == lse_shape(q), f"logsumexp has the shape {lse.shape}")
    note(f"attention: {name} backward", launches=3)  # the row sums, the kernel, and dq's rounding
    grads = [x.new_empty(x.shape) for x in (q, k, v)]
    for rows, keys, place in sequences(q, k, *ragged) if values_wanted() else ():
        inputs = (host(dout)[rows], host(q)[rows], host(k)[keys], host(v)[keys], host(out)[rows])
        dq, dk, dv = map(host, grads)
        dq[rows], dk[keys], dv[keys] = softmax.backward(*inputs, host(lse)[place])
    return grads


def lse_shape(q):
    return *q.shape[:-3], q.shape[-2], q.shape[-3]


def by_token(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


# FlashAttention-2, which ships with torch


def flash_name():
    return "aotriton" if amd_architecture() else "flash"


def flash_fits(q):
    consumer = capability() in ((8, 6), (8, 9))
    dim = q.shape[-1]
    return capability() >= (8, 0) and q.dtype in HALVES and dim <= 256 and not (consumer and 192 < dim <= 224)


def flash_softmax(q, keys, causal, scale=None, window_size_left=None, window_size_right=None):
    require(flash_fits(q) and q.shape[-1] % 8 == 0, f"FlashAttention does not take {q.dtype} {q.shape} here")
    if amd_architecture():
        return aotriton_softmax(causal, scale, window_size_left, window_size_right)
    left, right = (-1 if n is None or n >= keys else n for n in (window_size_left, window_size_right))
    if causal:
        right = 0
    # A window with one side open is closed at the number of keys, also where there are more queries.
    if left >= 0 > right:
        right = keys
    return Softmax(scale, limit(left), limit(right))


def aotriton_softmax(causal, scale, left, right):
    """On ROCm, a side that is given counts from the first key's diagonal, even if it is negative."""
    if left is None and right is None:
        return Softmax(scale, right=0 if causal else None)
    require(None not in (left, right), "a window with one side is not simulated on ROCm")
    return Softmax(scale, left, right, from_the_end=False)


def pads_lse(cuts):
    """Return True on the simulated MI250, which pads each sequence's log-sum-exp as torch 2.11 does."""
    return cuts is not None and model() == "MI250"


def padded_lse(lse, cuts, longest):
    parts = host(lse).split(host(cuts).diff().tolist(), dim=1)
    padded = [F.pad(part, (0, longest - part.shape[1]), value=torch.nan) for part in parts]
    return from_host(torch.stack(padded), lse.device)


def packed_lse(lse, cuts, longest):
    lengths = host(cuts).diff().tolist()
    require(lse.ndim == 3 and (len(lse), lse.shape[2]) == (len(lengths), longest), "logsumexp is not padded")
    parts = [part[:, :length] for part, length in zip(host(lse), lengths, strict=True)]
    return from_host(torch.cat(parts, dim=1), lse.device)


def flash(q, k, v, cuts_q, cuts_k, most_q, most_k, dropout, causal, debug, **options):
    require(not dropout, "dropout is not simulated")
    softmax = flash_softmax(q, k.shape[1] if cuts_k is None else most_k, causal, **options)
    out, lse = forward(flash_name(), softmax, q, k, v, (cuts_q, cuts_k), (most_q, most_k))
    if pads_lse(cuts_q):
        lse = padded_lse(lse, cuts_q, most_q)
    return out, lse, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def flash_backward(dout, q, k, v, out, lse, cuts_q, cuts_k, most_q, most_k, dropout, causal, *_, **options):
    require(lse.is_contiguous(), "The kernel reads logsumexp as if it were contiguous")
    if pads_lse(cuts_q):
        lse = packed_lse(lse, cuts_q, most_q)
    if amd_architecture() and not causal:  # the window is then left out of the backward pass
        options = {"scale": options.get("scale")}
    softmax = flash_softmax(q, k.shape[1] if cuts_k is None else most_k, causal, **options)
    return tuple(backward(flash_name(), softmax, dout, q, k, v, out, lse, (cuts_q, cuts_k), (most_q, most_k)))


# The memory-efficient kernel and cuDNN's, which take (batch, heads, tokens, dim)


def from_the_start(causal, scale):
    return Softmax(scale, right=0 if causal else None, from_the_end=False)


def efficient_fits(q, k):
    return q.shape[1] == k.shape[1] and q.shape[-1] * q.itemsize % 16 == 0


def efficient(q, k, v, bias, want_lse, dropout=0.0, causal=False, *, scale=None):
    require(efficient_fits(q, k), "The memory-efficient kernel takes aligned heads, and no grouped ones")
    require(bias is None and not dropout, "a bias and dropout are not simulated")
    out, lse = forward("efficient", from_the_start(causal, scale), *by_token(q, k, v))
    if not amd_architecture():
        lse = from_host(F.pad(host(lse), (0, -q.shape[2] % 32), value=torch.inf), q.device)
    return *by_token(out), lse, torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)


def efficient_backward(
    dout, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    if amd_architecture():
        require(lse.shape[2] == q.shape[2], "On ROCm, logsumexp has one value for each query")
    else:
        require(lse.stride(1) % 8 == 0 or lse.shape[1] == 1, "LSE is not correctly aligned (strideH)")
    inputs = (*by_token(dout, q, k, v, out), lse[..., : q.shape[2]])
    return *by_token(*backward("efficient", from_the_start(causal, scale), *inputs)), None


def cudnn_fits(q, k):
    sized = q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and k.shape[2] > 1
    return capability() >= (8, 0) and q.dtype in HALVES and sized and not amd_architecture()


def cudnn(q, k, v, bias, want_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    require(cudnn_fits(q, k), f"cuDNN has no plan for {q.dtype} {q.shape}")
    require(bias is None and not dropout, "a bias and dropout are not simulated")
    out, lse = forward("cudnn", from_the_start(causal, scale), *by_token(q, k, v))
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return *by_token(out), lse[..., None], None, None, q.shape[2], k.shape[2], seed, offset, None


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cuts_q, cuts_k, *rest, scale=None):
    most_q, most_k, _, causal = rest
    require(cuts_q is None and (most_q, most_k) == (q.shape[2], k.shape[2]), "ragged cuDNN is not simulated")
    # Its plans are cached by the strides of q, k and v, so the others' must never vary.
    require(lse.is_contiguous() and dout.stride() == out.stride(), "cuDNN was given other strides")
    inputs = (*by_token(dout, q, k, v, out), lse.squeeze(-1))
    return tuple(by_token(*backward("cudnn", from_the_start(causal, scale), *inputs)))


# FlashAttention-3, a package of its own


def flash3_softmax(q, k, softmax_scale, is_causal, window_size_left, window_size_right, softcap, **ragged):
    require(capability()[0] == 9 and q.dtype in HALVES, "FlashAttention-3 needs Hopper and 16 bits")
    require(q.shape[-1] <= 256 and q.shape[-1] % 8 == 0, "head_size must be a multiple of 8, at most 256")
    cuts = ragged.pop("cu_seqlens_q"), ragged.pop("cu_seqlens_k")
    longest = ragged.pop("max_seqlen_q"), ragged.pop("max_seqlen_k")
    require(not ragged, f"FlashAttention-3 takes no {list(ragged)}")
    right = 0 if is_causal else limit(window_size_right)
    return Softmax(softmax_scale, limit(window_size_left), right, softcap=softcap), (cuts, longest)


def flash3(q, k, v, **options):
    softmax, ragged = flash3_softmax(q, k, **options)
    return *forward("flash3", softmax, q, k, v, *ragged), None, None


def flash3_backward(dout, q, k, v, out, lse, dq, dk, dv, **options):
    require(lse.is_contiguous(), "The kernel reads softmax_lse as if it were contiguous")
    softmax, ragged = flash3_softmax(q, k, **options)
    grads = backward("flash3", softmax, dout, q, k, v, out, lse, *ragged)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        host(target).copy_(host(grad))


@contextmanager
def flash3_installed():
    """As if the package were there."""
    name = "flash_attn_interface"
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__spec__ = ModuleSpec(name, None)
    vars(torch.ops.flash_attn_3).update(fwd=flash3, bwd=flash3_backward)
    try:
        yield
    finally:
        del sys.modules[name], torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd


# FlashAttention-4, from the package flash-attn-4


def flash4_softmax(
    q, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None, window_size_right=None, **ragged
):
    generation, dim = capability()[0], q.shape[-1]
    require(generation in (9, 10, 11) and not amd_architecture(), "Unsupported compute capability")
    require(q.dtype in HALVES and dim % 8 == 0, "FlashAttention-4 trains in 16 bits, with aligned heads")
    require(dim <= 128 or dim == 256 or (generation == 9 and dim < 256), f"Heads of {dim} are not supported")
    require(softcap is not None, "The backward pass takes a softcap of 0.0 for none")
    cuts = ragged.pop("cu_seqlens_q", None), ragged.pop("cu_seqlens_k", None)
    longest = ragged.pop("max_seqlen_q", None), ragged.pop("max_seqlen_k", None)
    require(not ragged, f"{list(ragged)} are not simulated")
    left, right = window_size_left, 0 if causal else window_size_right
    # As in the earlier betas: a negative side is taken literally, unless the sum of both is negative.
    if None not in (left, right) and left + right < 0:
        left, right = None, 0 if causal else None
    return Softmax(softmax_scale, left, right, softcap=softcap), (cuts, longest)


def flash4(q, k, v, *, return_lse=False, **options):
    softmax, ragged = flash4_softmax(q, **options)
    out, lse = forward("flash4", softmax, q, k, v, *ragged)
    return out, lse if return_lse else None, None, None, None


def flash4_backward(q, k, v, out, dout, lse, **options):
    softmax, ragged = flash4_softmax(q, **options)
    return tuple(backward("flash4", softmax, dout, q, k, v, out, lse, *ragged))


@contextmanager
def flash4_installed():
    """Make the package's metadata and its two functions available for the time of the block."""
    interface = ModuleType("flash_attn.cute.interface")
    vars(interface).update(_flash_attn_fwd=flash4, _flash_attn_bwd=flash4_backward)
    with tempfile.TemporaryDirectory() as site, mock.patch.object(sys, "path", [*sys.path, site]):
        Path(site, "flash_attn_4-4.0.0.dist-info").mkdir()
        sys.modules[interface.__name__] = interface
        try:
            yield
        finally:
            del sys.modules[interface.__name__]


def install():
    add_kernel("_flash_attention_forward", flash)
    add_kernel("_flash_attention_backward", flash_backward)
    add_kernel("_scaled_dot_product_efficient_attention", efficient)
    add_kernel("_scaled_dot_product_efficient_attention_backward", efficient_backward)
    add_kernel("_scaled_dot_product_cudnn_attention", cudnn)
    add_kernel("_scaled_dot_product_cudnn_attention_backward", cudnn_backward)
    # F.scaled_dot_product_attention, which models with attention of their own call, takes the plain route.
    add_kernel("_fused_sdp_choice", lambda *args, **options: int(torch._C._SDPBackend.MATH))
    vars(torch.backends.cuda).update(
        can_use_flash_attention=lambda params, debug=False: flash_fits(params.query),
        can_use_efficient_attention=lambda params, debug=False: efficient_fits(params.query, params.key),
        can_use_cudnn_attention=lambda params, debug=False: cudnn_fits(params.query, params.key),
    )
