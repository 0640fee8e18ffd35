"""What a step minimises, how it updates the weights, and who is called around it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.config.data import DataConfig
from launcher.config.types import Count, Fraction, NonNegative, Positive
from launcher.errors import Unfinished, UsageError


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["lm", "dpo", "custom"] = "lm"
    z_loss: NonNegative = 0.0  # the weight of each token's squared log-sum-exp
    target: str | None = None  # of a custom objective: file.py:name or module.name
    args: dict[str, Any] = field(default_factory=dict)  # for that function
    beta: Positive = 0.1  # of dpo: the scale of the rewards. A higher one stays closer to the reference
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"  # of dpo
    gamma: NonNegative = 0.5  # the reward margin that simpo aims for

    def __post_init__(self) -> None:
        _check_target("objective", self, "my.py:focal")
        if self.name == "custom" and self.z_loss:
            raise UsageError(
                "objective.z_loss is for objective=lm; set it to 0, "
                "and add a multiple of tokens.logsumexp ** 2 to your own loss."
            )
        if self.name == "dpo" and self.z_loss:
            raise UsageError("objective.z_loss is for objective=lm; set it to 0.")
        for key in ("beta", "loss", "gamma"):
            default = getattr(ObjectiveConfig, key)
            if self.name != "dpo" and getattr(self, key) != default:
                raise UsageError(f"objective.{key} is for objective=dpo; add that, or set it to {default}.")
        if self.loss != "simpo" and self.gamma != ObjectiveConfig.gamma:
            raise UsageError(
                "objective.gamma is for objective.loss=simpo; "
                f"add that, or set it to {ObjectiveConfig.gamma}."
            )

    @property
    def needs_reference(self) -> bool:
        return self.name == "dpo" and self.loss != "simpo"

    def check_data(self, data: DataConfig) -> None:
        if self.name != "dpo":
            return
        if data.packing == "concat":
            raise UsageError(
                "objective=dpo needs whole pairs in a row, and data.packing=concat cuts them; "
                "set data.packing=fit or none."
            )
        if any(part.field or part.completion_field for part, _ in data.parts()):
            raise UsageError(
                "objective=dpo reads its answers from 'chosen' and 'rejected'; "
                "set data.field and data.completion_field to null."
            )
        if data.first_rules:
            raise UsageError("data.rules=1 has no pairs for objective=dpo; set data.rules=2.")


@dataclass(frozen=True)
class ParameterGroup:
    match: str  # a glob over the parameters' names
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None  # None: optim.weight_decay, and none for norms and biases


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon", "custom"] = "adamw"
    lr: NonNegative = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    momentum: Fraction = 0.95  # Muon's
    groups: list[ParameterGroup] = field(default_factory=list)  # the first match wins
    target: str | None = None  # of a custom optimizer: file.py:Name or module.Name
    args: dict[str, Any] = field(default_factory=dict)  # for that constructor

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


@dataclass(frozen=True)
class CallbackConfig:
    target: str  # file.py:Name or module.Name
    args: dict[str, Any] = field(default_factory=dict)
    every: Count | None = None  # None: the callback's own, or every step


def _check_target(group: str, config: ObjectiveConfig | OptimConfig, example: str) -> None:
    if config.name == "custom" and not config.target:
        key = f"{group}.target"
        raise Unfinished(f"{group}=custom needs {key}, such as {key}={example}.", key)
    if config.name != "custom" and (config.target or config.args):
        raise UsageError(
            f"{group}.target and {group}.args are for code of your own; "
            f"add {group}=custom, or remove them with '~{group}.target' '~{group}.args'."
        )
