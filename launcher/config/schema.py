"""`Config`: every key of a run, with its type, default and meaning, and the checks that span groups.

The larger groups have modules of their own. The string under a field is its meaning in docs/keys.md and in
`--help`.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from launcher.common.errors import Unfinished, UsageError
from launcher.config.commands import EvalConfig, PlanConfig, SweepConfig, VerifyConfig
from launcher.config.data import DataConfig
from launcher.config.mesh import MeshConfig
from launcher.config.model import LoraConfig, ModelConfig, MoeConfig, TeacherConfig
from launcher.config.rollout import RolloutConfig
from launcher.config.step import CallbackConfig, ObjectiveConfig, OptimConfig
from launcher.config.train import ScheduleConfig, TrainConfig
from launcher.config.types import (
    MAX_FFN_WIDTH,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    Count,
    Natural,
    NonNegative,
    Positive,
    Processes,
    Seconds,
)

# The sizes in a config.json, by the names that most families give them.
_OVERRIDE_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), MAX_LAYERS),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "head_dim"), MAX_WIDTH),
    "intermediate_size": MAX_FFN_WIDTH,
    "vocab_size": MAX_VOCAB,
}
_WIDTH_OF_8B = 4096
_OBJECTIVE_FACTORS = {"dpo": 1 / 20, "grpo": 1 / 10}  # of the learning rate
# For each method: the value for an 8B model, the power of the hidden size that it falls with, and a cap.
_LEARNING_RATES = {
    "training from scratch": (3e-4, 1.0, 3e-3),
    "full fine-tuning": (1e-5, 1.2, 1e-4),
    "LoRA": (2e-4, 1.0, 1e-3),
}


@dataclass(frozen=True)
class PrecisionConfig:
    param_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of the forward and backward passes (mixed precision). `auto` is bf16 on a GPU that has it,
    and otherwise fp32. `fp16` adds dynamic loss scaling."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which the ranks sum their gradients."""
    fp8: bool = False
    """Whether the matmuls of the blocks' linear layers are in fp8 (float8), through torchao. The rest
    computes in bf16."""


@dataclass(frozen=True)
class OffloadConfig:
    parameters: bool = False
    """Whether weights, gradients and optimizer state live in host memory, as in ZeRO-Offload. The host then
    does the update."""
    activations: bool = False
    """Whether the activations that the backward pass needs are kept in host memory."""


@dataclass(frozen=True)
class RecomputeConfig:
    mode: Literal["none", "selective", "full"] = "none"
    """How much activation checkpointing (gradient checkpointing) is done. `selective` keeps the outputs of
    attention and of the narrow matmuls, and recomputes the rest. `full` keeps only each block's input."""


@dataclass(frozen=True)
class CheckpointingConfig:
    mode: Literal["async", "sync", "none"] = "async"
    """How a checkpoint is written. `async` copies the state to the host and writes it while training
    continues, `sync` waits for the write, and `none` saves nothing, not even on a stop."""
    every: Natural = 500
    """The number of steps between saves, or 0 for no saves by step count. The run saves at its last step and
    on a stop in either case."""
    keep: Natural = 3
    """How many of the latest checkpoints are kept. 0 keeps all."""
    milestone: Natural = 0
    """Checkpoints at multiples of this step are never removed. 0 turns that off."""
    keep_best: bool | Natural | None = None
    """How many checkpoints with the lowest validation loss are saved and kept as well. `true` means 1, and so
    does null if the run has validation data."""
    every_minutes: NonNegative = 30
    """The run also saves after the first step that ends this many minutes after its last save. 0 turns that
    off."""

    @property
    def best_count(self) -> int:
        return 1 if self.keep_best is None else int(self.keep_best)


@dataclass(frozen=True)
class FsdpConfig:
    wrap: str = "block"
    """The wrapping policy, which decides what FSDP gathers as one unit. It is `block` for each block, `root`
    for the whole model, `size` to go by `fsdp.wrap_min_params`, or class names joined by commas."""
    wrap_min_params: Count = 10_000_000
    """Under `fsdp.wrap=size`, the fewest parameters that make a module a unit."""
    shard_dim: str = "first"
    """The dimension along which a weight is sharded. It is `first`, `largest`, or the `module.function` of a
    `shard_placement_fn`."""
    reshard_after_forward: bool | Count | Literal["auto"] = "auto"
    """Whether a unit's gathered weights are freed after the forward pass. `true` frees them as ZeRO-3 does,
    `false` keeps them for the whole step as ZeRO-2 does, and a number shards them over that many ranks.
    `auto` keeps them in a pipeline, and where they take little of the device's memory."""
    accumulate: Literal["auto", "whole", "sharded"] = "auto"
    """How gradients are held during gradient accumulation. `whole` keeps them unsharded and reduces once a
    step, like `no_sync`. `sharded` reduce-scatters after each micro-batch, which takes less memory. `auto` is
    `whole` where that takes little of the device's memory."""
    forward_prefetch: Natural = 1
    """How many units are gathered ahead in the forward pass."""
    backward_prefetch: Natural = 1
    """How many units are gathered ahead in the backward pass."""


@dataclass(frozen=True)
class LoggerConfig:
    name: (
        Literal["none", "wandb", "tensorboard", "mlflow"] | list[Literal["wandb", "tensorboard", "mlflow"]]
    ) = "none"
    """The experiment tracker that gets the records of `metrics.jsonl`, which is always written. A list, as in
    `logger=[wandb,mlflow]`, turns on several. MLflow's server is the one in `MLFLOW_TRACKING_URI`."""
    project: str = "meshlaunch"
    """The wandb project, and the MLflow experiment. If it is left at its default, `WANDB_PROJECT` and
    `MLFLOW_EXPERIMENT_NAME` set them."""
    entity: str | None = None
    """The wandb user or team. With null, `WANDB_ENTITY` sets it."""
    group: str | None = None
    """The wandb group, which MLflow gets as a tag. With null, `WANDB_RUN_GROUP` sets it, and a sweep names it
    after its folder."""
    run_name: str | None = None
    """The run's name in wandb and MLflow. With null, it is `WANDB_NAME` or else the name of the run's
    folder."""
    tags: list[str] = field(default_factory=list)
    """The run's tags in wandb and MLflow. With none, `WANDB_TAGS` sets them."""

    @property
    def names(self) -> list[str]:
        listed = [self.name] if isinstance(self.name, str) else self.name
        return [name for name in dict.fromkeys(listed) if name != "none"]


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = None
    """The output directory for checkpoints, metrics and the log, as a path or an fsspec URL. With null, a new
    folder is made under `runs/`, or under `sweeps/` for a sweep."""
    nproc: Processes | None = None
    """The number of ranks (processes) to start on this machine. With null, the ranks are those of torchrun or
    srun, or there is one."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device to compute on. `auto` takes GPUs if torch can use them, and warns if the machine has
    one that it cannot use."""
    time_limit: Positive | None = None
    """The number of seconds after which the run saves and exits with status 75."""
    timeout: Seconds = 600
    """The number of seconds without progress on any rank after which the job counts as hung, and is ended."""
    trust_code: bool = False
    """Whether a stored config may import the code that it names, and read environment variables whose values
    have changed."""
    rewind: Natural = 0
    """A command that resumes from an older checkpoint rewinds to it only once, and a repeat resumes from the
    latest. Another number here makes it rewind again."""
    from_env: list[str] = field(default_factory=list)
    """A run fills this in with `KEY=VARIABLE` for each text that came from the environment, and so is not
    stored."""
    recipe: str | None = None
    """A run fills this in with the name of its recipe, so that a repeated command keeps the keys that the
    first one overrode."""


@dataclass(frozen=True)
class LogConfig:
    every: Count = 10
    """The number of steps between records of metrics. The first and the last step are always logged."""
    sample: Annotated[int, Ge(0), Le(2**20)] = 0
    """The number of tokens of text to generate and print when the run completes."""
    layers: Natural = 0
    """The number of steps between records of each layer's gradient norm, update-to-weight ratio and
    activation RMS, in `layers.jsonl`. 0 turns that off."""


@dataclass(frozen=True)
class ProfileConfig:
    start: Count | None = None
    """The first step that `torch.profiler` traces, into the run's `profile/` folder. With null, nothing is
    traced."""
    steps: Count = 3
    """The number of steps to trace."""
    memory: bool = False
    """Whether the trace records allocations too. On a GPU, a snapshot for PyTorch's memory viewer is also
    written."""

    def __post_init__(self) -> None:
        if self.memory and not self.start:
            raise UsageError("profile.memory needs a step to begin at; add profile.start=3, for example.")


@dataclass(frozen=True)
class Config:
    """The settings of a run, with a field for each group of keys."""

    seed: Natural = 0
    """The random seed of the initial weights, the data order and dropout."""
    resume: str = "auto"
    """Where the run resumes from. `auto` takes the latest checkpoint in `run.dir`, if there is one. `never`
    starts afresh. The path of a run or a checkpoint resumes from there, with the config stored in it."""
    model: ModelConfig = field(default_factory=ModelConfig)
    """These keys choose the model. The sizes, from `model.dim` on, are those of the built-in decoder, which
    takes any that are null from `model.path` if that is set."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    """These keys train low-rank adapters (LoRA, through peft) in place of the model's weights."""
    moe: MoeConfig = field(default_factory=MoeConfig)
    """These keys balance the load on the experts of a mixture of experts (MoE)."""
    data: DataConfig = field(default_factory=DataConfig)
    """These keys choose the training and validation data, and how they become sequences of tokens."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """These keys set the length of the run, its batch sizes and what a step does."""
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    """These keys choose the loss that a step minimises."""
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    """Under `objective=grpo` or `objective.on_policy`, these keys say how the completions are sampled and how
    many are kept."""
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    """Under `objective=distill`, these keys choose the frozen model that the student learns from."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    """These keys choose the optimizer and its settings."""
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    """These keys set the learning rate schedule."""
    mesh: MeshConfig = field(default_factory=MeshConfig)
    """These keys split the work among the ranks. The product of all degrees but `mesh.ep` is the number of
    ranks. A number is kept or refused, and the `auto` degrees share the ranks that are left."""
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    """These keys trade FSDP's memory use against its communication."""
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    """These keys choose the dtypes of compute. Master weights and optimizer state are always fp32."""
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    """These keys move tensors from a GPU to host memory (CPU offload). On a CPU they save nothing."""
    recompute: RecomputeConfig = field(default_factory=RecomputeConfig)
    """Activation checkpointing saves memory by computing activations again in the backward pass."""
    checkpointing: CheckpointingConfig = field(default_factory=CheckpointingConfig)
    """These keys say when the run is saved, and which checkpoints are kept."""
    run: RunConfig = field(default_factory=RunConfig)
    """These keys say where the run computes and is stored, and when it must stop."""
    log: LogConfig = field(default_factory=LogConfig)
    """These keys say how much the run prints and records."""
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    """These keys send the metrics to wandb, TensorBoard or MLflow too."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """These keys say when and on what the model is evaluated."""
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    """These keys record a trace of a few steps on each rank."""
    callbacks: list[str | CallbackConfig] = field(default_factory=list)
    """Your own code to call during training. Each entry is `file.py:Name`, `module.Name`, or a mapping with
    the keys below."""
    vars: dict[str, Any] = field(default_factory=dict)
    """Any keys of your own, such as `vars.width=256`. They matter only where another key refers to them, as
    in `${vars.width}`."""
    sweep: SweepConfig = field(default_factory=SweepConfig)
    """These keys apply to a sweep, which `-m` starts."""
    plan: PlanConfig = field(default_factory=PlanConfig)
    """These keys describe a cluster to the `plan` command."""
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    """These keys apply to the `verify` command."""

    def __post_init__(self) -> None:
        _check_overrides(self.model.overrides, "model.overrides")
        if self.train.epochs and self.data.streaming:
            raise UsageError(
                "train.epochs needs the size of the data, and that of a stream is not known ahead. "
                "Set train.steps or train.tokens, or data.streaming=false."
            )
        self.objective.check_data(self.data)
        _check_rollouts(self)
        if self.precision.fp8 and self.precision.param_dtype not in ("auto", "bf16"):
            raise UsageError("precision.fp8 computes around bf16 weights; set precision.param_dtype=bf16.")
        _check_teacher(self)
        unsplit = (1, "auto") if self.mesh.planned else (1,)  # the planner leaves out what would be refused
        if self.objective.samples_rollouts and self.mesh.pp not in unsplit:
            raise UsageError(
                f"{self.objective.sampling_key} does not combine with mesh.pp: each sampled token would pass "
                "through the stages in turn, with all but one idle. Use FSDP, HSDP, CP, TP or EP."
            )
        if self.lora.rank and self.precision.fp8:
            raise UsageError("LoRA does not combine with fp8; use precision=bf16.")
        if self.quantized_key and self.mesh.tp not in unsplit:
            raise UsageError(
                f"{self.quantized_key} does not combine with mesh.tp, which would cut through the blocks of "
                "4-bit values. Use FSDP, HSDP, CP, EP or a pipeline."
            )
        if self.checkpointing.keep_best and self.checkpointing.mode == "none":
            raise UsageError("checkpointing.keep_best needs checkpoints; set checkpointing=async.")
        if self.log.sample and self.checkpointing.mode == "none":
            raise UsageError(
                "log.sample draws from the last checkpoint; set it to 0, or checkpointing=async."
            )

    @property
    def quantized_key(self) -> str | None:
        """The key by which some weights are held in 4 bits, if any is set."""
        if self.lora.quantize:
            return "lora.quantize"
        return "teacher.quantize" if self.teacher.quantize else None


def _check_teacher(config: Config) -> None:
    if config.objective.name == "distill":
        if not config.teacher.path:
            raise Unfinished(
                "objective=distill needs teacher.path: a hub name, a model's folder or a run.", "teacher.path"
            )
        return
    for key, default in vars(TeacherConfig()).items():
        if getattr(config.teacher, key) != default:
            unset = "null" if default is None else "false"
            raise UsageError(f"teacher.{key} is for objective=distill; add that, or set it to {unset}.")


def _check_rollouts(config: Config) -> None:
    rollout, train = config.rollout, config.train
    if not config.objective.samples_rollouts:
        for key, default in vars(RolloutConfig()).items():
            if getattr(rollout, key) != default:
                raise UsageError(
                    f"rollout.{key} is for objective=grpo or objective.on_policy; "
                    f"add one, or set it to {default}."
                )
        return
    if rollout.max_tokens >= train.seq_len:
        raise UsageError(
            f"rollout.max_tokens={rollout.max_tokens} leaves no room for a prompt in train.seq_len="
            f"{train.seq_len}; lower the first, or raise the second."
        )
    if train.tokens:
        raise UsageError(
            f"The number of tokens that {config.objective.sampling_key} will sample is not known ahead; "
            "set train.steps or train.epochs in place of train.tokens."
        )


def _check_overrides(overrides: dict[str, Any], prefix: str) -> None:
    for name, value in overrides.items():
        if isinstance(value, dict):
            _check_overrides(value, f"{prefix}.{name}")
        elif isinstance(value, int | float) and value > _OVERRIDE_LIMITS.get(name, value):
            raise UsageError(f"{prefix}.{name}={value} is over the limit of {_OVERRIDE_LIMITS[name]:,}.")


def default_learning_rate(config: Config, width: int) -> float:
    """Return the default peak learning rate for the training method and a hidden size of `width`.

    The rules pass through the usual values: at the hidden size of an 8B model, 3e-4 from scratch, 1e-5 for
    full fine-tuning, 2e-4 for LoRA, 5e-7 for DPO and 1e-6 for GRPO. Small models get at most what suits one
    of 135M parameters.
    """
    rate, power, cap = _LEARNING_RATES[_training_method(config)]
    rate = min(cap, rate * (_WIDTH_OF_8B / max(width, 1)) ** power)
    rate *= _OBJECTIVE_FACTORS.get(config.objective.name, 1)
    return float(f"{rate:.2g}")


def with_learning_rate(config: Config, width: int) -> Config:
    """Fill in `optim.lr` if it is unset."""
    if config.optim.lr is not None:
        return config
    return replace(config, optim=replace(config.optim, lr=default_learning_rate(config, width)))


def describe_learning_rate(config: Config, width: int) -> str:
    text = f"peak learning rate {config.optim.lr:g}"
    if config.optim.lr != default_learning_rate(config, width):
        return text
    method = _training_method(config)
    if config.objective.name in _OBJECTIVE_FACTORS:
        method = f"{config.objective.name.upper()} with {method}"
    return f"{text}, the default for {method} at a hidden size of {width:,}"


def _training_method(config: Config) -> str:
    if config.lora.rank:
        return "LoRA"
    if config.train.init_from or (config.model.path and config.model.pretrained):
        return "full fine-tuning"
    return "training from scratch"
