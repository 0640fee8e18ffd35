"""Recomputation (activation checkpointing), block by block.

It replaces a block's `forward` and nothing else, so that the block's class and its parameters' names stay as
they are, and FSDP's hooks stay outside.
"""

from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.schema import Config

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_EXPERT_ROWS = ("meshlaunch.dispatch.default", "meshlaunch.combine.default")


def _is_saveable(op: Any) -> bool:
    ours = getattr(op, "namespace", None) == "meshlaunch"
    return ours or op in (*_MATMULS, compat.all_gather, compat.reduce_scatter)


def _is_saved(op: Any, args: tuple[Any, ...]) -> bool:
    """Return True if selective recomputation saves this operator's output.

    It saves attention, the results of TP's and CP's collectives, and matmul outputs no wider than their
    inputs. The feed-forward layer's wide activations take most of the memory, and are recomputed. So are the
    rows that expert parallelism exchanges, which hold several copies of each token. Widths are those on this
    rank, so under TP the unreduced output of a row-wise layer is not saved.
    """
    if op in _MATMULS:
        inputs, outputs = compat.local_shape(args[-1])
        return outputs <= inputs
    if str(op) == "meshlaunch.onednn_linear.default":  # whose weight is not transposed
        return args[1].shape[0] <= args[1].shape[1]
    if str(op) == "meshlaunch.fused_linear.default":
        return all(weight.shape[0] <= weight.shape[1] for weight in args[1])
    if str(op) == "meshlaunch.grouped_linear.default":
        return args[1].shape[1] <= args[1].shape[2]
    if str(op) == "meshlaunch.nf4_linear.default":
        return args[3] <= args[4]
    if str(op) in _EXPERT_ROWS:
        return False
    return _is_saveable(op)


def _selective_contexts() -> Any:
    """Return the two contexts that torch's selective checkpointing needs.

    In a compiled block, an all-gather can fuse with its matmul only if what is saved is the matmul's own
    input, so the compiler chooses there.
    """
    gathering = False

    def policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        nonlocal gathering
        if op in (compat.all_gather, *_MATMULS):
            gathering = op == compat.all_gather
        if gathering and op != compat.all_gather and torch.compiler.is_compiling():
            return CheckpointPolicy.PREFER_SAVE  # which leaves the choice to the compiler
        if op == torch.ops.aten.topk.default and torch.compiler.is_compiling():
            return CheckpointPolicy.MUST_SAVE  # recomputed by other kernels, a near tie could route otherwise
        return CheckpointPolicy.MUST_SAVE if _is_saved(op, args) else CheckpointPolicy.PREFER_RECOMPUTE

    return compat.selective_contexts(policy, _is_saveable)


def check_blocks(blocks: list[nn.Module], config: Config) -> None:
    if not blocks and (config.recompute.mode != "none" or config.train.compile is True):
        key = "train.compile" if config.train.compile is True else "recompute"
        raise UsageError(f"{key} works block by block, and this model has no list of blocks; turn it off.")


def apply_recomputation(block: nn.Module, mode: Literal["selective", "full"]) -> None:
    forward = block.forward

    def full(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def selective(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, context_fn=_selective_contexts, **kwargs)

    block.forward = full if mode == "full" else selective
