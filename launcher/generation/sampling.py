"""Sampling completions of many prompts. No result depends on the other prompts in its batch."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.generation.kv_cache import KvCache
from launcher.generation.predictor import Predictor

# Odd, since the generator reads only the low 32 bits of a seed.
_PROMPT_STRIDE, _SAMPLE_STRIDE = 0x9E3779B1, 0x85EBCA6B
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
    number: int = 0  # among the prompts that share a seed, so that each has its own random numbers


@dataclass
class Completion:
    """One sampled continuation of a prompt."""

    text: str = ""  # without the stop token or the stop string
    token_ids: list[int] = field(default_factory=list)  # all that were sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)  # at the temperature, before top-p and top-k
    finish_reason: Literal["stop", "length"] = "length"


class Batch:
    """Sequences that grow by one token at a time, with their KV cache."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.cache = predictor, KvCache()
        self.rows: list[list[int]] = []

    def add(self, prompts: Sequence[list[int]]) -> Tensor:
        """Add sequences, and return the logits of their next tokens. Equal prompts are computed once.

        If the batch already has sequences, call `logits` first.
        """
        rows = [prompt[-self.predictor.context :] for prompt in prompts]
        distinct = {row: index for index, row in enumerate(dict.fromkeys(map(tuple, rows)))}
        copies = torch.tensor([distinct[tuple(row)] for row in rows], device=self.predictor.device)
        cache = KvCache()
        logits = self.predictor.first_logits([list(row) for row in distinct], cache)
        cache.keep(copies)
        if self.rows:
            self.cache.extend(cache)
        else:
            self.cache = cache
        self.rows = [*self.rows, *rows]
        return logits[copies]

    def logits(self) -> Tensor:
        """Return the next token's logits, as (batch, vocabulary). Call it once after each `append`."""
        if self.cache.layers and not self.predictor.spec.no_packing_reason:
            return self.predictor.later_logits(self.rows, self.cache)
        self.cache = KvCache()
        return self.predictor.first_logits(self.rows, self.cache)

    def append(self, tokens: dict[int, int]) -> None:
        """Add a token to each sequence, by its index. Sequences that get none leave the batch."""
        context = self.predictor.context
        if len(tokens) < len(self.rows):
            self.cache.keep(torch.tensor(list(tokens), dtype=torch.long, device=self.predictor.device))
        self.rows = [[*self.rows[index], token] for index, token in tokens.items()]
        for index, row in enumerate(self.rows):
            if len(row) > context:  # begin again with the latter half
                self.rows[index], self.cache = row[-max(1, context // 2) :], KvCache()


class _Sample:
    """A completion that is being generated, with its own random generator."""

    def __init__(self, request: Request, index: int) -> None:
        self.request, self.sampling, self.completion = request, request.sampling, Completion()
        seed = self.sampling.seed + request.number * _PROMPT_STRIDE + index * _SAMPLE_STRIDE
        self.generator = torch.Generator().manual_seed(seed % 2**64)

    def draw(self, logits: Tensor) -> int:
        """Choose the next token, and add it to the completion."""
        if self.sampling.temperature:
            logits = logits / self.sampling.temperature
            noise = torch.empty_like(logits).exponential_(generator=self.generator)
            token = int((truncate(logits, self.sampling.top_k, self.sampling.top_p) - noise.log()).argmax())
        else:
            token = int(logits.argmax())
        self.completion.token_ids.append(token)
        self.completion.logprobs.append(float(logits[token] - logits.logsumexp(0)))
        return token


def truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Return the logits with -inf outside the `top_k` likeliest tokens, and then outside their nucleus."""
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(0).sort(descending=True, stable=True)
        likelier = probabilities.cumsum(0) - probabilities
        logits = logits.index_fill(0, order[likelier >= top_p], -torch.inf)
    return logits


@dataclass(frozen=True)
class Sampler:
    predictor: Predictor
    vocab_size: int  # the tokenizer's, which the model's may exceed
    stop_ids: Collection[int]
    decode: Callable[[list[int]], str]

    def complete(self, requests: Sequence[Request], batch: int) -> list[list[Completion]]:
        """Return the completions of each request. A rank runs `batch` sequences at a time. Collective."""

        def work_through(queue: list[Request]) -> list[list[Completion]]:
            groups = [[_Sample(one, index) for index in range(one.sampling.samples)] for one in queue]
            for _ in self._decode([sample for group in groups for sample in group], batch):
                pass
            return [[sample.completion for sample in group] for group in groups]

        ranks = self.predictor.world.size if self.predictor.world else 1
        samples = max((request.sampling.samples for request in requests), default=1)
        queue = max(1, min(_BATCHES_IN_A_QUEUE * batch // samples, -(-len(requests) // ranks)))
        return self.predictor.map(work_through, requests, queue, lambda request: len(request.tokens))

    def stream(self, request: Request) -> Iterator[str]:
        """Yield the text of one completion in pieces, as it is generated. For one process."""
        sample, shown = _Sample(request, 0), 0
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
        """Fill in the samples' completions, and after each token yield how many are still in the batch.

        Waiting samples take the places of finished ones, a prompt's whole group at a time.
        """
        waiting: deque[list[_Sample]] = deque()
        wanted = (sample for sample in samples if sample.sampling.max_tokens)
        for _, members in groupby(wanted, lambda sample: id(sample.request)):
            group = list(members)
            waiting.extend(group[first : first + size] for first in range(0, len(group), size))

        batch, active = Batch(self.predictor), list[_Sample]()
        while active or waiting:
            parts = [batch.logits()] if active else []
            admitted: list[_Sample] = []
            if len(active) <= size * 3 // 4:  # since a pass over new prompts holds up the others
                while waiting and len(active) + len(admitted) + len(waiting[0]) <= size:
                    admitted += waiting.popleft()
            if admitted:
                parts.append(batch.add([sample.request.tokens for sample in admitted]))
                active += admitted
            logits, tokens = torch.cat(parts)[:, : self.vocab_size].cpu(), {}
            for index, sample in enumerate(active):
                token = sample.draw(logits[index])
                if not self._finish_if_done(sample.completion, sample.sampling):
                    tokens[index] = token
            batch.append(tokens)
            active = [active[index] for index in tokens]
            yield len(active)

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
