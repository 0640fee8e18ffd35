"""Shard a model for a loop of your own. Run it with python or torchrun; its arguments are overrides."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import launcher


def build() -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)]
    return nn.Sequential(nn.Embedding(50, 32), nn.Sequential(*blocks), nn.Linear(32, 50))


if __name__ == "__main__":
    model = build()
    with launcher.sharded(model, launcher.load_config(sys.argv[1:])) as share:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)  # after sharding, which replaces them
        for step in range(1, 41):
            tokens = share.rows(torch.arange(8 * 16).view(8, 16) % 50)
            loss = F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 50)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if share.rank == 0 and step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
