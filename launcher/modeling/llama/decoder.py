"""The built-in Llama-family decoder. Its modules have the names that they have in transformers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.kernels.matmul import project
from launcher.modeling.llama.rope import Rotary, rotate
from launcher.modeling.moe import run_experts
from launcher.parallel.context import Layout


@dataclass(frozen=True)
class DecoderShape:
    vocab_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_dim: int
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    tie_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    init_std: float = 0.02
    experts: int = 0  # 0: one feed-forward layer in each block
    active_experts: int = 2
    expert_dim: int = 0
    shared_experts: int = 0
    # These two come only from a published model's config.
    out_bias: bool = False  # on the attention's output
    padding_id: int | None = None  # a token whose row gets no gradient from being looked up


class Attention(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = nn.Linear(shape.dim, shape.heads * shape.head_dim, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(shape.dim, shape.kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.v_proj = nn.Linear(shape.dim, shape.kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.dim, bias=shape.out_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        qkv = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in qkv)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        v = v.contiguous()  # a view would keep the fused matmul's whole output until the backward pass
        return self.o_proj(layout.attend(q, k, v).flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, shape: DecoderShape, width: int | None = None) -> None:
        super().__init__()
        width = width or shape.ffn_dim
        self.gate_proj = nn.Linear(shape.dim, width, bias=False)
        self.up_proj = nn.Linear(shape.dim, width, bias=False)
        self.down_proj = nn.Linear(width, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up)


class Router(nn.Module):
    """DeepSeek-V3's router, with sigmoid scores.

    Its bias affects the choice of experts, not their weights.
    """

    e_score_correction_bias: Tensor

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.active = shape.active_experts
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.dim))
        self.register_buffer("e_score_correction_bias", torch.zeros(shape.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, and the weights and indices of the chosen experts as (tokens, active)."""
        logits = F.linear(x.float(), self.weight.float())
        scores = logits.sigmoid()
        chosen = (scores.detach() + self.e_score_correction_bias).topk(self.active, sorted=False).indices
        weights = scores.gather(1, chosen)
        if self.active > 1:  # a single weight would always be 1, and the router would learn nothing
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return logits, weights.to(x.dtype), chosen


class Experts(nn.Module):
    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(shape.experts, 2 * shape.expert_dim, shape.dim))
        self.down_proj = nn.Parameter(torch.empty(shape.experts, shape.dim, shape.expert_dim))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return run_experts(self, x, chosen, weights)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = Router(shape), Experts(shape), None
        if shape.shared_experts:
            self.shared_experts = FeedForward(shape, shape.shared_experts * shape.expert_dim)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        _, weights, chosen = self.gate(tokens)
        out = self.experts(tokens, chosen, weights).view(x.shape)
        if self.shared_experts:
            out = out + self.shared_experts(x)
        return out


class DecoderBlock(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.mlp: nn.Module = MixtureOfExperts(shape) if shape.experts else FeedForward(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, layout)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """A Llama-style decoder. A subclass keeps its shape keys, initial weights and parallel plan."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens: nn.Module = nn.Embedding(shape.vocab_size, shape.dim, shape.padding_id)
        self.rotary = Rotary(shape.head_dim, shape.rope_theta, shape.rope_scaling)
        self.layers = nn.ModuleDict({str(index): self.make_block(index) for index in range(shape.layers)})
        self.norm: nn.Module = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.lm_head = nn.Linear(shape.dim, shape.vocab_size, bias=False)
        if shape.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def make_block(self, index: int) -> nn.Module:
        return DecoderBlock(self.shape)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """Return the hidden states, (batch, tokens, dim). The loss applies `lm_head`, in chunks."""
        x = self.embed_tokens(tokens)
        cos, sin = self.rotary(layout.positions)
        for block in self.layers.values():
            x = block(x, cos, sin, layout)
        return self.norm(x)
