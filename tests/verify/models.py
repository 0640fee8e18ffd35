"""Models as a user would write them. Some plant a fault in the trainer of each process that builds them."""

import torch.nn.functional as F
from torch import nn

from launcher.checkpoint.components import OptimizerState
from launcher.optim.optimizer import Optimizer
from launcher.parallel.mesh import local
from launcher.train.model import ShardedModel


class Block(nn.Module):
    def __init__(self, looks_back):
        super().__init__()
        self.looks_back = looks_back
        self.qkv, self.out, self.dropout = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(0.1)

    def forward(self, x, layout):
        if self.looks_back:  # at the token before, which under CP may be on another rank
            x = x + F.pad(x, (0, 0, 1, -1))
        q, k, v = self.qkv(x).unflatten(-1, (6, 8)).chunk(3, dim=2)
        return x + self.dropout(self.out(layout.attend(q, k, v).flatten(-2)))


class Model(nn.Module):
    def __init__(self, vocab_size, looks_back=False, fault=None):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 16)
        self.blocks = nn.ModuleList(Block(looks_back) for _ in range(3))
        self.head = nn.Linear(16, vocab_size)
        if fault in FAULTS:
            FAULTS.pop(fault)()

    def forward(self, tokens, layout):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, layout)
        return self.head(x)


def _scale_gradients_slightly():
    backward = ShardedModel.forward_backward

    def scaled(self, batch, factor):
        loss = backward(self, batch, factor)
        for parameter in self.trainable.values():
            local(parameter.grad).mul_(1.001)
        return loss

    ShardedModel.forward_backward = scaled


def _drop_optimizer_state():
    OptimizerState.load = lambda *_: None


def _update_replicas_differently():
    step = Optimizer.step

    def uneven(self, lr):
        step(self, lr)
        bias = self.parameters["head.bias"]
        local(bias).add_(1e-3 * (bias.device_mesh.get_rank() == 0))

    Optimizer.step = uneven


FAULTS = {
    "scale": _scale_gradients_slightly,
    "resume": _drop_optimizer_state,
    "replicas": _update_replicas_differently,
}
