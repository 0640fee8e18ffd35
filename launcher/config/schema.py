"""Every key of a run, with its type and default. Checks that need one group alone sit with that group."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from launcher.config.data import DataConfig
from launcher.config.mesh import MeshConfig
from launcher.config.model import LoraConfig, ModelConfig, MoeConfig
from launcher.config.plan import PlanConfig, VerifyConfig
from launcher.config.step import CallbackConfig, ObjectiveConfig, OptimConfig
from launcher.config.sweep import SweepConfig
from launcher.config.types import (
    MAX_FFN_WIDTH,
    MAX_LAYERS,
    MAX_STEP_TOKENS,
    MAX_VOCAB,
    MAX_WIDTH,
    Count,
    Fraction,
    Length,
    Natural,
    NonNegative,
    Positive,
    Processes,
    RowCount,
    Seconds,
    Steps,
    StepsOrZero,
)
from launcher.errors import UsageError

# The sizes in a config.json, by the names that most families give them.
_OVERRIDE_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), MAX_LAYERS),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "head_dim"), MAX_WIDTH),
    "intermediate_size": MAX_FFN_WIDTH,
    "vocab_size": MAX_VOCAB,
}


@dataclass(frozen=True)
class PrecisionConfig:
    """Master weights and optimizer state are always fp32; these are the dtypes of compute and reduction."""

    param_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    fp8: bool = False


@dataclass(frozen=True)
class OffloadConfig:
    parameters: bool = False  # with their gradients and optimizer state
    activations: bool = False


@dataclass(frozen=True)
class RecomputeConfig:
    mode: Literal["none", "selective", "full"] = "none"


@dataclass(frozen=True)
class CheckpointingConfig:
    mode: Literal["async", "sync", "none"] = "async"
    every: Natural = 500  # 0: only at the end
    keep: Natural = 3  # 0: all
    milestone: Natural = 0  # checkpoints at multiples of this step are never removed
    keep_best: bool | Natural = 0  # so many checkpoints with the lowest held-out loss are kept too


@dataclass(frozen=True)
class FsdpConfig:
    wrap: str = "block"  # block, root, size, or class names joined by commas
    wrap_min_params: Count = 10_000_000  # for wrap=size
    shard_dim: str = "first"  # first, largest, or the dotted name of a shard_placement_fn
    reshard_after_forward: bool | Count | Literal["auto"] = "auto"
    accumulate: Literal["auto", "whole", "sharded"] = "auto"  # the gradients between micro-batches
    forward_prefetch: Natural = 1
    backward_prefetch: Natural = 1


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    warmup: StepsOrZero | Fraction = 20  # steps, or below 1 a share of the run
    final_ratio: Fraction = 0.1  # the last step's learning rate over the peak
    decay_fraction: Fraction = 0.2  # the share of the steps over which wsd decays
    rewarmup: StepsOrZero = 0  # steps over which a resume climbs to a higher rate
    decay_steps: Steps | None = None  # in place of decay_fraction

    def __post_init__(self) -> None:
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
        """The last step before the rate falls, in a run of `steps`."""
        warmup = self.warmup_steps(steps)
        if self.name != "wsd":
            return warmup
        return max(warmup, steps - (self.decay_steps or round(steps * self.decay_fraction)))

    def last_stable_step(self, steps: int) -> int | None:
        """Under wsd, the step whose checkpoint is saved and kept: a longer run goes on from there."""
        if self.name == "wsd":
            return self.decay_start(steps)
        return None

    def advised_rewarmup(self, steps: int) -> int:
        """After `steps`: as long as the first warm-up, within reason."""
        return min(max(self.warmup_steps(steps), 10), max(steps // 2, 2))


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["none", "wandb", "tensorboard"] = "none"
    project: str = "meshlaunch"
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None  # None: that of the run's folder
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = None  # None: a new folder under runs/
    nproc: Processes | None = None  # None: the ranks of torchrun, or one
    device: Literal["auto", "cpu", "cuda"] = "auto"
    time_limit: Positive | None = None  # seconds after which the run saves and stops
    timeout: Seconds = 600  # seconds that a rank may go without progress
    trust_code: bool = False  # consent to import what a stored config names
    rewind: Natural = 0  # another number makes a resume from the same checkpoint rewind once more
    from_env: list[str] = field(default_factory=list)  # KEY=VARIABLE for each text that must not be stored


@dataclass(frozen=True)
class TrainConfig:
    steps: Steps = 200  # under `epochs` or `tokens`, a run fills it in as it starts
    seq_len: Length = 256
    global_batch: RowCount = 16
    micro_batch: Count | None = None  # None: as many rows as hold 8,192 tokens on a GPU, 2,048 on a CPU
    stop_at: Count | None = None
    clip: NonNegative | None = 1.0  # 0 or None: no clipping
    compile: bool | Literal["auto"] = "auto"  # auto: on a GPU, where the compiler works
    init_from: str | None = None  # a run or checkpoint whose weights start this new run
    freeze: list[str] = field(default_factory=list)  # globs over the names of parameters that do not train
    max_skipped: Count = 10  # steps in a row with a non-finite loss or gradient that end the run
    epochs: Annotated[float, Gt(0), Le(10**9)] | None = None  # in place of `steps`, as is the next
    tokens: Steps | None = None  # padding included
    skip_steps: list[Steps] = field(default_factory=list)  # their batches are consumed and not trained on
    # A step is skipped if its gradient's norm is above this many times the median of the recent ones.
    skip_norm_ratio: Annotated[float, Gt(1), Le(10**9)] | None = None

    @property
    def length_key(self) -> str:
        """The name of the key that decides the run's length."""
        if self.epochs:
            return "epochs"
        if self.tokens:
            return "tokens"
        return "steps"

    def __post_init__(self) -> None:
        if self.epochs and self.tokens:
            raise UsageError("train.epochs and train.tokens both give the run's length; set one to null.")
        if (tokens := self.global_batch * self.seq_len) > MAX_STEP_TOKENS:
            raise UsageError(
                f"train.global_batch={self.global_batch} rows of train.seq_len={self.seq_len} are {tokens:,} "
                f"tokens a step, and the limit is {MAX_STEP_TOKENS:,}. Lower one; the batch counts rows."
            )


@dataclass(frozen=True)
class LogConfig:
    every: Count = 10
    sample: Annotated[int, Ge(0), Le(2**20)] = 0  # tokens of text to generate when the run completes


@dataclass(frozen=True)
class EvalConfig:
    every: Natural = 0  # 0: only at the end
    patience: Count | None = None  # evaluations in a row without a new best that end the run

    def __post_init__(self) -> None:
        if self.patience and not self.every:
            raise UsageError("eval.patience counts evaluations; add eval.every=100, for example.")


@dataclass(frozen=True)
class ProfileConfig:
    start: Count | None = None  # the first step to trace
    steps: Count = 3
    memory: bool = False

    def __post_init__(self) -> None:
        if self.memory and not self.start:
            raise UsageError("profile.memory needs a step to begin at; add profile.start=3, for example.")


@dataclass(frozen=True)
class Config:
    seed: Natural = 0
    resume: str = "auto"  # auto, never, or a path
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    moe: MoeConfig = field(default_factory=MoeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    recompute: RecomputeConfig = field(default_factory=RecomputeConfig)
    checkpointing: CheckpointingConfig = field(default_factory=CheckpointingConfig)
    run: RunConfig = field(default_factory=RunConfig)
    log: LogConfig = field(default_factory=LogConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    callbacks: list[str | CallbackConfig] = field(default_factory=list)
    vars: dict[str, Any] = field(default_factory=dict)  # the user's own keys, for interpolations
    sweep: SweepConfig = field(default_factory=SweepConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)

    def __post_init__(self) -> None:
        _check_overrides(self.model.overrides, "model.overrides")
        if self.train.epochs and self.data.streaming:
            raise UsageError(
                "train.epochs needs the size of the data, and that of a stream is not known ahead. "
                "Set train.steps or train.tokens, or data.streaming=false."
            )
        self.objective.check_data(self.data)
        if self.precision.fp8 and self.precision.param_dtype not in ("auto", "bf16"):
            raise UsageError("precision.fp8 computes around bf16 weights; set precision.param_dtype=bf16.")
        if self.lora.rank and (self.mesh.tp != 1 or self.mesh.pp != 1 or self.precision.fp8):
            raise UsageError("LoRA does not combine with mesh.tp, mesh.pp or fp8; use FSDP, HSDP or CP.")
        if self.checkpointing.keep_best and self.checkpointing.mode == "none":
            raise UsageError("checkpointing.keep_best needs checkpoints; set checkpointing=async.")
        if self.log.sample and self.checkpointing.mode == "none":
            raise UsageError(
                "log.sample draws from the last checkpoint; set it to 0, or checkpointing=async."
            )
        if self.logger.name == "tensorboard" and find_spec("tensorboard") is None:
            raise UsageError(
                "logger=tensorboard needs its package; install it with `pip install tensorboard`."
            )


def _check_overrides(overrides: dict[str, Any], prefix: str) -> None:
    for name, value in overrides.items():
        if isinstance(value, dict):
            _check_overrides(value, f"{prefix}.{name}")
        elif isinstance(value, int | float) and value > _OVERRIDE_LIMITS.get(name, value):
            raise UsageError(f"{prefix}.{name}={value} is over the limit of {_OVERRIDE_LIMITS[name]:,}.")
