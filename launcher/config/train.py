"""The `train` and `schedule` keys, and the rule for keys that exclude each other."""

import math
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, Literal

from annotated_types import Gt, Le

from launcher.common.errors import UsageError
from launcher.config.types import (
    MAX_STEP_TOKENS,
    Count,
    Fraction,
    Length,
    NonNegative,
    RowCount,
    Steps,
    StepsOrZero,
)

# Sets of keys, by section, that say one thing in different ways. The last layer to set one of them decides.
# The first key of a set always has a value, and any other that is set takes its place.
EXCLUSIVE_KEYS = [
    ("train", ("steps", "epochs", "tokens")),
    ("train", ("global_batch", "min_epoch_steps")),
    ("schedule", ("decay_fraction", "decay_steps")),
]


def reset_excluded_keys(config: Any, section: str, previous: dict[str, Any] | None) -> None:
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
    """One change of the global batch size."""

    step: Steps
    """The first step with this batch size."""
    rows: RowCount
    """The global batch size from that step on, in sequences."""


@dataclass(frozen=True)
class TrainConfig:
    """The length of a run, its batch sizes, and the handling of gradients."""

    steps: Steps = 200
    """The last step of the run. With `train.epochs` or `train.tokens`, the run fills it in at launch."""
    seq_len: Length = 256
    """The sequence length, or context length, in tokens."""
    global_batch: RowCount = 16
    """The global batch size: the number of sequences in one step, over all ranks. It does not change with the
    mesh."""
    micro_batch: Count | None = None
    """The maximum number of sequences that a rank computes at a time. The rest of its share follows by
    gradient accumulation. With null, it is as many as hold 8,192 tokens on a GPU and 2,048 on a CPU."""
    stop_at: Count | None = None
    """A step after which the run saves and stops. The learning rate keeps the schedule of the full run."""
    clip: NonNegative | None = 1.0
    """The gradient is clipped to this norm. With 0 or null it is not clipped."""
    compile: bool | Literal["auto"] = "auto"
    """Whether `torch.compile` compiles each block. `auto` does so on a GPU where the compiler works."""
    init_from: str | None = None
    """A run or a checkpoint from which this new run takes its model, tokenizer and chat template. The
    optimizer and the schedule start afresh."""
    freeze: list[str] = field(default_factory=list)
    """Globs over the names of parameters that do not train."""
    max_skipped: Count = 10
    """The run ends after this many consecutive steps whose loss or gradient is not finite."""
    epochs: Annotated[float, Gt(0), Le(10**9)] | None = None
    """The run's length in epochs, or passes over the training data, in place of `train.steps`."""
    tokens: Steps | None = None
    """The run's length in tokens, padding included, in place of `train.steps`."""
    skip_steps: list[Steps] = field(default_factory=list)
    """Steps whose batches are consumed and not trained on."""
    skip_norm_ratio: Annotated[float, Gt(1), Le(10**9)] | None = None
    """A step is skipped if its gradient norm is above this many times the median of the recent ones."""
    batch_ramp: list[RampStep] = field(default_factory=list)
    """Changes of the global batch size during the run, as in `[{step: 100, rows: 32}]`. Before the first of
    them it is `train.global_batch`."""
    new_phase: bool = False
    """Whether a resume may change the data, the batch size, the sequence length or the RoPE scaling. The
    weights, the optimizer state and the step count are kept."""
    min_epoch_steps: Count | None = None
    """The minimum number of steps in an epoch, in place of `train.global_batch`. The batch size is 16
    sequences, or as many fewer as that takes. If even one is too many, `data.packing=auto` leaves the
    examples unpacked."""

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
        return max(rows for _, _, rows in self._batch_intervals(0))

    def batch_at(self, step: int) -> int:
        """Return the global batch size of a step."""
        return self.rows_between(step - 1, step)

    def rows_between(self, start: int, end: int) -> int:
        """Return the number of sequences in the steps after `start`, up to and including `end`."""
        return sum(
            max(min(last, end) - first, 0) * rows for first, last, rows in self._batch_intervals(start)
        )

    def step_reaching(self, wanted: int, start: int = 0) -> int:
        """Return the first step by whose end the steps after `start` have had `wanted` sequences."""
        for first, last, rows in self._batch_intervals(start):
            if wanted <= (last - first) * rows:
                break
            wanted -= (last - first) * rows
        return first + (wanted + rows - 1) // rows  # in integers, since steps may exceed a float's precision

    def _batch_intervals(self, start: int) -> Iterator[tuple[int, int, int]]:
        """Yield (step before the first, last step, batch size) for each batch size after step `start`."""
        changes = [(0, self.global_batch), *((entry.step - 1, entry.rows) for entry in self.batch_ramp)]
        for (first, rows), (last, _) in pairwise([*changes, (10**30, 0)]):
            if last > max(first, start):
                yield max(first, start), last, rows

    def __post_init__(self, _previous: dict[str, Any] | None) -> None:
        reset_excluded_keys(self, "train", _previous)
        if self.epochs and self.tokens:
            raise UsageError("train.epochs and train.tokens both give the run's length; set one to null.")
        for earlier, later in pairwise(self.batch_ramp):
            if later.step <= earlier.step:
                raise UsageError(
                    f"train.batch_ramp has step {later.step} after step {earlier.step}; "
                    "list each step once, in rising order."
                )
        tokens = self.largest_batch * self.seq_len
        if tokens > MAX_STEP_TOKENS:
            batch = f"train.global_batch={self.global_batch}"
            if self.largest_batch != self.global_batch:
                batch = f"train.batch_ramp's {self.largest_batch}"
            raise UsageError(
                f"{batch} sequences of train.seq_len={self.seq_len} are {tokens:,} "
                f"tokens a step, and the limit is {MAX_STEP_TOKENS:,}. Lower one; the batch counts sequences."
            )


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    """The learning rate schedule after the warmup. `cosine` and `linear` decay until the last step. `wsd`
    (warmup-stable-decay) holds the peak and then decays linearly. `constant` holds the peak."""
    warmup: StepsOrZero | Fraction = 20
    """The number of steps of linear warmup. A value below 1 is a fraction of the run, rounded up to a
    step."""
    final_ratio: Fraction = 0.1
    """The learning rate of the last step, as a fraction of `optim.lr`. `constant` ignores it."""
    decay_fraction: Fraction = 0.2
    """The fraction of the run over which `wsd` decays."""
    rewarmup: StepsOrZero = 0
    """If a resume raises the learning rate, the number of steps over which it warms up to the new schedule.
    With 0, it warms up only if the run is made longer, for about as long as its first warmup took."""
    decay_steps: Steps | None = None
    """The number of steps over which `wsd` decays, in place of `schedule.decay_fraction`."""

    _previous: InitVar[dict[str, Any] | None] = None

    def __post_init__(self, _previous: dict[str, Any] | None) -> None:
        reset_excluded_keys(self, "schedule", _previous)
        if self.decay_steps and self.name != "wsd":
            raise UsageError(
                f"schedule.decay_steps has no effect with schedule={self.name}; "
                "set schedule=wsd, or schedule.decay_steps=null."
            )

    def warmup_steps(self, steps: int) -> int:
        if self.warmup < 1:
            return math.ceil(Decimal(str(self.warmup)) * steps)  # in floats, 0.07 of 100 is above 7
        return int(self.warmup)

    def decay_start(self, steps: int) -> int:
        """Return the last step before the learning rate decays, in a run of `steps`."""
        warmup = self.warmup_steps(steps)
        if self.name != "wsd":
            return warmup
        return max(warmup, steps - (self.decay_steps or round(steps * self.decay_fraction)))

    def last_stable_step(self, steps: int) -> int | None:
        """Under wsd, return the step whose checkpoint is kept, so that a longer run can resume from it."""
        if self.name == "wsd":
            return self.decay_start(steps)
        return None

    def default_rewarmup(self, steps: int) -> int:
        """Return how many steps the learning rate warms up again when a run is extended after `steps`.

        It is the length of the first warmup, raised to 10 steps and then capped at half of `steps` (or 2).
        """
        return min(max(self.warmup_steps(steps), 10), max(steps // 2, 2))
