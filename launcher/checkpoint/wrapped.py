"""Reading fp8 checkpoints whose weights were stored inside torchao's tensor subclass.

The classes here stand in for the ones that such a file names, so it opens with or without torchao.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


class _Wrapper(Tensor):
    _tensor: Tensor  # the values, in fp32

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*(arg._tensor if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


class _Settings:
    """Of fp8's products, which a run takes from its config."""

    def __new__(cls, *_: object) -> "_Settings":
        return super().__new__(cls)


def reading_wrapped_weights() -> AbstractContextManager[None]:
    return torch.serialization.safe_globals(
        [
            (_Wrapper, "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor"),
            (_Settings, "torchao.float8.float8_training_tensor.LinearMMConfig"),
            (_Settings, "torchao.float8.float8_training_tensor.ScaledMMConfig"),
        ]
    )
