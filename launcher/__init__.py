"""Train language models on any device mesh, with the same result on each.

The names here are the public API. Each is imported on first use, so that the command line can report
a mistake without waiting for torch.
"""
# ruff: noqa: E402

from launcher.system import forget_current_folder, why_unsupported

forget_current_folder()  # before anything else is imported

from importlib import import_module
from typing import TYPE_CHECKING, Any

from launcher.common.messages import silence_torchao
from launcher.version import __version__ as __version__

if TYPE_CHECKING:
    from launcher.api import Share, Trainer, evaluate, export, generate, generate_file, load, sharded
    from launcher.common.errors import RunError, UsageError
    from launcher.config.hydra.compose import load_config
    from launcher.modeling.llama.decoder import Decoder, DecoderBlock, DecoderShape
    from launcher.objectives.base import Tokens
    from launcher.parallel.context import Layout
    from launcher.parallel.plan import ParallelPlan
    from launcher.train.callbacks import Callback

__all__ = [
    "Callback",
    "Decoder",
    "DecoderBlock",
    "DecoderShape",
    "Layout",
    "ParallelPlan",
    "RunError",
    "Share",
    "Tokens",
    "Trainer",
    "UsageError",
    "evaluate",
    "export",
    "generate",
    "generate_file",
    "load",
    "load_config",
    "sharded",
]

_HOMES = {  # the rest are in `api`
    "load_config": "config.hydra.compose",
    "RunError": "common.errors",
    "UsageError": "common.errors",
    "Layout": "parallel.context",
    "ParallelPlan": "parallel.plan",
    "Callback": "train.callbacks",
    "Tokens": "objectives.base",
    "Decoder": "modeling.llama.decoder",
    "DecoderBlock": "modeling.llama.decoder",
    "DecoderShape": "modeling.llama.decoder",
}

silence_torchao()  # here, since every rank and every worker imports this file


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute '{name}'")
    reason = why_unsupported()
    if reason:
        raise ImportError(reason)
    return getattr(import_module(f"launcher.{_HOMES.get(name, 'api')}"), name)
