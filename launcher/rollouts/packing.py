"""Packing a step's rollouts into sequences. The result depends on no mesh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from launcher.batching.micro_batcher import shares_prompts
from launcher.config.schema import Config
from launcher.data.order.packing import best_fit
from launcher.data.sequences import IGNORE, Sequences
from launcher.modeling.spec import ModelSpec
from launcher.rollouts.rewards import advantages
from launcher.rollouts.rollout import Group, Rollout

# The columns of the sequences. A token's weight turns the mean over all tokens into `objective.average`.
COLUMNS = ADVANTAGE, WEIGHT, SAMPLER_LOGPROB = "advantage", "weight", "sampler_logprob"


class _Sample(NamedTuple):
    rollout: Rollout
    length: int  # of the completion, up to its last sampled token
    advantage: float


@dataclass
class _Document:
    """A prompt, and the completions that branch from it. Each begins with the prompt's last token."""

    prompt: list[int]
    samples: list[_Sample] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt) - 1 + sum(sample.length for sample in self.samples)


class PackedRollouts:
    """The global batch of a step, of which a rank builds only its own sequences."""

    def __init__(self, groups: Sequence[Group], config: Config, spec: ModelSpec) -> None:
        self.config, self.seq_len = config, config.train.seq_len
        is_packed = config.data.packing != "none" and not spec.no_packing_reason
        shares = is_packed and shares_prompts(config, spec)
        documents = [document for group in groups for document in self._documents(group, shares)]
        self.samples = sum(map(len, groups))
        self.tokens = sum(sum(sample.rollout.mask) for document in documents for sample in document.samples)
        self.sequences = [[document] for document in documents]
        if is_packed:
            spans = list(pairwise(accumulate(map(len, documents), initial=0)))
            by_span = dict(zip(spans, documents, strict=True))
            self.sequences = [[by_span[span] for span in placed] for placed in best_fit(spans, self.seq_len)]
        self.sequences = self.sequences or [[]]  # a step with nothing to learn still runs

    def __len__(self) -> int:
        return len(self.sequences)

    def take(self, numbers: Sequence[int]) -> Sequences:
        shape = (len(numbers), self.seq_len)
        tokens, positions, labels = (
            np.zeros(shape, np.int64),
            np.zeros(shape, np.int64),
            np.full(shape, IGNORE),
        )
        columns = {name: np.zeros(shape, np.float32) for name in COLUMNS}
        padding = np.zeros(len(numbers), np.int64)
        for row, number in enumerate(numbers):
            end = 0
            for document in self.sequences[number]:
                *shared, last = document.prompt
                span = row, slice(end, end + len(shared))
                tokens[span], positions[span] = shared, np.arange(len(shared))
                end += len(shared)
                for rollout, length, advantage in document.samples:
                    span, ids = (row, slice(end, end + length)), rollout.completion_ids[:length]
                    tokens[span], positions[span] = [last, *ids[:-1]], len(shared) + np.arange(length)
                    labels[span] = np.where(rollout.mask[:length], ids, IGNORE)
                    columns[ADVANTAGE][span], columns[WEIGHT][span] = advantage, self._weight(rollout)
                    columns[SAMPLER_LOGPROB][span] = rollout.logprobs[:length]
                    end += length
            padding[row] = self.seq_len - end
            positions[row, end:] = np.arange(padding[row])
        return Sequences(tokens, labels, positions, padding, columns)

    def _documents(self, group: Group, shares: bool) -> Iterator[_Document]:
        """Yield the documents of a group. A prompt is repeated where its completions overflow a sequence."""
        objective, document = self.config.objective, _Document([])
        for rollout, advantage in zip(group, advantages(group, objective.advantage), strict=True):
            if not any(rollout.mask) or (objective.truncated == "skip" and rollout.finish_reason == "length"):
                continue
            length = len(rollout.mask) - rollout.mask[::-1].index(1)
            if not (
                shares and document.prompt == rollout.prompt_ids and len(document) + length <= self.seq_len
            ):
                if document.samples:
                    yield document
                document = _Document(rollout.prompt_ids)
            document.samples.append(_Sample(rollout, length, advantage))
        if document.samples:
            yield document

    def _weight(self, rollout: Rollout) -> float:
        average = self.config.objective.average
        if average == "token":
            return 1.0
        length = sum(rollout.mask) if average == "sequence" else self.config.rollout.max_tokens
        return self.tokens / (self.samples * length)
