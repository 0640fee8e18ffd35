"""Choosing the tokens whose rows a LoRA run trains.

Adapters inside the blocks cannot teach a model a token that it has never seen. Such a token's row of the head
is like that of other unused tokens, so no hidden state can single it out, and an answer would never stop.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.checkpoint.state import Checkpoint
from launcher.config.model import LoraConfig
from launcher.config.schema import Config
from launcher.config.stages import continues_adapters
from launcher.config.step import OptimConfig
from launcher.data.encode.tokenizer import Tokenizer, open_tokenizer
from launcher.modeling.catalog import build_spec
from launcher.modeling.spec import Region
from launcher.parallel.plan import find
from launcher.train.stages import SourceModel
from launcher.train.vocabulary import earlier_tokenizer

_SAME_DIRECTION = 0.99  # the cosine above which a token's row cannot be told from another's
_ROWS_AT_ONCE = 8192


def with_token_ids(config: Config, source: Checkpoint | None, vocab_size: int, *, is_chat: bool) -> Config:
    """Fill in `lora.token_ids` for a new run. `source` is the checkpoint of `train.init_from`."""
    if not config.lora.rank or config.lora.token_ids is not None:
        return config
    token_ids: list[int] = []
    if source and continues_adapters(config, source.config):
        token_ids = source.config["lora"].get("token_ids") or []
    if is_chat or config.data.special_tokens:
        token_ids = [*token_ids, *_unlearnt_tokens(config, source, vocab_size, is_chat)]
    return replace(config, lora=replace(config.lora, token_ids=list(dict.fromkeys(token_ids))))


def _unlearnt_tokens(config: Config, source: Checkpoint | None, vocab_size: int, is_chat: bool) -> list[int]:
    """Return those that this run gives a meaning, or else those that the weights show to be untrained."""
    tokenizer = open_tokenizer(config)
    used = set(tokenizer.added_ids)
    if is_chat:
        used |= _template_tokens(tokenizer)
    tokens = sorted(token for token in used if token < vocab_size)
    if not tokens or tokenizer.identity != earlier_tokenizer(config, source).identity:
        return tokens
    return _with_twins(tokens, config, source, vocab_size)


def _template_tokens(tokenizer: Tokenizer) -> set[int]:
    framing = {token for token in tokenizer.encode_chat_prompt("a") if tokenizer.added_token(token)}
    return framing | set(tokenizer.stop_ids)


def _with_twins(tokens: list[int], config: Config, source: Checkpoint | None, vocab_size: int) -> list[int]:
    """Return the tokens whose row of the head is zero, or nearly that of another token."""
    plain = replace(config, lora=LoraConfig(), optim=OptimConfig(), train=replace(config.train, freeze=[]))
    spec = build_spec(plain, vocab_size)
    if (head := find(spec.network, spec.plan.head)) is None:
        return []
    name, (size, width) = f"{spec.plan.head}.weight", head.weight.shape  # type: ignore[misc]
    read: Callable[[str, Region], Tensor] = spec.weights
    if source:
        read = SourceModel(config, source).weights_for(spec)
    name = next(
        first for first, p in spec.network.named_parameters() if p is spec.network.get_parameter(name)
    )

    def directions(first: int, count: int) -> Tensor:
        return F.normalize(read(name, (slice(first, min(first + count, size)), slice(0, width))), dim=1)

    rows = torch.cat([directions(token, 1) for token in tokens])
    alike = sum(
        (rows @ directions(first, _ROWS_AT_ONCE).T > _SAME_DIRECTION).sum(1)
        for first in range(0, size, _ROWS_AT_ONCE)
    )
    return [token for token, count in zip(tokens, alike.tolist(), strict=True) if count != 1]  # type: ignore[union-attr]
