"""The size of a run's vocabulary, which grows for the tokens that the config adds and never shrinks."""

import logging
from dataclasses import replace
from typing import Any

from launcher.checkpoint.resume import StartingPoint
from launcher.checkpoint.state import Checkpoint
from launcher.config.schema import Config
from launcher.data.encode.tokenizer import Tokenizer, open_tokenizer
from launcher.errors import UsageError
from launcher.modeling.catalog import stated_vocab_size
from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find

log = logging.getLogger(__name__)


def fixed_vocab_size(config: Config) -> int | None:
    """The vocabulary that the model fixes, with the added tokens. None if it takes that of the data."""
    stated = stated_vocab_size(config)
    if stated is None:
        return None
    return _with_added_tokens(stated, config)


def choose_vocab_size(config: Config, needed: int, start: StartingPoint) -> int:
    """`needed` is what a run with no earlier weights would have."""
    earlier = start.checkpoint or start.weights
    if earlier is None:
        return needed
    if needed <= earlier.vocab_size:
        return earlier.vocab_size
    sizes = f"This run needs a vocabulary of {needed}, and {earlier.path} has one of {earlier.vocab_size}"
    if _with_added_tokens(earlier.vocab_size, config) < needed:
        raise UsageError(f"{sizes}; use the model and the tokenizer that it was trained with.")
    if start.checkpoint:
        raise UsageError(f"{sizes}; to add tokens, set train.init_from={earlier.path} and a new run.dir.")
    return needed


def warn_of_added_tokens(config: Config, spec: ModelSpec, start: StartingPoint) -> None:
    """At a run's first start: of tokens that cannot be learnt, or that take another's learnt row."""
    if start.checkpoint:
        return
    earlier = start.weights.config["data"] if start.weights else {}
    if not (_adds_tokens(config) or earlier.get("special_tokens") or earlier.get("chat_template")):
        return
    now, before = open_tokenizer(config), _tokenizer_by(config, earlier)
    if start.weights:
        _warn_of_moved(now, before, start.weights)
    known = before.vocab_size
    if start.weights:
        known = min(known, start.weights.vocab_size)
    elif spec.added_rows:
        known = min(known, spec.added_rows.start)
    if new := [now.decode([token]) for token in now.added_ids if token >= known]:
        _warn_of_frozen(new, spec)


def _adds_tokens(config: Config) -> bool:
    return bool(config.data.special_tokens or config.data.chat_template)


def _with_added_tokens(vocab_size: int, config: Config) -> int:
    if not _adds_tokens(config):
        return vocab_size
    tokenizer = open_tokenizer(config)
    if any(token >= vocab_size for token in tokenizer.added_ids):
        return tokenizer.vocab_size
    return vocab_size


def _tokenizer_by(config: Config, data: dict[str, Any]) -> Tokenizer:
    """The run's tokenizer, but with the tokens that another `data` group adds."""
    template = data.get("chat_template")
    if template != "chatml":  # a file adds no token, and may be gone
        template = None
    tokens = data.get("special_tokens", [])
    other = replace(config.data, special_tokens=tokens, chat_template=template, template_args={})
    return open_tokenizer(replace(config, data=other))


def _warn_of_moved(now: Tokenizer, before: Tokenizer, weights: Checkpoint) -> None:
    for token in before.added_ids:
        if (text := before.decode([token])) != now.decode([token]):
            log.warning(
                "%s had the id %d in %s, and has lost it and its row. Begin data.special_tokens with that "
                "run's tokens in their order, or export it and start from that folder with model.path.",
                *(text, token, weights.path),
            )
            return


def _warn_of_frozen(tokens: list[str], spec: ModelSpec) -> None:
    frozen, held = [], False
    for name in filter(None, (spec.plan.embedding, spec.plan.head)):
        module = find(spec.network, name)
        if module is not None and not any(parameter.requires_grad for parameter in module.parameters()):
            frozen.append(name)
            held |= any(parameter.startswith(f"{name}.") for parameter in spec.frozen)
    if not frozen:
        return
    endings = ",".join(name.rpartition(".")[2] for name in frozen)
    cure = f"add lora.modules_to_save=[{endings}]"
    if held:
        cure = f"take {endings} out of train.freeze"
    log.warning(
        "The model cannot learn %s: the new rows of %s are frozen. To train them, %s.",
        *(", ".join(tokens), " and ".join(frozen), cure),
    )
