"""A run or a published model, loaded to generate text."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.common.progress import working
from launcher.config.hydra.run_or_model import is_run
from launcher.config.schema import Config
from launcher.data.tokenize.prompts import encode_messages
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.generation.files import Answers, read_prompts
from launcher.generation.predictor import load_predictor
from launcher.generation.sampling import Completion, Request, Sampler, Sampling
from launcher.modeling.build import build_spec, stated_vocab_size, with_model_settings
from launcher.modeling.source import ModelFolder, language_config, position_limits
from launcher.parallel.world import World
from launcher.storage.files import read_json

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or the messages of a chat

RAW_PROMPTS = "meshlaunch_raw_prompts"  # in the generation_config.json of a run that trained on no chats
_BATCHES_AT_ONCE = 8  # per rank; a file's answers are written after that many batches


class LoadedModel:
    """Generates text with a run's checkpoint or a published model. `launcher.load` returns one.

    The keyword arguments of its methods are the fields of `Sampling`. With a `world`, the weights are sharded
    over its ranks, and every method is collective.
    """

    def __init__(self, config: Config, world: World | None = None, *, raw: bool = False) -> None:
        """Open the checkpoint and the tokenizer. The weights are read when they are first needed.

        With `raw`, a text never goes through the chat template.
        """
        self.checkpoint = find_checkpoint(config.resume, world) if is_run(config) else None
        with working():
            if self.checkpoint:
                check_same_model(self.checkpoint, config)
            else:
                config = with_model_settings(config, world)
            self.config, self.world, self.tokenizer = config, world, open_tokenizer(config)
        if self.checkpoint:
            is_chat, self.vocab_size = self.checkpoint.chat, self.checkpoint.vocab_size
        else:
            is_chat = self.tokenizer.is_chat and not _was_trained_on_raw_text(config)
            self.vocab_size = stated_vocab_size(config) or self.tokenizer.vocab_size
        self.is_chat = is_chat and not raw

    @cached_property
    def sampler(self) -> Sampler:
        config, tokenizer = self.config, self.tokenizer
        with working():
            spec = build_spec(config, self.vocab_size)
            context = context_length(config, is_trained=is_run(config), wanted=config.eval.max_length)
        predictor = load_predictor(spec, self.checkpoint, config, context, self.world)
        return Sampler(predictor, tokenizer.vocab_size, tokenizer.stop_ids, tokenizer.decode)

    def with_weights(self) -> Self:
        """Read the weights now, and return this model."""
        _ = self.sampler
        return self

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> Any:
        """Return the text that follows a prompt or a chat, or a list of those for a list of prompts.

        With `samples` above 1, a list of that many texts takes the place of each text.
        """
        is_single = _is_one_prompt(prompts)
        listed: Any = [prompts] if is_single else prompts
        results: list[Any] = []
        for group in self.sample(listed, **sampling):
            texts = [completion.text for completion in group]
            results.append(texts if len(texts) > 1 else texts[0])
        return results[0] if is_single else results

    def sample(self, prompts: Sequence[Prompt], **sampling: Any) -> list[list[Completion]]:
        """Return the completions of each prompt, with their token ids and log-probabilities."""
        if _is_one_prompt(prompts):
            raise UsageError("sample takes a list of prompts; put this one in a list.")
        settings = Sampling(**sampling)
        requests = [Request(self.encode(prompt), settings, number) for number, prompt in enumerate(prompts)]
        self._warn_of_long_prompts(requests)
        return self.sampler.complete(requests, self.config.eval.batch)

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """Yield the text that follows one prompt in pieces, as it is generated."""
        request = Request(self.encode(prompt), Sampling(**sampling))
        if request.sampling.samples > 1:
            raise UsageError("stream generates one completion; leave out samples, or call generate.")
        self._warn_of_long_prompts([request])
        return self.sampler.stream(request)

    def answer_file(self, path: str, **sampling: Any) -> Answers:
        """Return each record of a file of prompts with `generated` and `finish_reason`, once a sample."""
        settings, world, batch = Sampling(**sampling), self.world, self.config.eval.batch
        read = partial(read_prompts, path, self.config.data, self.tokenizer, chat=self.is_chat)
        prompts = world.run_on_rank0(read) if world else read()
        requests = [Request(prompt.tokens, settings, number) for number, prompt in enumerate(prompts)]
        for number, request in enumerate(requests, 1):
            self._check_tokens(request.tokens, f"Prompt {number} of {path}")
        added = ["generated", "finish_reason", *(["sample"] if settings.samples > 1 else [])]

        def answered() -> Iterator[dict[str, Any]]:
            self._warn_of_long_prompts(requests)
            at_once = max(1, _BATCHES_AT_ONCE * batch // settings.samples) * (world.size if world else 1)
            for first in range(0, len(prompts), at_once):
                part = slice(first, first + at_once)
                for prompt, group in zip(
                    prompts[part], self.sampler.complete(requests[part], batch), strict=True
                ):
                    for index, completion in enumerate(group):
                        values = completion.text, completion.finish_reason, index
                        yield prompt.fields | dict(zip(added, values, strict=False))

        fields = [name for prompt in prompts for name in prompt.fields]
        return Answers(list(dict.fromkeys([*fields, *added])), answered())

    def encode(self, prompt: Prompt) -> list[int]:
        """Return a prompt's token ids. For a chat model, a text is a user's turn."""
        tokenizer = self.tokenizer
        if not isinstance(prompt, str):
            tokens = encode_messages(prompt, self.config.data, tokenizer)
        elif self.is_chat:
            tokens = tokenizer.encode_chat_prompt(prompt)
        else:
            tokens = tokenizer.encode_prompt(prompt) or tokenizer.stop_ids[:1]
        self._check_tokens(tokens, "The prompt")
        return tokens

    def _check_tokens(self, tokens: list[int], whose: str) -> None:
        if not tokens or max(tokens) >= self.vocab_size:
            raise UsageError(
                f"{whose} is empty or has tokens that the model lacks; set data.tokenizer to its own."
            )

    def _warn_of_long_prompts(self, requests: list[Request]) -> None:
        context = self.sampler.predictor.context
        lengths = [len(request.tokens) for request in requests if len(request.tokens) > context]
        if lengths and (not self.world or self.world.is_main):
            log.warning(
                "The model reads only the last %d tokens of %s. To have it read more, "
                "set eval.max_length=%d.",
                *(context, counted(len(lengths), "longer prompt"), max(lengths)),
            )


def _was_trained_on_raw_text(config: Config) -> bool:
    return bool(read_json(ModelFolder(config.model).file("generation_config.json")).get(RAW_PROMPTS))


def _is_one_prompt(prompts: Any) -> bool:
    """Return True for a text or the messages of one chat, and False for a list of prompts."""
    if isinstance(prompts, str):
        return True
    if isinstance(prompts, Mapping) or not hasattr(prompts, "__len__"):
        raise UsageError(
            f"The prompt is a {type(prompts).__name__}; give a text, a list of messages, or a list of either."
        )
    return isinstance(next(iter(prompts), None), Mapping)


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
