"""Generating text from a run, for one prompt or for a file of them."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.common.progress import working
from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import Tokenizer, open_tokenizer
from launcher.generation.files import Answers, read_prompts
from launcher.generation.predictor import load_predictor
from launcher.generation.sampling import Request, Sampler
from launcher.modeling.build import build_spec
from launcher.modeling.source import ModelFolder, language_config, position_limits
from launcher.parallel.world import World

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 8  # per rank; prompts are sorted by length within that many batches


def generate_from_run(
    config: Config,
    prompt: str,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    seed: int = 0,
    world: World | None = None,
) -> str:
    """Return the text that the run or checkpoint at `config.resume` generates after `prompt`.

    Temperature 0 is greedy. Collective over `world`.
    """
    checkpoint, tokenizer = _open(config, world)
    encode = tokenizer.encode_chat_prompt if checkpoint.chat else tokenizer.encode_prompt
    tokens = encode(prompt) or tokenizer.stop_ids[:1]
    _check_tokens(tokens, checkpoint, "The prompt")
    sampler = _sampler(config, checkpoint, tokenizer, world)
    _report_long_prompts([len(tokens)], sampler, world)
    (answer,) = sampler.answer([Request(tokens, max_tokens, temperature, seed)], 1)
    return tokenizer.decode(answer.tokens)


def answer_file(
    config: Config,
    path: str,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    seed: int = 0,
    world: World | None = None,
) -> Answers:
    """Return each record of the file with `generated` and `finish_reason`. Collective over `world`."""
    checkpoint, tokenizer = _open(config, world)
    read = partial(read_prompts, path, config.data, tokenizer, chat=checkpoint.chat)
    prompts = world.run_on_rank0(read) if world else read()
    requests = []
    for number, prompt in enumerate(prompts):
        _check_tokens(prompt.tokens, checkpoint, f"Prompt {number + 1} of {path}")
        requests.append(Request(prompt.tokens, max_tokens, temperature, seed, number))

    def answered() -> Iterator[dict[str, Any]]:
        sampler = _sampler(config, checkpoint, tokenizer, world)
        _report_long_prompts([len(prompt.tokens) for prompt in prompts], sampler, world)
        at_once = _BATCHES_AT_ONCE * config.eval.batch * (world.size if world else 1)
        for first in range(0, len(prompts), at_once):
            part = slice(first, first + at_once)
            answers = sampler.answer(requests[part], config.eval.batch)
            for prompt, answer in zip(prompts[part], answers, strict=True):
                reason = "stop" if answer.stopped else "length"
                yield prompt.fields | {"generated": tokenizer.decode(answer.tokens), "finish_reason": reason}

    fields = [name for prompt in prompts for name in prompt.fields]
    return Answers(list(dict.fromkeys([*fields, "generated", "finish_reason"])), answered())


def context_length(config: Config, *, is_trained: bool, wanted: int | None = None) -> int:
    """Return how many tokens the model reads at once: `wanted`, or the most that it was trained on."""
    model, length, limit = config.model, 0, 0
    if model.path and model.kind != "custom":
        settings = language_config(ModelFolder(model).config())
        limits = list(position_limits(settings, 0).values())
        if model.kind != "hf":  # the built-in decoder has no window
            limits.append(getattr(settings, "sliding_window", None) or 0)
        limit = min(filter(None, limits), default=0)
        if model.pretrained:
            length = max(0, getattr(settings, "max_position_embeddings", None) or 0)
    if wanted and 0 < limit < wanted:
        raise UsageError(
            f"This model reads at most {limit} tokens here; set eval.max_length={limit} or less."
        )
    if is_trained or not length:
        length = max(length, config.train.seq_len)
    return wanted or min(length, limit or length)


def _report_long_prompts(lengths: list[int], sampler: Sampler, world: World | None) -> None:
    context = sampler.predictor.context
    cut = sum(length > context for length in lengths)
    if cut and (not world or world.is_main):
        log.warning(
            "The model reads only the last %d tokens of %s. To have it read more, set eval.max_length=%d.",
            *(context, counted(cut, "longer prompt"), max(lengths)),
        )


def _open(config: Config, world: World | None) -> tuple[Checkpoint, Tokenizer]:
    checkpoint = find_checkpoint(config.resume, world)
    check_same_model(checkpoint, config)
    with working():
        return checkpoint, open_tokenizer(config)


def _check_tokens(tokens: list[int], checkpoint: Checkpoint, whose: str) -> None:
    if not tokens or max(tokens) >= checkpoint.vocab_size:
        raise UsageError(
            f"{whose} is empty or has tokens that the model lacks; set data.tokenizer to its own."
        )


def _sampler(config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer, world: World | None) -> Sampler:
    with working():
        spec = build_spec(config, checkpoint.vocab_size)
        context = context_length(config, is_trained=True, wanted=config.eval.max_length)
    predictor = load_predictor(spec, checkpoint, config, context, world)
    return Sampler(predictor, tokenizer.vocab_size, tokenizer.stop_ids, tokenizer.decode)
