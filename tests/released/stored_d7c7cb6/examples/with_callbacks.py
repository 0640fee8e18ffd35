"""Train from Python, with a callback. Run it with python or torchrun; its arguments are overrides."""

import sys

import torch.distributed as dist

import launcher
from launcher.train.loop import Loop
from launcher.train.step import StepResult


def show_embedding_norm(loop: Loop, result: StepResult) -> None:
    weight = loop.state.weights["embed_tokens.weight"]
    norm = weight.detach().full_tensor().norm().item()  # a collective: every rank must get here
    if dist.get_rank() == 0:
        print(f"After step {result.step} the embedding's norm is {norm:.3f}")


if __name__ == "__main__":
    config = launcher.load_config(["train.steps=20", *sys.argv[1:]])
    result = launcher.Trainer(config, [launcher.Callback(show_embedding_norm, every=5)]).run()
    sys.exit(result.exit_status)
