"""The `model` group."""

from dataclasses import dataclass
from typing import Any, Literal

from launcher.config.types import Count, Positive


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["llama"] = "llama"
    path: str | None = None

    # The shape of the built-in decoder. None takes the default of `modeling.decoder.Shape`.
    vocab_size: Count | None = None  # None: the tokenizer's
    dim: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    ffn_dim: Count | None = None
    norm_eps: Positive | None = None
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None  # as in transformers: rope_type, factor, ...
    tie_embeddings: bool | None = None
    qkv_bias: bool | None = None
    qk_norm: bool | None = None
    init_std: Positive | None = None
