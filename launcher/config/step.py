"""What a step minimises, how it updates the weights, and who is called around it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.config.types import Count, Fraction, NonNegative, Positive
from launcher.errors import Unfinished, UsageError


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["lm", "custom"] = "lm"
    z_loss: NonNegative = 0.0  # the weight of each token's squared log-sum-exp
    target: str | None = None  # of a custom objective: file.py:name or module.name
    args: dict[str, Any] = field(default_factory=dict)  # for that function

    def __post_init__(self) -> None:
        _check_target("objective", self, "my.py:focal")
        if self.name == "custom" and self.z_loss:
            raise UsageError(
                "objective.z_loss is for objective=lm; set it to 0, "
                "and add a multiple of tokens.logsumexp ** 2 to your own loss."
            )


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
