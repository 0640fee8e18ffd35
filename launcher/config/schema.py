"""Every key of a run, with its type and default. Checks that need one group alone sit with that group."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal

from launcher.config.data import DataConfig
from launcher.config.mesh import MeshConfig
from launcher.config.model import LoraConfig, ModelConfig
from launcher.config.plan import PlanConfig, VerifyConfig
from launcher.config.step import CallbackConfig, ObjectiveConfig, OptimConfig
from launcher.config.sweep import SweepConfig
from launcher.config.types import Count, Fraction, Natural, NonNegative, Positive
from launcher.errors import UsageError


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
    warmup: Natural = 20
    final_ratio: Fraction = 0.1  # the last step's learning rate over the peak
    decay_fraction: Fraction = 0.2  # the share of the steps over which wsd decays


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["none", "wandb", "tensorboard"] = "none"
    project: str = "meshlaunch"
    entity: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = None  # None: a new folder under runs/
    nproc: Count | None = None  # None: the ranks of torchrun, or one
    device: Literal["auto", "cpu", "cuda"] = "auto"
    time_limit: Positive | None = None  # seconds after which the run saves and stops
    timeout: Positive = 600  # seconds that a rank may go without progress
    trust_code: bool = False  # consent to import what a stored config names


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 200
    seq_len: Count = 256
    global_batch: Count = 16
    micro_batch: Count | None = None  # None: as many rows as hold 8,192 tokens on a GPU, 2,048 on a CPU
    stop_at: Count | None = None
    clip: NonNegative | None = 1.0  # 0 or None: no clipping
    compile: bool | Literal["auto"] = "auto"  # auto: on a GPU, where the compiler works
    init_from: str | None = None  # a run or checkpoint whose weights start this new run
    freeze: list[str] = field(default_factory=list)  # globs over the names of parameters that do not train
    max_skipped: Count = 10  # steps in a row with a non-finite loss or gradient that end the run


@dataclass(frozen=True)
class LogConfig:
    every: Count = 10
    sample: Natural = 0  # tokens of text to generate when the run completes


@dataclass(frozen=True)
class EvalConfig:
    every: Natural = 0  # 0: only at the end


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
        if self.precision.fp8 and self.precision.param_dtype not in ("auto", "bf16"):
            raise UsageError("precision.fp8 computes around bf16 weights; set precision.param_dtype=bf16.")
        if self.lora.rank and (self.mesh.tp != 1 or self.mesh.pp != 1 or self.precision.fp8):
            raise UsageError("LoRA does not combine with mesh.tp, mesh.pp or fp8; use FSDP, HSDP or CP.")
        if self.log.sample and self.checkpointing.mode == "none":
            raise UsageError(
                "log.sample draws from the last checkpoint; set it to 0, or checkpointing=async."
            )
        if self.logger.name == "tensorboard" and find_spec("tensorboard") is None:
            raise UsageError(
                "logger=tensorboard needs its package; install it with `pip install tensorboard`."
            )
