"""A model of your own: a GPT with learned positions. It trains by model/my_model.yaml, beside this file."""

import torch.nn.functional as F
from torch import Tensor, nn

from launcher import Layout, ParallelPlan


class Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(layout.attend(q, k, v).flatten(-2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class MyModel(nn.Module):
    # Optional. With a head named here, `forward` stops before it, and the loss never holds all the logits.
    parallel_plan = ParallelPlan(blocks="blocks", embedding="tokens", head="head")

    def __init__(self, vocab_size: int, dim: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, dim), nn.Embedding(context, dim)
        self.blocks = nn.ModuleList(Block(dim, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        x = self.tokens(tokens) + self.positions(layout.positions)
        for block in self.blocks:
            x = block(x, layout)
        return self.norm(x)
