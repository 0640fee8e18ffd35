"""A researcher's own loss, callback and change to the decoder. focal.yaml, beside it, uses the first two."""

import torch
from torch import Tensor, nn

import launcher
from launcher.train.loop import Loop


def focal(tokens: launcher.Tokens, gamma: float) -> dict[str, Tensor]:
    sure = tokens.logprob.exp()
    return {"loss": -((1 - sure) ** gamma) * tokens.logprob, "confidence": sure}


class EmbeddingGradient:
    every = 2

    def before_update(self, loop: Loop) -> None:
        # Under a pipeline, only the ranks of some stages hold it.
        if (weight := loop.state.weights.get("embed_tokens.weight")) is not None:
            loop.log(embedding_grad_norm=weight.grad.full_tensor().norm())


class GatedBlock(launcher.DecoderBlock):
    def __init__(self, shape: launcher.DecoderShape, penalty: float) -> None:
        super().__init__(shape)
        self.penalty, self.gate = penalty, nn.Linear(shape.dim, 1)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, layout: launcher.Layout) -> Tensor:
        gate = torch.sigmoid(self.gate(x))
        layout.add_loss("gate", gate[..., 0], self.penalty)
        return x + gate * (super().forward(x, cos, sin, layout) - x)


class GatedDecoder(launcher.Decoder):
    def __init__(self, shape: launcher.DecoderShape, penalty: float = 0.01) -> None:
        self.penalty = penalty
        super().__init__(shape)

    def make_block(self, index: int) -> nn.Module:
        return GatedBlock(self.shape, self.penalty)
