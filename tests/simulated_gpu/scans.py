"""Stand-ins for causal-conv1d, flash-linear-attention and mamba-ssm: their signatures and their checks.

The arithmetic is the plain recurrence. `install` must come before transformers imports a family's file.
"""

import sys
from collections import Counter
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
import torch.nn.functional as F

CALLS = Counter()  # by the kernel's name, and whether it was told of documents
GATE_GRADIENT_HOOK = None  # with which a test makes the backward pass of the delta rule faulty


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
    """The checks are those of causal_conv1d.cpp."""
    CALLS["convolution", seq_idx is not None] += 1
    (rows, channels, length), width = x.shape, weight.shape[1]
    assert x.is_cuda and weight.shape == (channels, width) and 2 <= width <= 4
    assert bias is None or (bias.dtype == weight.dtype and bias.shape == (channels,))
    assert activation in (None, "silu", "swish") and initial_states is None
    channel_last = x.stride(1) == 1 and x.stride(2) > 1
    assert channel_last or seq_idx is None, "seq_idx is only supported for channel last layout"
    assert not channel_last or channels % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
    documents = _documents(seq_idx, rows, length, x.device)
    out = 0 if bias is None else bias.float()[:, None]
    for back in range(width):
        same = F.pad(documents, (back, 0), value=-1)[:, :length] == documents
        out = out + F.pad(x.float(), (back, 0))[..., :length] * same[:, None] * weight[:, -1 - back, None]
    return (F.silu(out) if activation else out).to(x.dtype)


def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    CALLS["delta rule", cu_seqlens is not None] += 1
    (rows, length, heads, _), firsts = v.shape, [0]
    assert q.is_cuda and q.shape == k.shape and heads % q.shape[2] == 0 and initial_state is None
    assert g.shape == beta.shape == (rows, length, heads)
    if cu_seqlens is not None:
        *firsts, end = cu_seqlens.tolist()
        assert cu_seqlens.is_cuda and rows == 1 and (firsts[0], end) == (0, length)
    if GATE_GRADIENT_HOOK and g.requires_grad:
        g = g.clone()
        g.register_hook(GATE_GRADIENT_HOOK)
    q, k = (x.float().repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs = []
    for t in range(length):
        if t in firsts:
            state = q.new_zeros(rows, heads, k.shape[-1], v.shape[-1])
        state, key = state * g[:, t, :, None, None].exp(), k[:, t, ..., None]
        surprise = (v[:, t] - (state * key).sum(-2)) * beta[:, t, :, None]
        state = state + key * surprise[:, :, None]
        outputs.append((state * q[:, t, ..., None]).sum(-2))
    return (torch.stack(outputs, dim=1) * q.shape[-1] ** -0.5).to(v.dtype), None


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, dt_bias=None, seq_idx=None, dt_softplus=False, dt_limit=(0, torch.inf)
):
    CALLS["state space", seq_idx is not None] += 1
    rows, length, heads, _ = x.shape
    assert x.is_cuda and B.shape == C.shape and heads % B.shape[2] == 0 and dt_softplus
    assert dt.shape == (rows, length, heads) and A.shape == D.shape == dt_bias.shape == (heads,)
    documents = _documents(seq_idx, rows, length, x.device)
    B, C = (part.float().repeat_interleave(heads // part.shape[2], dim=2) for part in (B, C))
    dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    decay = (dt * A).cumsum(1)
    seen = (documents[:, :, None] == documents[:, None]).tril()[..., None]  # (rows, to, from, 1)
    kept = (decay[:, :, None] - decay[:, None]).masked_fill(~seen, -torch.inf).exp()
    shares = kept * (C[:, :, None] * B[:, None]).sum(-1) * dt[:, None]
    return ((shares[..., None] * x[:, None]).sum(2) + D[:, None] * x).to(x.dtype)


def mamba_split_conv1d_scan_combined(*args, seq_idx=None):
    raise AssertionError("it applies the output layer's bare weight, and a norm over all the heads")


def _documents(seq_idx, rows, length, device):
    if seq_idx is None:
        return torch.zeros(rows, length, dtype=torch.int32, device=device)
    assert seq_idx.is_cuda and seq_idx.dtype == torch.int32 and seq_idx.shape == (rows, length)
    return seq_idx


def install():
    homes = {
        "causal_conv1d": [causal_conv1d_fn],
        "fla.ops.gated_delta_rule": [chunk_gated_delta_rule],
        "mamba_ssm.ops.triton.ssd_combined": [mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined],
    }
    for home, functions in homes.items():
        parts, parent = home.split("."), None
        for depth, part in enumerate(parts, 1):
            name = ".".join(parts[:depth])
            module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
            if parent:
                setattr(parent, part, module)
            parent = module
        vars(module).update({function.__name__: function for function in functions})
    sys.modules["fla"].__version__ = "0.6.2"
