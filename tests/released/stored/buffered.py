"""A model with a buffer that its constructor draws, and which the release does not save."""

import torch
from torch import nn


class Buffered(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4)])
        self.register_buffer("places", torch.randn(32, 4))

    def forward(self, tokens, layout):
        x = self.tokens(tokens) + self.places[layout.positions]
        return self.blocks[0](x) @ self.tokens.weight.T
