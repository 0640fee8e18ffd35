"""The interface between an objective and the trainer, which knows no objective by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor, nn

from launcher.batching.batch import Batch, BatchCounts, MicroBatch
from launcher.batching.micro_batcher import MicroBatcher
from launcher.batching.source import BatchSource, Prefetcher
from launcher.checkpoint.state import NamedState
from launcher.config.schema import Config
from launcher.data.sequences import TrainData, ValidationData
from launcher.kernels.loss import Logits
from launcher.modeling.spec import Flops, ModelSpec
from launcher.objectives.teacher import ShardedTeacher
from launcher.parallel.compiler import Compiler
from launcher.parallel.mesh import Mesh
from launcher.tracking.metrics import Metrics

# What `Objective.loss` is. A forward pass of the model can end in any such function.
LossFunction = Callable[[Logits, MicroBatch, float, Metrics], Tensor]
# With a teacher, `plain_loss` finds both models' whole logits in these columns.
LOGITS, TEACHER_LOGITS = "logits", "teacher_logits"


@dataclass(frozen=True)
class Tokens:
    """Some of the labelled tokens of a global batch. Each tensor has one value for each of them."""

    logprob: Tensor  # of the label
    logsumexp: Tensor  # of all the logits
    labels: Tensor
    positions: Tensor  # the place, in its document, of the token that predicts the label
    documents: Tensor  # a number for that document, which no other in the global batch has
    batch_tokens: int  # the labelled tokens of the global batch
    batch_documents: int  # and the documents that they are in
    # For each token, the sum of the given values over its whole document, on whichever ranks that lies.
    document_sum: Callable[[Tensor], Tensor]
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # by their names in objective.columns


class Model(Protocol):
    """What an objective may use of the model on the mesh."""

    spec: ModelSpec
    mesh: Mesh
    batcher: MicroBatcher
    parameters: dict[str, nn.Parameter]  # this rank's shards
    size: int  # the number of parameters
    trained_size: int
    dtype: torch.dtype  # that it computes in
    compiler: Compiler | None
    memory: int  # a device's, in bytes
    teacher: ShardedTeacher | None  # the model at teacher.path

    def buffers(self) -> dict[str, Tensor]: ...

    def forward_only(self, batch: Batch, loss: LossFunction, metrics: Metrics) -> None:
        """Run the batch through the model without gradients, and call `loss` for each micro-batch."""


class Objective(ABC):
    """A loss, with its state, its cost, and the plain form against which `verify` checks it."""

    uses_dropout = True  # False turns the model's own dropout off
    is_log_likelihood = False  # whether its validation loss is the cross-entropy, which gives bits per byte
    is_validated_at_start = False  # whether a new run scores its initial weights, as a baseline
    temperature = 1.0  # of the log-probabilities in its loss

    def __init__(self, config: Config) -> None:
        self.config = config.objective

    def count(self, counts: BatchCounts) -> int:
        """Return how many things of a global batch the loss is a mean over."""
        return counts.labelled

    @abstractmethod
    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        """Return `factor` × the loss summed over a micro-batch, and add `loss` and more to `metrics`."""

    @abstractmethod
    def plain_loss(self, tokens: Tokens) -> Tensor:
        """Return the loss summed over one whole sequence, in plain torch and with no thought for speed."""

    def before_sharding(self, spec: ModelSpec) -> None:  # noqa: B027
        """Take note of the model while its network is still whole."""

    def attach(self, model: Model) -> None:  # noqa: B027
        """Take note of the sharded model, whose weights have no values yet."""

    def load_frozen_weights(self) -> None:  # noqa: B027
        """Load any weights that no checkpoint holds. Every launch calls it."""

    def begin(self) -> None:  # noqa: B027
        """Set up the state of a new run, once the model has its initial weights."""

    def states(self) -> dict[str, NamedState]:
        """Return what checkpoints must hold for this objective, by name."""
        return {}

    def batch_source(self, data: TrainData, model: Model, last_step: int) -> BatchSource:
        """Return the source of the training batches. By default they are the data's own. Collective."""
        return Prefetcher(data, model.batcher, last_step)

    def prepare(self, batch: Batch) -> Batch:
        """Return the batch with any further columns that `loss` needs in a step's updates. Collective."""
        return batch

    def validate(
        self, data: ValidationData, step: int, between_batches: Callable[[], None]
    ) -> tuple[Metrics, int] | None:
        """Return a validation set's metrics and tokens, or None to have `loss` score it. Collective."""
        return None

    def flops(self, model: Flops) -> Flops:
        """Return the FLOPs of a step, given those of one forward and one backward pass of the model."""
        return model


def build_objective(config: Config) -> Objective:
    """Return the objective that the config names. Its module is imported only now."""
    module, _, name = config.objective.kind.implementation.partition(":")
    return getattr(import_module(f"launcher.objectives.{module}"), name)(config)
