"""The state that a checkpoint holds. None of it depends on the mesh."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import yaml
from torch import Tensor

from launcher.checkpoint.components import Buffers, BufferState, Form, OptimizerState, merge_forms
from launcher.checkpoint.tensors import Reader, Tree
from launcher.common.compat import map_tensors
from launcher.config.schema import Config
from launcher.parallel.mesh import plain
from launcher.parallel.world import World
from launcher.storage.files import Location
from launcher.storage.secrets import restored, storable_position
from launcher.storage.upgrade import STATE_VERSION, upgrade_config, upgrade_state


@dataclass(frozen=True)
class Phase:
    """A run's counters at the start of a phase."""

    step: int = 0
    rows: int = 0
    tokens: int = 0  # padding included
    epochs: float = 0.0


@dataclass
class Progress:
    """The counters and values that a run carries from step to step. Dropout's seed follows from `step`."""

    step: int = 0
    tokens: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    skipped_in_a_row: int = 0
    loss_scale: float | None = None  # under fp16
    steps_at_scale: int = 0
    rows: int = 0  # the sequences consumed
    rewarmup_step: int = 0  # the step after which a resume raised the learning rate
    rewarmup_lr: float | None = None  # the learning rate from which that warmup starts
    recent_norms: list[float] = field(default_factory=list)  # of the gradient, oldest first
    worst: dict[str, float | None] = field(default_factory=dict)  # fields for the next record of metrics
    phases: list[Phase] = field(default_factory=list)  # after the first
    epoch_rows: int | None = None  # the sequences in an epoch of this phase; None for a stream
    rewarmup_steps: int = 0  # the length of that warmup, where schedule.rewarmup leaves it open
    flops: float = 0.0  # of all steps so far

    @property
    def phase(self) -> Phase:
        return [Phase(), *self.phases][-1]

    @property
    def epoch(self) -> float | None:
        if not self.epoch_rows:
            return None
        return self.phase.epochs + (self.rows - self.phase.rows) / self.epoch_rows


class NamedState(Protocol):
    """State that an objective or the callbacks keep in checkpoints, under a name of their choice."""

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        """Return the tensors to save, and JSON that is the same on every rank. Collective."""

    def load(self, reader: Reader, name: str, form: Any) -> None:
        """Restore the state from the tensors under `name` and the JSON `form`, which is None if unsaved."""


@dataclass
class TrainState:
    """The live state of a run. Under a pipeline, a rank has the tensors of its own stages."""

    weights: Mapping[str, Tensor]  # those that train
    frozen: Mapping[str, Tensor]  # by train.freeze; others that do not train are read from their source again
    buffer_state: BufferState
    optimizer_state: OptimizerState
    progress: Progress
    data_position: Callable[[int], dict[str, Any]]
    vocab_size: int
    chat: bool  # whether prompts go through the chat template
    source: dict[str, Any]  # what identifies the model's config.json and the weights that are not held
    named: Mapping[str, NamedState] = field(default_factory=dict)

    @property
    def optimizer(self) -> dict[str, dict[str, Any]]:
        return self.optimizer_state.by_name()

    @property
    def buffers(self) -> Buffers:
        return self.buffer_state.current()

    def pack(self, world: World, config: Config) -> tuple[Tree, str]:
        """Return the live tensors and the text of state.json, or raise if they cannot be saved.

        Collective.
        """
        optimizer, form = world.run_and_sync_errors(self.optimizer_state.pack)
        if self.optimizer_state.custom:
            form = merge_forms(world.all_gather_object(form))
        model = {**self.weights, **self.frozen, **self.buffer_state.changed(world)}
        named = {name: state.pack(world) for name, state in self.named.items()}
        content = {
            "version": STATE_VERSION,
            "progress": asdict(self.progress),
            "vocab_size": self.vocab_size,
            "chat": self.chat,
            "source": self.source,
            "data": storable_position(self.data_position(self.progress.step), config),
            "optimizer": form,
            "named": {name: form for name, (_, form) in named.items()},
        }
        tree: Tree = {"model": model, "optimizer": optimizer}
        tree |= {name: dict(tensors) for name, (tensors, _) in named.items() if tensors}
        return map_tensors(plain, tree), json.dumps(content)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified."""

    path: Location
    progress: Progress
    vocab_size: int
    chat: bool
    data: dict[str, Any]
    config: dict[str, Any]
    source: dict[str, Any]
    optimizer: Form
    named: dict[str, Any] = field(default_factory=dict)  # the JSON of each NamedState

    def load_states(self, states: Mapping[str, NamedState]) -> None:
        """Restore the named states from this checkpoint. Collective."""
        if states:
            reader = Reader(self.path)
            for name, state in states.items():
                state.load(reader, name, self.named.get(name))

    @classmethod
    def read(cls, path: Location) -> "Checkpoint":
        config = upgrade_config(yaml.safe_load((path / "config.yaml").read_bytes()), lambda: path)
        state = upgrade_state(json.loads((path / "state.json").read_bytes()), config, path)
        phases = [Phase(**phase) for phase in state["progress"]["phases"]]
        return cls(
            path=path,
            progress=Progress(**state["progress"] | {"phases": phases}),
            vocab_size=state["vocab_size"],
            chat=state["chat"],
            data=restored(state["data"]),
            config=config,
            source=state["source"],
            optimizer=state["optimizer"],
            named=state["named"],
        )
