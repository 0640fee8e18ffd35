"""What a checkpoint holds. None of it belongs to a rank."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from launcher.checkpoint.tensors import Reader, Tree, map_tensors
from launcher.parallel.mesh import plain


@dataclass
class Progress:
    """The numbers that a run carries from step to step. The schedule and the dropout follow from `step`."""

    step: int = 0
    tokens: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    skipped_in_a_row: int = 0
    loss_scale: float | None = None  # under fp16
    steps_at_scale: int = 0


@dataclass
class TrainState:
    """The live state of a run."""

    weights: Mapping[str, Tensor]  # those that train; frozen ones are read from their source again
    optimizer: dict[str, dict[str, Tensor]]
    progress: Progress
    data_position: Callable[[int], dict[str, Any]]
    vocab_size: int
    chat: bool  # whether prompts go through the chat template
    source: dict[str, Any]  # what identifies the model's config.json and frozen weights, which are not held

    def tensors(self) -> Tree:
        return map_tensors(plain, {"model": dict(self.weights), "optimizer": self.optimizer})

    def to_json(self) -> str:
        position = self.data_position(self.progress.step)
        return json.dumps(
            {
                "progress": asdict(self.progress),
                "vocab_size": self.vocab_size,
                "chat": self.chat,
                "source": self.source,
                "data": position,
            }
        )


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified."""

    path: Path
    progress: Progress
    vocab_size: int
    chat: bool
    data: dict[str, Any]
    config: dict[str, Any]
    source: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = json.loads((path / "state.json").read_bytes())
        config = yaml.safe_load((path / "config.yaml").read_bytes())
        progress, source = Progress(**state["progress"]), state.get("source", {})
        return cls(path, progress, state["vocab_size"], state["chat"], state["data"], config, source)

    def load(self, tensors: Tree) -> None:
        Reader(self.path).load(tensors)
