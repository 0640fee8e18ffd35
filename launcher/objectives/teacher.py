"""The frozen teacher of distillation.

Its blocks are sharded on the student's mesh, and run before the student's. They leave the final hidden state
of each labelled token in the batch. The loss then applies the teacher's head beside the student's.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from launcher.batching.batch import Batch, MicroBatch
from launcher.checkpoint.tensors import Reader
from launcher.checkpoint.weights import load_parameters
from launcher.common.errors import LauncherError, UsageError
from launcher.common.progress import working
from launcher.common.redaction import redact, without_credentials
from launcher.config.schema import Config
from launcher.kernels.loss import Logits, LossOptions, Vocabulary
from launcher.modeling.spec import Flops, ModelSpec, Region, canonical_names, full_region
from launcher.parallel.plan import find
from launcher.parallel.world import World
from launcher.tracking.metrics import Metrics

if TYPE_CHECKING:
    from launcher.objectives.base import Model

_HIDDEN = "teacher_hidden"  # a column with a vector for each label
_ROWS_AT_ONCE = 8192  # of the head, that are read in fp32


@contextmanager
def about_teacher(name: str) -> Iterator[None]:
    """Say that the errors of this block concern the teacher, and name the keys that can fix them."""
    try:
        yield
    except LauncherError as error:
        text = str(error)
        for key in ("path", "revision", "trust_remote_code"):
            text = text.replace(f"model.{key}", f"teacher.{key}")
        error.args = (f"The teacher {name} cannot be used. {text}",)
        raise


class Teacher:
    """A teacher before it is sharded."""

    def __init__(self, name: str, spec: ModelSpec, config: Config, shared_ids: int) -> None:
        """`config` is the one that shards it. The student may share the first `shared_ids` token ids."""
        self.name, self.spec, self.config = name, spec, config
        self.shared_ids, self.flops = shared_ids, spec.flops()
        self.size = sum(parameter.numel() for parameter in spec.network.parameters())
        self._names, head = canonical_names(spec.network), find(spec.network, spec.plan.head)
        self.head_shapes = {} if head is None else {key: p.shape for key, p in head.named_parameters()}

    def added_to(self, student: Flops) -> Flops:
        """Return the FLOPs of the student's step with the teacher's forward pass."""
        per_token = student.per_token + self.flops.forward_per_token
        return replace(student, per_token=per_token, per_pair=student.per_pair + self.flops.per_pair // 3)

    def without_head(self, rows: int) -> ModelSpec:
        """Cut the network's head down to a few rows, since no pass uses it, and return the spec to shard."""
        spec = self.spec
        for key, shape in self.head_shapes.items():
            stump = nn.Parameter(torch.empty(rows, *shape[1:], device="meta"), requires_grad=False)
            head: Any = find(spec.network, spec.plan.head)
            setattr(head, key, stump)
            head.out_features = rows
        names = frozenset(name for name, _ in spec.network.named_parameters())
        return replace(spec, weights=self._weights, lora_base=names)

    def read_head(self, ids: range, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """Return the rows of the head's weight and any bias for the shared ones of those token ids."""
        head, stop = {}, min(ids.stop, self.shared_ids)
        for key, shape in self.head_shapes.items():
            head[key] = torch.empty(max(0, stop - ids.start), *shape[1:], dtype=dtype, device=device)
            for first in range(ids.start, stop, _ROWS_AT_ONCE):
                region = full_region(shape, (slice(first, min(first + _ROWS_AT_ONCE, stop)),))
                rows = self._weights(f"{self.spec.plan.head}.{key}", region)
                head[key].narrow(0, first - ids.start, len(rows)).copy_(rows)
        return head

    def _weights(self, name: str, region: Region) -> Tensor:
        return self.spec.weights(self._names.get(name, name), region)


@dataclass
class ShardedTeacher:
    """A teacher on the mesh. As checkpoint state, it is only the teacher's identity."""

    teacher: Teacher
    model: "Model"
    head: Vocabulary | None = None  # its rows for the token ids that this rank has of the student's

    def load_weights(self, ids: range) -> None:
        """Read this rank's shards, and the rows of the head for `ids`."""
        model, mesh = self.model, self.model.mesh
        with about_teacher(self.teacher.name):
            load_parameters(model.parameters, model.spec, None)
            with working():
                head = self.teacher.read_head(ids, model.dtype, mesh.device)
        if head:
            self.head = Vocabulary(head["weight"], head.get("bias"), len(head["weight"]), ids.start)

    def add_hidden_states(self, batch: Batch) -> Batch:
        """Run the teacher, and return the batch with what `logits` needs. Collective."""
        found: list[Tensor] = []
        # With gradient accumulation, those of a whole batch would take much of a GPU's memory.
        is_parked = len(batch.micro_batches) > 1 and self.model.mesh.shape.pp == 1

        def keep(logits: Logits, part: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
            hidden = logits.hidden if logits.vocabulary else logits.hidden[:, : self.teacher.shared_ids]
            found.append(hidden.to("cpu", non_blocking=True) if is_parked else hidden)
            return hidden.new_zeros((), dtype=torch.float32)

        self.model.forward_only(batch, keep, Metrics())
        if not found:  # this rank has no pipeline's last stage
            return batch
        parts = zip(batch.micro_batches, found, strict=True)
        parts_with = [replace(part, columns={**part.columns, _HIDDEN: hidden}) for part, hidden in parts]
        return replace(batch, micro_batches=parts_with)

    def logits(self, batch: MicroBatch) -> Logits:
        spec = self.teacher.spec
        options = LossOptions(spec.logit_scale, spec.logit_softcap)
        return Logits(batch.columns[_HIDDEN], self.head, batch.labels, options)

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        return {}, {
            "name": without_credentials(redact(self.teacher.name)),
            "identity": self.teacher.spec.identity,
        }

    def load(self, reader: Reader, name: str, form: Any) -> None:
        if form and form["identity"] != self.teacher.spec.identity:
            raise UsageError(
                f"{self.teacher.name} is not the teacher that {reader.folder} learnt from, which was "
                f"{form['name']}. Set teacher.path to that one, or start a new run with "
                f"train.init_from={reader.folder} and a new run.dir."
            )
