"""The `data` group."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DataConfig:
    source: Literal["stdlib", "files", "hub"] = "stdlib"
    path: str | None = None
    eval_path: str | None = None
    field: str | None = None
    tokenizer: str | None = None  # None: the model's own if it has one, else bytes
    packing: Literal["concat", "fit", "none"] = "concat"
    streaming: bool = False
