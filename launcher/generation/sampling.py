"""Sampling continuations of many prompts. No result depends on the other prompts in its batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.generation.kv_cache import KvCache
from launcher.generation.predictor import Predictor

_SEED_STRIDE = 0x9E3779B1  # odd, since the generator reads only the low 32 bits of a seed


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    max_tokens: int
    temperature: float = 0  # 0 is greedy
    seed: int = 0
    number: int = 0  # among the prompts that share the seed, so that each has its own random numbers
    until: tuple[str, ...] = ()  # texts after which to stop


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # without the stop token
    stopped: bool  # by itself, and not at `max_tokens`


class Batch:
    """Sequences that grow by one token at a time, with their KV cache."""

    def __init__(self, predictor: Predictor, rows: Sequence[list[int]]) -> None:
        self.predictor, self.cache = predictor, KvCache()
        self.rows = [row[-predictor.context :] for row in rows]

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


@dataclass(frozen=True)
class Sampler:
    predictor: Predictor
    vocab_size: int  # the tokenizer's, which the model's may exceed
    stop_ids: Collection[int]
    decode: Callable[[list[int]], str]

    def answer(self, requests: Sequence[Request], batch: int) -> list[Answer]:
        """Generate an answer to each request, in batches of that size. Collective."""
        return self.predictor.map(self._answer_batch, requests, batch, lambda request: len(request.tokens))

    def _answer_batch(self, requests: list[Request]) -> list[Answer]:
        drafts = [_Draft(request) for request in requests]
        active = [draft for draft in drafts if draft.request.max_tokens]
        batch = Batch(self.predictor, [draft.request.tokens for draft in active])
        while active:
            logits, tokens = batch.logits()[:, : self.vocab_size].cpu(), {}
            for index, draft in enumerate(active):
                token = draft.draw(logits[index])
                if self._add_token(draft, token):
                    tokens[index] = token
            batch.append(tokens)
            active = [active[index] for index in tokens]
        return [Answer(draft.tokens, draft.stopped) for draft in drafts]

    def _add_token(self, draft: "_Draft", token: int) -> bool:
        """Append a sampled token to an unfinished continuation, and return True if it needs more."""
        draft.stopped = token in self.stop_ids
        if not draft.stopped:
            draft.tokens.append(token)
        if draft.request.until and not draft.stopped:
            text = self.decode(draft.tokens)
            draft.stopped = any(ending in text for ending in draft.request.until)
        return not draft.stopped and len(draft.tokens) < draft.request.max_tokens


class _Draft:
    """An answer that is being generated, with its own random generator."""

    def __init__(self, request: Request) -> None:
        self.request, self.stopped = request, False
        self.tokens: list[int] = []
        self.generator = torch.Generator().manual_seed((request.seed + request.number * _SEED_STRIDE) % 2**64)

    def draw(self, logits: Tensor) -> int:
        if self.request.temperature:
            noise = torch.empty_like(logits).exponential_(generator=self.generator)
            logits = logits / self.request.temperature - noise.log()
        return int(logits.argmax())
