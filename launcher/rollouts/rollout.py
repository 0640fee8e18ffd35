"""One sample of online RL, and the sampler with which a user's `rollout.target` extends it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.sequences import Sequences
from launcher.data.tokenize.prompts import encode_messages
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.generation.sampling import Completion, Request, Sampling

# An inference engine: from requests, to the completions of each. All sampling goes through one of these.
Complete = Callable[[Sequence[Request]], list[list[Completion]]]

_EXCHANGE = ({"role": "user", "content": "?"}, {"role": "assistant", "content": "."})


@dataclass
class Rollout:
    """A prompt, and one completion of it."""

    place: int  # of the prompt, in the step's batch
    index: int  # of this sample, in its group
    prompt: str | list[Any]  # as the data have it: a text or messages
    columns: dict[str, Any]  # the record's other fields. The rewards get them, and any that are added
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 for an environment's token
    mask: list[int] = field(default_factory=list)  # 1 for a sampled token, 0 for an environment's
    entropy: float = 0.0  # summed over the sampled tokens
    text: str = ""  # of the completion, without a final stop token
    messages: list[dict[str, Any]] = field(default_factory=list)  # the completion, turn by turn
    finish_reason: Literal["stop", "length"] = "stop"
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function, before their weights
    reward: float | None = None  # their weighted sum, or None if no function applies


Group = list[Rollout]  # the samples of one prompt


def begin_groups(prompts: Sequences, places: Sequence[int], size: int) -> list[Group]:
    """Return a group of `size` empty rollouts for each prompt. `places` are theirs in the batch."""
    groups = []
    for place, tokens, is_text, record in zip(
        places, prompts.tokens, prompts.is_text, prompts.records, strict=True
    ):
        ids = tokens[is_text].tolist()
        groups.append([Rollout(place, index, prompt_ids=ids, **json.loads(record)) for index in range(size)])
    return groups


class RolloutSampler:
    """Extends rollouts with the model's tokens or an environment's, up to `rollout.max_tokens` in all."""

    def __init__(self, complete: Complete, tokenizer: Tokenizer, config: Config, step: int) -> None:
        """`step` is the training step, or 0 in an evaluation."""
        self.tokenizer, self.step, self._complete, self._data = tokenizer, step, complete, config.data
        keys = config.rollout
        self._sampling = Sampling(
            keys.max_tokens, keys.temperature, keys.top_p, keys.top_k, keys.stop, config.seed
        )

    def sample(
        self, rollouts: Sequence[Rollout], *, max_tokens: int | None = None, stop: Sequence[str] | None = None
    ) -> list[Completion]:
        """Add a turn of the model to each rollout, and return those turns. `stop` replaces `rollout.stop`."""
        sampling = self._sampling if stop is None else replace(self._sampling, stop=stop)
        requests = [
            Request(
                one.prompt_ids + one.completion_ids,
                replace(sampling, max_tokens=min(self.room(one), max_tokens or sampling.max_tokens)),
                (self.step, one.place, one.index, len(one.completion_ids)),
            )
            for one in rollouts
        ]
        turns = [turn for (turn,) in self._complete(requests)]
        for rollout, turn in zip(rollouts, turns, strict=True):
            self.add(rollout, turn.token_ids, turn.logprobs)
            rollout.entropy += sum(turn.entropies)
            rollout.finish_reason = turn.finish_reason
        return turns

    def supply(self, rollout: Rollout, text: str) -> None:
        """Add an environment's text, such as a tool's output, as it is. It carries no loss."""
        self.add(rollout, self.tokenizer.encode([text])[0].tolist())

    def reply(self, rollout: Rollout, messages: Sequence[Mapping[str, Any]]) -> None:
        """End the model's turn, and add messages in the chat template's form. They carry no loss."""
        question = encode_messages(_EXCHANGE[:1], self._data, self.tokenizer)
        tokens = encode_messages([*_EXCHANGE, *messages], self._data, self.tokenizer)
        stop_ids = self.tokenizer.stop_ids
        # An answer's stop token is the first after those of the question and of any system message.
        stops = [index for index, token in enumerate(tokens) if token in stop_ids]
        stops = stops[sum(token in stop_ids for token in question) :]
        if not stops:
            raise UsageError(
                "This chat template ends no answer with a stop token; use supply in place of reply."
            )
        has_stop = bool(rollout.completion_ids) and rollout.completion_ids[-1] in stop_ids
        self._append(rollout, tokens[stops[0] + has_stop :], None)
        rollout.messages += map(dict, messages)

    def add(
        self, rollout: Rollout, token_ids: Sequence[int], logprobs: Sequence[float] | None = None
    ) -> None:
        """Add token ids. With their `logprobs` they count as the model's, and without as an environment's."""
        added = self._append(rollout, list(map(int, token_ids)), logprobs)
        if added:
            role = "tool" if logprobs is None else "assistant"
            rollout.messages.append({"role": role, "content": self._text(added)})

    def room(self, rollout: Rollout) -> int:
        """Return how many more tokens the rollout can take."""
        return self._sampling.max_tokens - len(rollout.completion_ids)

    def _append(self, rollout: Rollout, tokens: list[int], logprobs: Sequence[float] | None) -> list[int]:
        """Add as many of the tokens as fit, and return those."""
        if not all(0 <= token < self.tokenizer.vocab_size for token in tokens):
            raise ValueError(f"a token id is outside the vocabulary of {self.tokenizer.vocab_size:,}")
        values = [0.0] * len(tokens) if logprobs is None else list(map(float, logprobs))
        if len(values) != len(tokens):
            raise ValueError(f"there are {len(tokens)} token ids and {len(values)} log-probabilities")
        room = self.room(rollout)
        kept = tokens[:room]
        rollout.completion_ids += kept
        rollout.logprobs += values[:room]
        rollout.mask += [int(logprobs is not None)] * len(kept)
        rollout.text = self._text(rollout.completion_ids)
        has_stop = bool(kept) and kept[-1] in self.tokenizer.stop_ids
        if len(tokens) > room or (kept and len(kept) == room and not has_stop):
            rollout.finish_reason = "length"
        return kept

    def _text(self, tokens: list[int]) -> str:
        has_stop = bool(tokens) and tokens[-1] in self.tokenizer.stop_ids
        return self.tokenizer.decode(tokens[:-1] if has_stop else tokens)


def is_finite(rollout: Rollout) -> bool:
    return all(map(math.isfinite, rollout.logprobs))
