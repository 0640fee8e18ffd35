"""The `train` group."""

from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from itertools import pairwise
from typing import Annotated, Any, Literal

from annotated_types import Gt, Le

from launcher.common.errors import UsageError
from launcher.config.types import MAX_STEP_TOKENS, Count, Length, NonNegative, RowCount, Steps

# By section. The first key of a set always has a value, and any other that is set takes its place.
EXCLUSIVE_KEYS = [
    ("train", ("steps", "epochs", "tokens")),
    ("train", ("global_batch", "min_epoch_steps")),
    ("schedule", ("decay_fraction", "decay_steps")),
]


def settle_replacement(config: Any, section: str, previous: dict[str, Any] | None) -> None:
    """Let a key that `dataclasses.replace` has just set win over those that it excludes.

    `replace` hands a section's `_previous` on to its copy, which can thus tell what was changed. To change
    keys without this rule, pass `_previous=None`.
    """
    sets = [names for owner, names in EXCLUSIVE_KEYS if owner == section]
    for names in sets:
        changed = [name for name in names if previous and getattr(config, name) not in (None, previous[name])]
        for name in names[1:]:
            if changed and name not in changed:
                object.__setattr__(config, name, None)
    object.__setattr__(config, "_previous", {name: getattr(config, name) for names in sets for name in names})


@dataclass(frozen=True)
class RampStep:
    """One change of the global batch."""

    step: Steps
    """The first step that has this batch."""
    rows: RowCount
    """The rows of the global batch from that step on."""


@dataclass(frozen=True)
class TrainConfig:
    """The length of a run, its batches, and what it does with each gradient."""

    steps: Steps = 200
    """The last step of the run. Under `train.epochs` or `train.tokens`, the run fills it in as it starts."""
    seq_len: Length = 256
    """The tokens in a row: the sequence length, or context length."""
    global_batch: RowCount = 16
    """The rows of one step, over all ranks. It does not change with the mesh."""
    micro_batch: Count | None = None
    """The most rows that a rank computes at a time; the rest of its share follows by gradient accumulation.
    Unset, it is as many rows as hold 8,192 tokens on a GPU and 2,048 on a CPU."""
    stop_at: Count | None = None
    """A step after which the run saves and stops, on the schedule of its full length."""
    clip: NonNegative | None = 1.0
    """The gradient is clipped to this norm. With 0 or null it is not clipped."""
    compile: bool | Literal["auto"] = "auto"
    """Whether `torch.compile` compiles each block. `auto` does so on a GPU where the compiler works."""
    init_from: str | None = None
    """A run or a checkpoint whose model, tokenizer and chat template start this new run, with a fresh
    optimizer and schedule."""
    freeze: list[str] = field(default_factory=list)
    """Globs over the names of parameters that do not train."""
    max_skipped: Count = 10
    """So many steps in a row with a loss or gradient that is not finite end the run."""
    epochs: Annotated[float, Gt(0), Le(10**9)] | None = None
    """The run's length in passes over the training rows, in place of `train.steps`."""
    tokens: Steps | None = None
    """The run's length in tokens, padding included, in place of `train.steps`."""
    skip_steps: list[Steps] = field(default_factory=list)
    """Steps whose batches are consumed and not trained on."""
    skip_norm_ratio: Annotated[float, Gt(1), Le(10**9)] | None = None
    """A step is skipped if its gradient's norm is above this many times the median of the recent ones."""
    batch_ramp: list[RampStep] = field(default_factory=list)
    """Changes of the global batch within the run, as in `[{step: 100, rows: 32}]`. Before the first of
    them it is `train.global_batch`."""
    new_phase: bool = False
    """Lets a resume change the data, the batch, the row length or the RoPE scaling. The weights, the
    optimizer and the step go on."""
    min_epoch_steps: Count | None = None
    """In place of `train.global_batch`: the batch is 16 sequences, or as many fewer as it takes for an epoch
    to have this many steps. If one is too many, `data.packing=auto` leaves the examples unpacked."""

    _previous: InitVar[dict[str, Any] | None] = None

    @property
    def length_key(self) -> str:
        """The name of the key that decides the run's length."""
        if self.epochs:
            return "epochs"
        if self.tokens:
            return "tokens"
        return "steps"

    @property
    def largest_batch(self) -> int:
        return max(rows for _, _, rows in self._stretches(0))

    def batch_at(self, step: int) -> int:
        """The rows of that step."""
        return self.rows_between(step - 1, step)

    def rows_between(self, start: int, end: int) -> int:
        """Of the steps after `start`, up to and including `end`."""
        return sum(max(min(last, end) - first, 0) * rows for first, last, rows in self._stretches(start))

    def step_reaching(self, wanted: int, start: int = 0) -> int:
        """The first step by whose end the steps after `start` have had `wanted` rows."""
        for first, last, rows in self._stretches(start):
            if wanted <= (last - first) * rows:
                break
            wanted -= (last - first) * rows
        return first - (-wanted // rows)

    def _stretches(self, start: int) -> Iterator[tuple[int, int, int]]:
        """For each batch size after `start`: the step before its first, its last step, and its rows."""
        changes = [(0, self.global_batch), *((entry.step - 1, entry.rows) for entry in self.batch_ramp)]
        for (first, rows), (last, _) in pairwise([*changes, (10**30, 0)]):
            if last > max(first, start):
                yield max(first, start), last, rows

    def __post_init__(self, _previous: dict[str, Any] | None) -> None:
        settle_replacement(self, "train", _previous)
        if self.epochs and self.tokens:
            raise UsageError("train.epochs and train.tokens both give the run's length; set one to null.")
        for earlier, later in pairwise(self.batch_ramp):
            if later.step <= earlier.step:
                raise UsageError(
                    f"train.batch_ramp has step {later.step} after step {earlier.step}; "
                    "list each step once, in rising order."
                )
        if (tokens := self.largest_batch * self.seq_len) > MAX_STEP_TOKENS:
            batch = f"train.global_batch={self.global_batch}"
            if self.largest_batch != self.global_batch:
                batch = f"train.batch_ramp's {self.largest_batch}"
            raise UsageError(
                f"{batch} rows of train.seq_len={self.seq_len} are {tokens:,} "
                f"tokens a step, and the limit is {MAX_STEP_TOKENS:,}. Lower one; the batch counts rows."
            )
