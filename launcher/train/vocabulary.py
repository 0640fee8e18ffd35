"""The size of a run's vocabulary, which grows for the tokens that the config adds and never shrinks."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.resume import StartingPoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import Tokenizer, open_tokenizer, tokenizer_name
from launcher.modeling.build import stated_vocab_size
from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find
from launcher.storage.rundir import locate, use_kept_inputs
from launcher.storage.secrets import restored

log = logging.getLogger(__name__)


def fixed_vocab_size(config: Config) -> int | None:
    """Return the model's vocabulary size with the added tokens, or None if the data decide it."""
    stated = stated_vocab_size(config)
    if stated is None:
        return None
    return _with_added_tokens(stated, config)


def choose_vocab_size(config: Config, needed: int, start: StartingPoint) -> int:
    """Return the run's vocabulary size. `needed` is what it would be with no earlier weights."""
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


def check_same_vocabulary(config: Config, source: Checkpoint) -> None:
    """Refuse a new stage whose tokenizer gives the source's token ids another meaning."""
    used = source.data["tokenizer"]
    if not used or earlier_tokenizer(config, source).identity == used["identity"]:
        return
    stored = _data_config_of(source)
    data = replace(config.data, tokenizer=stored["tokenizer"])
    now, before = open_tokenizer(config), earlier_tokenizer(replace(config, data=data), source)
    # The source's own files may have been edited too, which the same name would hide.
    has_template_file = stored.get("chat_template") not in (None, "chatml")
    is_intact = before.identity == used["identity"] or has_template_file
    if not is_intact or first_different_token(now, before, before.vocab_size) is not None:
        raise UsageError(
            f"The tokenizer {tokenizer_name(config)} is not the one that {source.path} was trained with, "
            f"which was {used['name']}. Leave out data.tokenizer, or set it to a copy of that one."
        )


def first_different_token(one: Tokenizer, other: Tokenizer, count: int) -> int | None:
    """Return the first id below `count` that the two tokenizers spell differently, or None."""
    if one.identity == other.identity:
        return None
    return next((token for token in range(count) if one.decode([token]) != other.decode([token])), None)


def earlier_tokenizer(config: Config, source: Checkpoint | None) -> Tokenizer:
    """Return the run's tokenizer without this stage's own template and tokens, but with the source's."""
    template = _data_config_of(source).get("chat_template") if source else None
    if template not in (None, "chatml") and not Path(template).is_file():
        template = None
    data = replace(config.data, special_tokens=[], chat_template=template, template_args={})
    return open_tokenizer(replace(config, data=data))


def warn_of_added_tokens(config: Config, spec: ModelSpec, start: StartingPoint) -> None:
    """Warn, at a run's first launch, of new tokens whose rows the user has frozen."""
    if start.checkpoint or not _adds_tokens(config):
        return
    now, known = open_tokenizer(config), earlier_tokenizer(config, start.weights).vocab_size
    if start.weights:
        known = min(known, start.weights.vocab_size)
    elif spec.added_rows:
        known = min(known, spec.added_rows.start)
    if new := [now.decode([token]) for token in now.added_ids if token >= known]:
        _warn_of_frozen(new, spec)


def _data_config_of(source: Checkpoint) -> dict[str, Any]:
    """Return a checkpoint's `data` keys, with paths that lead to the run's saved copies of its inputs."""
    stored = restored(source.config)
    use_kept_inputs(stored, locate(source.path)[0])
    return stored["data"]


def _adds_tokens(config: Config) -> bool:
    return bool(config.data.special_tokens or config.data.chat_template or config.model.added_tokens)


def _with_added_tokens(vocab_size: int, config: Config) -> int:
    if not _adds_tokens(config):
        return vocab_size
    tokenizer = open_tokenizer(config)
    if any(token >= vocab_size for token in tokenizer.added_ids):
        return tokenizer.vocab_size
    return vocab_size


def _warn_of_frozen(tokens: list[str], spec: ModelSpec) -> None:
    frozen, by_freeze = [], False
    for name in filter(None, (spec.plan.embedding, spec.plan.head)):
        module = find(spec.network, name)
        if module is not None and not any(parameter.requires_grad for parameter in module.parameters()):
            frozen.append(name)
            by_freeze |= any(parameter.startswith(f"{name}.") for parameter in spec.frozen)
    if not frozen:
        return
    endings = ",".join(name.rpartition(".")[2] for name in frozen)
    fix = f"add lora.modules_to_save=[{endings}]"
    if by_freeze:
        fix = f"take {endings} out of train.freeze"
    log.warning(
        "The model cannot learn %s: the new rows of %s are frozen. To train them, %s.",
        *(", ".join(tokens), " and ".join(frozen), fix),
    )
