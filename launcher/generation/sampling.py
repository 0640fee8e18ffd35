"""Sampling completions of many prompts. No result depends on the other prompts in its batch."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Literal

from launcher.common.errors import UsageError
from launcher.generation.decoding import Batch, Row
from launcher.generation.drawing import Draw, random_key
from launcher.generation.predictor import Predictor

_BATCHES_IN_A_QUEUE = 8


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a completion ends."""

    max_tokens: int = 200
    temperature: float = 0.8  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop: Sequence[str] = ()  # texts that end a completion, beside the model's stop tokens
    seed: int = 0
    samples: int = 1  # completions of each prompt

    def __post_init__(self) -> None:
        for name, least in {"max_tokens": 0, "top_k": 0, "samples": 1}.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise UsageError(f"{name} is {value!r}; give a whole number, {least} or more.")
        if not self.temperature >= 0:
            raise UsageError(f"temperature is {self.temperature}; give 0 or more.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top_p is {self.top_p}; give a probability above 0 and at most 1.")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not all(isinstance(text, str) and text for text in stop):
            raise UsageError(f"stop is {self.stop!r}; give one or more texts that are not empty.")
        object.__setattr__(self, "stop", tuple(stop))


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    sampling: Sampling
    # Names it among the prompts that share a seed, so that each has its own random numbers.
    number: int | tuple[int, ...] = 0


@dataclass
class Completion:
    """One sampled continuation of a prompt."""

    text: str = ""  # without the stop token or the stop string
    token_ids: list[int] = field(default_factory=list)  # all that were sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)  # at the temperature, before top-p and top-k
    finish_reason: Literal["stop", "length"] = "length"
    entropies: list[float] = field(default_factory=list)  # of the distribution that each token came from


class _Sample:
    """A completion that is being generated."""

    def __init__(self, request: Request, index: int, context: int) -> None:
        self.sampling, self.context, self.completion = request.sampling, context, Completion()
        self.key = random_key(self.sampling.seed, request.number, index)
        self.begin(request.tokens[-context:])

    def begin(self, tokens: Sequence[int]) -> None:
        """Make a new row, which continues these tokens."""
        self.row = Row(tuple(tokens[:-1]), [tokens[-1]], self.key, len(self.completion.token_ids))

    @property
    def room(self) -> int:
        """How many more tokens its row may draw."""
        fitting = self.context + 1 - len(self.row.prompt) - len(self.row.own)
        return min(fitting, self.sampling.max_tokens - self.row.drawn)


@dataclass(frozen=True)
class Sampler:
    predictor: Predictor
    vocab_size: int  # the tokenizer's, which the model's may exceed
    stop_ids: Collection[int]
    decode: Callable[[list[int]], str]

    def complete(self, requests: Sequence[Request], batch: int) -> list[list[Completion]]:
        """Return the completions of each request. A rank runs `batch` sequences at a time. Collective."""
        ranks = self.predictor.world.size if self.predictor.world else 1
        samples = max((request.sampling.samples for request in requests), default=1)
        queue = max(1, min(_BATCHES_IN_A_QUEUE * batch // samples, -(-len(requests) // ranks)))
        work = partial(self.complete_here, batch=batch)
        return self.predictor.map(work, requests, queue, lambda request: len(request.tokens))

    def complete_here(self, requests: Sequence[Request], batch: int) -> list[list[Completion]]:
        """Return the completions of this rank's own requests. `Predictor.serve_other_ranks` must follow."""
        context = self.predictor.context
        groups = [[_Sample(one, index, context) for index in range(one.sampling.samples)] for one in requests]
        alike: dict[Draw, list[_Sample]] = {}
        for sample in chain.from_iterable(groups):
            alike.setdefault(self._draw(sample.sampling), []).append(sample)
        for samples in alike.values():
            for _ in self._decode(samples, batch):
                pass
        return [[sample.completion for sample in group] for group in groups]

    def stream(self, request: Request) -> Iterator[str]:
        """Yield the text of one completion in pieces, as it is generated. For one process."""
        sample, shown = _Sample(request, 0, self.predictor.context), 0
        completion = sample.completion
        # The end of the text may be an unfinished character, or the start of a stop string.
        undecided = max(map(len, request.sampling.stop), default=1) - 1
        for active in self._decode([sample], 1):
            text = completion.text
            if active:
                text = self.decode(completion.token_ids).rstrip("\ufffd")
                text = text[: max(0, len(text) - undecided)]
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)

    def _decode(self, samples: list[_Sample], size: int) -> Iterator[int]:
        """Fill in samples that draw alike, and after every few tokens yield how many are unfinished.

        A waiting sample takes the place of each one that finishes.
        """
        samples = [sample for sample in samples if sample.sampling.max_tokens]
        if not samples:
            return
        # The longest prompts come first, so that the cache need not grow for later ones.
        waiting = deque(sorted(samples, key=lambda sample: (-len(sample.row.prompt), sample.row.prompt)))
        batch, active = self._batch_for(samples, size), dict[Row, _Sample]()
        while active or waiting:
            while waiting and batch.add(waiting[0].row):
                sample = waiting.popleft()
                active[sample.row] = sample
            steps, leaving = min(batch.steps_at_once, *(sample.room for sample in active.values())), set()
            for row, drawn in zip(batch.rows, batch.run(steps), strict=True):
                sample = active[row]
                if not self._extend(sample, drawn):
                    if sample.room:
                        continue
                    sample.begin(
                        [*row.prompt, *row.own][-max(1, sample.context // 2) :]
                    )  # the context is full
                    waiting.appendleft(sample)
                leaving.add(row)
                del active[row]
            batch.remove(leaving)
            yield len(active) + len(waiting)

    def _draw(self, sampling: Sampling) -> Draw:
        return Draw(self.vocab_size, sampling.temperature, sampling.top_k, sampling.top_p)

    def _batch_for(self, samples: list[_Sample], size: int) -> Batch:
        """Return a batch with slots for twice the groups that fill it, since their samples end unevenly."""
        groups, rows = Counter(sample.row.prompt for sample in samples), min(size, len(samples))
        lanes = min(rows, math.ceil(len(samples) / len(groups)))
        needed = sum(math.ceil(count / lanes) for count in groups.values())
        slots = min(needed, rows, 2 * math.ceil(rows / lanes))
        return Batch(self.predictor, self._draw(samples[0].sampling), rows, slots, lanes)

    def _extend(self, sample: _Sample, drawn: list[list[float]]) -> bool:
        """Add the drawn tokens to the completion as far as it goes. Return True if it has ended."""
        completion = sample.completion
        for token, logprob, entropy in drawn:
            completion.token_ids.append(int(token))
            completion.logprobs.append(logprob)
            completion.entropies.append(entropy)
            if self._finish_if_done(completion, sample.sampling):
                return True
        return False

    def _finish_if_done(self, completion: Completion, sampling: Sampling) -> bool:
        """Return True if the last token ends the completion, and then set its text and its reason."""
        tokens = completion.token_ids
        has_stop_token, is_full = tokens[-1] in self.stop_ids, len(tokens) >= sampling.max_tokens
        if not (has_stop_token or is_full or sampling.stop):
            return False
        text = self.decode(tokens[:-1] if has_stop_token else tokens)
        stops = [text.index(stop) for stop in sampling.stop if stop in text]
        if not (has_stop_token or is_full or stops):
            return False
        completion.text = text[: min(stops, default=len(text))]
        completion.finish_reason = "stop" if has_stop_token or stops else "length"
        return True
