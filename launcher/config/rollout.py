"""The `rollout` keys, and the entries of `objective.rewards`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from launcher.common.errors import UsageError
from launcher.config.types import Count, Length, Natural, Positive, RowCount

BUILT_IN_REWARDS = ("exact_match", "final_number", "regex", "length")


@dataclass(frozen=True)
class RewardConfig:
    target: str
    """The reward function or class, as `file.py:name` or `module.name`, or one of the built-in `exact_match`,
    `final_number`, `regex` and `length`."""
    weight: Annotated[float, Ge(-1e12), Le(1e12)] = 1.0
    """The factor of this reward in the sum. With 0 it is only logged."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for that function or class."""
    name: str | None = None
    """Its name in the metrics. With null, it is the function's."""


@dataclass(frozen=True)
class RolloutConfig:
    max_tokens: Length = 256
    """The most tokens in a completion, those of an environment included. A prompt must leave room for them in
    `train.seq_len`."""
    temperature: Positive = 1.0
    """The sampling temperature. The trainer computes its log-probabilities at the same one."""
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0
    """Sample only from the likeliest tokens that together have this probability. Below 1, the gradient is
    biased, since the other tokens are never tried."""
    top_k: Natural = 0
    """Sample only from this many of the likeliest tokens, with the same bias. 0 keeps all."""
    stop: list[str] = field(default_factory=list)
    """Texts that end a completion, beside the model's stop tokens."""
    target: str | None = None
    """Your function that samples the completions itself, for tools or several turns, as `file.py:name` or
    `module.name`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `rollout.target`."""
    eval_samples: Count = 1
    """How many completions of each validation prompt are scored."""
    batch: RowCount | None = None
    """How many sequences a rank samples at a time. With null, it is as many as fit in memory, up to 64 on a
    CPU and 512 on a GPU."""
    gather: Literal["auto", "once", "each_token"] = "auto"
    """When the sampler gathers sharded weights. `once` holds the whole model during a batch of rollouts.
    `each_token` holds one block at a time, which is far slower. `auto` is `once` where the model fits."""
    keep: Natural = 100
    """How many of the latest steps' rollouts are kept in the run's `rollouts/` folder. Those after the latest
    checkpoint are always kept, since a resume replays them."""

    def __post_init__(self) -> None:
        if self.args and not self.target:
            raise UsageError("rollout.args are for rollout.target; name that function, or remove them.")
        if not all(self.stop):
            raise UsageError("rollout.stop has an empty text; remove it.")
