"""The `objective`, `optim` and `callbacks` keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from launcher.common.errors import Unfinished, UsageError
from launcher.config.data import DataConfig
from launcher.config.rollout import RewardConfig
from launcher.config.types import Count, Fraction, NonNegative, Positive, Seconds


@dataclass(frozen=True)
class ObjectiveKind:
    """The facts about an objective that are needed without importing it, which would import torch."""

    implementation: str  # its module in launcher/objectives, and its class
    examples: Literal["sequences", "pairs", "prompts"] = "sequences"  # what the data hold


_OBJECTIVES = {
    "lm": ObjectiveKind("lm:LanguageModeling"),
    "dpo": ObjectiveKind("dpo:Preference", examples="pairs"),
    "grpo": ObjectiveKind("grpo:GroupPolicy", examples="prompts"),
    "distill": ObjectiveKind("distill:Distillation"),
    "custom": ObjectiveKind("custom:CustomObjective"),
}
_ON_POLICY = ObjectiveKind("distill:OnPolicyDistillation", examples="prompts")
_DPO_BETA = 0.1
GRPO_KEYS = (
    *("rewards", "group_size", "updates", "advantage", "ratio", "clip_low", "clip_high", "average"),
    *("truncated", "max_correction", "reward_threads", "reward_timeout"),
)
DISTILL_KEYS = ("divergence", "temperature", "teacher_share", "ce_weight", "on_policy")


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["lm", "dpo", "grpo", "distill", "custom"] = "lm"
    """The kind of loss. `lm` is next-token cross-entropy, `dpo` is direct preference optimization on chosen
    and rejected answers, `grpo` is online RL on sampled completions, `distill` matches the predictions of
    `teacher.path`, and `custom` is the function `objective.target`."""
    z_loss: NonNegative = 0.0
    """Under `objective=lm`, the weight of the z-loss, which is the square of each token's log-sum-exp."""
    target: str | None = None
    """Under `objective=custom`, your loss function, as `file.py:name` or `module.name`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `objective.target`."""
    beta: NonNegative | None = None
    """How closely the model is held to the reference model, which is its initial weights. Under
    `objective=dpo` it is the scale of the rewards, and null means 0.1. Under `objective=grpo` it is the
    weight of the KL term, and null means 0, which needs no reference model."""
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """Under `objective=dpo`, the loss of a pair. `sigmoid` is DPO's own, `ipo` is IPO's, and `simpo` is
    SimPO's, which needs no reference model."""
    gamma: NonNegative = 0.5
    """Under `objective.loss=simpo`, the margin between the rewards that training aims for."""
    columns: list[str] = field(default_factory=list)
    """Under `objective=custom`, numeric columns of the data, which your function reads as
    `tokens.columns[NAME]`. Each holds a number for the example, or beside `input_ids` one for each token."""
    rewards: list[str | RewardConfig] = field(default_factory=list)
    """Under `objective=grpo`, the reward functions, whose weighted sum is a sample's reward. Each entry is
    `file.py:name`, `module.name`, the name of a built-in one, or a mapping with the keys below."""
    group_size: Annotated[int, Ge(2), Le(2**16)] = 8
    """Under `objective=grpo`, the number of completions that are sampled for each prompt."""
    updates: Count = 1
    """Under `objective=grpo`, the number of optimizer updates in a step, each on all of its rollouts."""
    advantage: Literal["group_std", "group", "leave_one_out"] = "group_std"
    """Under `objective=grpo`, how a reward becomes an advantage. `group` subtracts its group's mean,
    `group_std` also divides by the group's standard deviation, and `leave_one_out` subtracts the mean of the
    group's other samples, as RLOO does."""
    ratio: Literal["token", "sequence"] = "token"
    """Under `objective=grpo`, whether each token has its own importance ratio, or all have their sequence's
    geometric mean, as in GSPO."""
    clip_low: Annotated[float, Ge(0), Le(1)] = 0.2
    """Under `objective=grpo`, the ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """Under `objective=grpo`, the ratio is clipped above at 1 plus this."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Under `objective=grpo`, how the tokens' losses are averaged. `token` is the mean over the global batch,
    as in DAPO. `sequence` is the mean of each completion's mean, as in the first GRPO. `constant` divides by
    the samples times `rollout.max_tokens`, as in Dr. GRPO."""
    truncated: Literal["keep", "skip"] = "keep"
    """Under `objective=grpo`, what becomes of a completion that `rollout.max_tokens` cuts off. `skip` leaves
    its tokens out of the loss. Its reward counts in its group either way."""
    max_correction: Positive | None = 3.0
    """Under `objective=grpo`, a token's loss is weighted by the trainer's probability over the sampler's, up
    to this bound. Null turns that correction off."""
    reward_threads: Annotated[int, Ge(0), Le(1024)] = 8
    """Under `objective=grpo`, how many groups each reward function scores at once on a rank. Use 1 for a
    function that is not thread-safe, and 0 for one that must run on the main thread."""
    reward_timeout: Seconds = 300
    """Under `objective=grpo`, the number of seconds after which a call of a reward function counts as
    hung."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """Under `objective=distill`, the loss of a token. `forward_kl` is KL(teacher ‖ student), `reverse_kl` is
    KL(student ‖ teacher), and `jsd` is the Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Under `objective=distill`, both models' logits are divided by this in the divergence."""
    teacher_share: Annotated[float, Gt(0), Lt(1)] = 0.5
    """Under `objective.divergence=jsd`, the teacher's share of the mixture that both models are compared
    with. trl calls it beta."""
    ce_weight: NonNegative = 0.0
    """Under `objective=distill`, the weight of the labels' cross-entropy, which is added to the
    divergence."""
    on_policy: bool = False
    """Under `objective=distill`, whether the student samples a completion of each prompt for the teacher to
    score. Otherwise the teacher scores the data's own text."""

    def __post_init__(self) -> None:
        if self.beta is None:
            object.__setattr__(self, "beta", 0.0 if self.name == "grpo" else _DPO_BETA)
        _check_target("objective", self, "my.py:focal")
        if self.name == "custom" and self.z_loss:
            raise UsageError(
                "objective.z_loss is for objective=lm; set it to 0, "
                "and add a multiple of tokens.logsumexp ** 2 to your own loss."
            )
        if self.columns and self.name != "custom":
            raise UsageError(
                f"objective={self.name} reads no objective.columns. To use them, write the loss as a "
                "function and set objective=custom objective.target=FILE.py:NAME."
            )
        if self.name != "lm" and self.z_loss:
            raise UsageError("objective.z_loss is for objective=lm; set it to 0.")
        if self.name != "grpo":
            self._check_unused("grpo", GRPO_KEYS)
        if self.name != "dpo":
            self._check_unused("dpo", ("loss", "gamma"))
        self._check_distillation()
        if self.name not in ("dpo", "grpo") and self.beta != _DPO_BETA:
            raise UsageError("objective.beta is for objective=dpo or grpo; add one, or set it to null.")
        if self.name == "dpo" and not self.beta:
            raise UsageError("objective.beta=0 leaves objective=dpo nothing to learn; give a number above 0.")
        if self.name == "grpo" and not any(reward.weight for reward in self.reward_entries):
            raise Unfinished(
                "objective=grpo needs a reward with a weight, such as 'objective.rewards=[final_number]' or "
                "'objective.rewards=[my.py:reward]'.",
                "objective.rewards",
            )
        if self.loss != "simpo" and self.gamma != ObjectiveConfig.gamma:
            raise UsageError(
                "objective.gamma is for objective.loss=simpo; "
                f"add that, or set it to {ObjectiveConfig.gamma}."
            )

    def _check_distillation(self) -> None:
        if self.name != "distill":
            self._check_unused("distill", DISTILL_KEYS)
        if self.divergence != "jsd" and self.teacher_share != ObjectiveConfig.teacher_share:
            raise UsageError(
                "objective.teacher_share is for objective.divergence=jsd; add that, or set it to 0.5."
            )
        if self.on_policy and self.ce_weight:
            raise UsageError(
                "With objective.on_policy the labels are the student's own samples, and their cross-entropy "
                "teaches nothing; set objective.ce_weight=0."
            )

    def _check_unused(self, owner: str, keys: Sequence[str]) -> None:
        for key in keys:
            default = getattr(ObjectiveConfig, key, [])
            if getattr(self, key) != default:
                raise UsageError(
                    f"objective.{key} is for objective={owner}; add that, or set it to {default}."
                )

    @property
    def reference_weight(self) -> float:
        """The value of `beta`, which has been filled in."""
        assert self.beta is not None
        return self.beta

    @property
    def reward_entries(self) -> list[RewardConfig]:
        return [RewardConfig(entry) if isinstance(entry, str) else entry for entry in self.rewards]

    @property
    def kind(self) -> ObjectiveKind:
        return _ON_POLICY if self.on_policy else _OBJECTIVES[self.name]

    @property
    def samples_per_prompt(self) -> int:
        return self.group_size if self.name == "grpo" else 1

    @property
    def sampling_key(self) -> str:
        """The setting that makes this objective sample rollouts, for messages."""
        return "objective.on_policy" if self.on_policy else f"objective={self.name}"

    @property
    def samples_rollouts(self) -> bool:
        return self.kind.examples == "prompts"

    @property
    def needs_reference(self) -> bool:
        return (self.name == "dpo" and self.loss != "simpo") or (self.name == "grpo" and bool(self.beta))

    def check_data(self, data: DataConfig) -> None:
        """Refuse `data` keys that do not suit this objective."""
        for part, _ in data.parts():
            fields = {part.field, part.prompt_field, part.completion_field}
            shared = sorted(set(self.columns) & {*fields, *part.columns, *part.ignore_columns})
            if shared:
                raise UsageError(
                    f"The column {shared[0]!r} is in objective.columns and in a `data` key; name it once."
                )
        if self.samples_rollouts:
            _check_prompt_data(data, self.sampling_key)
        if self.kind.examples != "pairs":
            return
        if data.packing == "concat":
            raise UsageError(
                "objective=dpo needs whole pairs in a sequence, and data.packing=concat cuts them; "
                "set data.packing=fit or none."
            )
        if any(part.field or part.completion_field for part, _ in data.parts()):
            raise UsageError(
                "objective=dpo reads its answers from 'chosen' and 'rejected'; "
                "set data.field and data.completion_field to null."
            )


@dataclass(frozen=True)
class ParameterGroup:
    match: str
    """A glob over the parameters' full names, such as `embed_tokens.*`."""
    lr_scale: NonNegative = 1.0
    """The factor by which these parameters' learning rate is multiplied."""
    weight_decay: NonNegative | None = None
    """The weight decay of these parameters, norms and biases included. With null, `optim.weight_decay`
    applies as usual."""


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon", "custom"] = "adamw"
    """The optimizer. `muon` orthogonalises the updates of the blocks' matrices and leaves the other
    parameters to AdamW. `custom` is the class `optim.target`."""
    lr: NonNegative | None = None
    """The peak learning rate. With null, it follows from the model's hidden size and from the method:
    training from scratch, full fine-tuning, LoRA, DPO or GRPO. A run prints it and stores it."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's decay rates for its first and second moments."""
    eps: Positive = 1e-8
    """The epsilon that AdamW adds to its denominator."""
    weight_decay: NonNegative = 0.1
    """The weight decay. It does not apply to norms, biases or other vectors."""
    momentum: Fraction = 0.95
    """Muon's momentum."""
    groups: list[ParameterGroup] = field(default_factory=list)
    """Parameter groups with a learning rate or a weight decay of their own. A parameter belongs to the first
    entry that matches it."""
    target: str | None = None
    """Under `optim=custom`, the optimizer's class, as `file.py:Name` or `module.Name`, such as
    `torch.optim.SGD`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `optim.target`, which also gets `optim.lr` and `optim.weight_decay`."""
    adamw_for: list[str] = field(default_factory=list)
    """Under `optim=muon`, globs over the full names of further matrices to leave to AdamW, such as
    `*.experts.*`."""

    def __post_init__(self) -> None:
        _check_target("optim", self, "torch.optim.SGD")
        for key in ("lr", "weight_decay"):
            if key in self.args:
                raise UsageError(f"Set optim.{key} instead of optim.args.{key}; the optimizer is given it.")
        for key in ("betas", "eps", "momentum"):
            if self.name == "custom" and getattr(self, key) != getattr(OptimConfig, key):
                raise UsageError(
                    f"optim=custom is not given optim.{key}; set optim.args.{key} instead. "
                    f"If a recipe sets optim.{key}, add '~optim.{key}'."
                )

    @property
    def peak_lr(self) -> float:
        """The value of `lr`, which must have been filled in."""
        assert self.lr is not None
        return self.lr


@dataclass(frozen=True)
class CallbackConfig:
    target: str
    """The callback's class or function, as `file.py:Name` or `module.Name`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for that class or function."""
    every: Count | None = None
    """The number of steps between calls of `before_update` and `after_step`. With null, it is the callback's
    own `every`, or 1."""


def _check_prompt_data(data: DataConfig, cause: str) -> None:
    if data.packing == "concat" or data.overlong in ("truncate", "split"):
        key = "packing" if data.packing == "concat" else "overlong"
        raise UsageError(
            f"{cause} never cuts a prompt, and data.{key}={getattr(data, key)} would; set it to auto."
        )
    if any(part.completion_field for part, _ in data.parts()):
        raise UsageError(
            f"{cause} samples its own completions; set data.completion_field to null. "
            "Any rewards get every column by its name."
        )


def _check_target(group: str, config: ObjectiveConfig | OptimConfig, example: str) -> None:
    if config.name == "custom" and not config.target:
        key = f"{group}.target"
        raise Unfinished(f"{group}=custom needs {key}, such as {key}={example}.", key)
    if config.name != "custom" and (config.target or config.args):
        raise UsageError(
            f"{group}.target and {group}.args are for code of your own; "
            f"add {group}=custom, or remove them with '~{group}.target' '~{group}.args'."
        )
