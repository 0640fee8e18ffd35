"""Choosing the tokens whose rows a LoRA run trains.

Adapters inside the blocks cannot teach a model a token that it has never seen. Such a token's row of the head
is like that of other unused tokens, so no hidden state can single it out, and an answer would never stop.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.checkpoint.state import Checkpoint
from launcher.config.model import LoraConfig
from launcher.config.schema import Config
from launcher.config.step import OptimConfig
from launcher.config.stored import continues_adapters
from launcher.data.tokenize.tokenizer import Tokenizer, open_tokenizer
from launcher.modeling.build import build_spec
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import canonical_names
from launcher.parallel.plan import find
from launcher.train.init_from import SourceModel
from launcher.train.vocabulary import earlier_tokenizer

# The cosine above which a token's row cannot be told from another's. For <|im_end|> it is 0.9999 in
# SmolLM2-135M, which never saw that token, and 0.991 in SmolLM2-135M-Instruct.
_SAME_DIRECTION = 0.999
_ROWS_AT_ONCE = 8192


def with_token_ids(config: Config, source: Checkpoint | None, vocab_size: int, *, is_chat: bool) -> Config:
    """Fill in `lora.token_ids` for a new run. `source` is the checkpoint of `train.init_from`."""
    if not config.lora.rank or config.lora.token_ids is not None:
        return config
    token_ids: list[int] = []
    if source and continues_adapters(config, source.config):
        token_ids = source.config["lora"].get("token_ids") or []
    elif config.model.path and config.lora.trains_adapter and (adapter := ModelFolder(config.model).adapter):
        token_ids = adapter.token_ids()
    if is_chat or config.data.special_tokens:
        token_ids = [*token_ids, *_unlearnt_tokens(config, source, vocab_size, is_chat)]
    return replace(config, lora=replace(config.lora, token_ids=list(dict.fromkeys(token_ids))))


def _unlearnt_tokens(config: Config, source: Checkpoint | None, vocab_size: int, is_chat: bool) -> list[int]:
    """Return the special tokens that the data use, if the model has yet to learn them.

    That is so if this run changes the tokenizer or the template, or if the weights look untrained for them.
    """
    tokenizer = open_tokenizer(config)
    used = {token for token in tokenizer.added_ids if tokenizer.decode([token]) in config.data.special_tokens}
    if is_chat:
        used |= _template_tokens(tokenizer)
    tokens = sorted(token for token in used if token < vocab_size)
    if not tokens or tokenizer.identity != earlier_tokenizer(config, source).identity:
        return tokens
    # Only stop tokens tell, since even a model that knows the template never predicts its other tokens.
    stops = [token for token in tokenizer.stop_ids if token in tokens]
    return tokens if stops and _has_twin(stops, config, source, vocab_size) else []


def _template_tokens(tokenizer: Tokenizer) -> set[int]:
    framing = {token for token in tokenizer.encode_chat_prompt("a") if tokenizer.added_token(token)}
    return framing | set(tokenizer.stop_ids)


def _has_twin(tokens: list[int], config: Config, source: Checkpoint | None, vocab_size: int) -> bool:
    """Return True if the head's row for one of the tokens is zero, or nearly that of another token."""
    plain = replace(config, lora=LoraConfig(), optim=OptimConfig(), train=replace(config.train, freeze=[]))
    spec = build_spec(plain, vocab_size)
    if (head := find(spec.network, spec.plan.head)) is None:
        return False
    size, width = head.get_parameter("weight").shape
    name = canonical_names(spec.network)[f"{spec.plan.head}.weight"]
    read = SourceModel(config, source).weights_for(spec) if source else spec.weights

    def directions(first: int, count: int) -> Tensor:
        return F.normalize(read(name, (slice(first, min(first + count, size)), slice(0, width))), dim=1)

    rows = torch.cat([directions(token, 1) for token in tokens])
    alike = torch.zeros(len(tokens))  # a row is like itself, unless it is zero
    for first in range(0, size, _ROWS_AT_ONCE):
        alike += (rows @ directions(first, _ROWS_AT_ONCE).T > _SAME_DIRECTION).sum(1)
    return bool((alike != 1).any())
