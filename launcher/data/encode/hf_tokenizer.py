"""Hugging Face tokenizers and their chat templates."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache import Cache, digest, stamp
from launcher.data.encode.chat import Conversation, Message, Transcript, transcribe
from launcher.data.encode.documents import Ids
from launcher.errors import UsageError

# Some templates print today's date, which would make a run's tokens depend on the day.
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TODAY = datetime(2024, 7, 26)


class HfTokenizer:
    """transformers takes seconds to import, so a run whose tokens are cached reads only a few kept facts."""

    def __init__(self, name: str, cache: Cache, special_tokens: Sequence[str] = ()) -> None:
        self._name, self._special_tokens = name, list(special_tokens)
        if not (files := _local_files(name)):
            _ = self._inner  # downloads them
            files = _local_files(name)
        key = [stamp(files), self._special_tokens]
        facts = cache.value("tokenizers", key, self._facts) if files else self._facts()
        self.vocab_size: int = facts["vocab_size"]
        self.bos_ids: list[int] = facts["bos_ids"]
        self.eos_id: int | None = facts["eos_id"]
        self.stop_ids: list[int] = facts["stop_ids"]
        self.identity: str = facts["identity"]
        self.is_chat: bool = facts["is_chat"]
        self.added_ids: list[int] = facts["added_ids"]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)  # on all cores
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def transcribe(self, chat: Conversation) -> Transcript:
        return transcribe(partial(self._render, tools=chat.tools), chat, self._stop_pattern)

    def encode_transcripts(
        self, transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
        texts = [transcript.text for transcript in transcripts]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)  # on all cores
        for transcript, encoding in zip(transcripts, encodings, strict=True):
            begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
            yield np.array(encoding.ids, np.int32), transcript.supervised(begins, ends)

    def encode_prompt(self, text: str) -> list[int]:
        if not (text or self.bos_ids):
            text = "\n"
        return self.bos_ids + self.encode([text])[0].tolist()

    def encode_chat_prompt(self, text: str) -> list[int]:
        return self.encode([self._render([{"role": "user", "content": text}], prompt=True)])[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([i for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def save_pretrained(self, folder: str | Path) -> None:
        self._inner.save_pretrained(folder)

    @cached_property
    def _inner(self) -> Any:
        try:
            import transformers
        except ImportError:
            raise UsageError(
                f"The tokenizer {self._name} needs transformers; run `pip install transformers`."
            ) from None
        folder = Path(self._name).expanduser()
        cure = "Set data.tokenizer to bytes, a hub name or a folder with tokenizer files."
        try:
            inner = transformers.AutoTokenizer.from_pretrained(
                folder if folder.is_dir() else self._name, trust_remote_code=False
            )
        except Exception as error:  # the hub, the parsers and the converters each have their own
            reason = str(error).strip().partition("\n")[0].rstrip(". ")
            raise UsageError(f"Cannot load the tokenizer {self._name}: {reason}. {cure}") from None
        # From a model's config alone, transformers makes a tokenizer that turns every text into nothing.
        if len(inner) <= len(inner.all_special_ids):
            raise UsageError(f"{self._name} holds no tokenizer. {cure}")
        if not hasattr(inner, "backend_tokenizer"):
            raise UsageError(
                f"The tokenizer {self._name} has no tokenizer.json form. Train on input_ids rows."
            )
        if self._special_tokens:
            inner.add_special_tokens(
                {"extra_special_tokens": self._special_tokens}, replace_extra_special_tokens=False
            )
        return inner

    @cached_property
    def _backend(self) -> Any:
        backend = self._inner.backend_tokenizer
        backend.no_truncation()  # a tokenizer.json can have either switched on
        backend.no_padding()
        return backend

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        """Matches the added token that closes a turn, such as <|im_end|>."""
        added = sorted(
            (text for text in self._inner.get_added_vocab() if text.strip()), key=len, reverse=True
        )
        return re.compile(rf"\s*({'|'.join(map(re.escape, added)) or '(?!)'})")

    def _render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, prompt: bool = False
    ) -> str:
        from jinja2 import TemplateError

        if not self._inner.chat_template:
            raise UsageError(
                f"The tokenizer {self._name} has no chat template. Set data.tokenizer to the model's "
                "instruct variant, or to a copy of its folder with a chat_template.jinja added."
            )
        template = self._inner.get_chat_template(tools=tools)
        template = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call["format"])), template)
        try:
            return self._inner.apply_chat_template(
                list(messages), tools, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it ({error})") from None

    def _facts(self) -> dict[str, Any]:
        inner, backend = self._inner, self._backend
        framed = backend.encode("a")
        stops = {inner.eos_token_id}
        if inner.chat_template:
            exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
            with suppress(ValueError):  # a template that wants more must not bar training on plain text
                ids, supervised = next(
                    self.encode_transcripts([self.transcribe(Conversation(exchange, [1]))])
                )
                stops |= set(ids[supervised][-1:].tolist()) & set(inner.get_added_vocab().values())
        return {
            "vocab_size": max(inner.get_vocab().values()) + 1,
            "bos_ids": framed.ids[: [*framed.special_tokens_mask, 0].index(0)],
            "eos_id": inner.eos_token_id,
            "stop_ids": sorted(stops - {None}),
            "identity": digest(json.loads(backend.to_str()), inner.chat_template, inner.eos_token_id)[:16],
            "is_chat": bool(inner.chat_template),
            "added_ids": inner.convert_tokens_to_ids(self._special_tokens),
        }


def _local_files(name: str) -> list[Path]:
    """The tokenizer's files, in its folder or in the hub's download cache."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            found = try_to_load_from_cache(name, "tokenizer_config.json")
        except ValueError:  # not a hub name
            return []
        if not isinstance(found, str):
            return []
        folder = Path(found).parent
    patterns = ("*token*", "vocab*", "merges*", "chat_template*", "*.model")
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
