"""Recomputation, block by block.

It replaces a block's `forward` and nothing else, so that its class and its parameters' names stay as they
are, and FSDP's hooks stay outside.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.parallel import compat
from launcher.parallel.compiler import Compiler


def _keep_the_costly(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep attention, all that was sent between ranks, and the products that are no wider than their input.

    That leaves the feed-forward layer's wide activations, which take most of the memory, to be recomputed.
    """
    if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        costly = args[-1].shape[1] <= args[-1].shape[0]
    elif str(op) == "meshlaunch.onednn_linear.default":  # whose weight is not transposed
        costly = args[1].shape[0] <= args[1].shape[1]
    elif str(op) == "meshlaunch.fused_linear.default":
        costly = all(weight.shape[0] <= weight.shape[1] for weight in args[1])
    elif op in (compat.all_gather, compat.reduce_scatter):
        costly = True
    else:
        costly = getattr(op, "namespace", None) == "meshlaunch"
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def check_blocks(blocks: list[nn.Module], config: Config) -> None:
    if not blocks and (config.recompute.mode != "none" or config.train.compile is True):
        key = "train.compile" if config.train.compile is True else "recompute"
        raise UsageError(f"{key} works block by block, and this model has no list of blocks; turn it off.")


def transform_blocks(blocks: list[nn.Module], config: Config, compiler: Compiler | None) -> None:
    """Recomputation goes inside, so that the compiler sees it."""
    for block in blocks:
        if config.recompute.mode != "none":
            recompute(block, config.recompute.mode)
        if compiler:
            compiler.compile(block)


def recompute(block: nn.Module, mode: Literal["selective", "full"]) -> None:
    forward = block.forward

    def full(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def selective(*args: Any, **kwargs: Any) -> Any:
        contexts = partial(create_selective_checkpoint_contexts, _keep_the_costly)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    block.forward = full if mode == "full" else selective
