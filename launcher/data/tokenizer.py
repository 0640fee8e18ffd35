"""The byte tokenizer, and Hugging Face's behind the same small interface."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema import Config
from launcher.data.cache import Cache, digest, stamp
from launcher.data.chat import Message, assistant_spans
from launcher.errors import UsageError

Ids = NDArray[Any]


class Tokenizer(Protocol):
    vocab_size: int
    bos_ids: list[int]  # what every document begins with
    eos_id: int | None
    stop_ids: list[int]  # every id that ends a generation
    identity: str  # a hash of the content, not of the path
    is_chat: bool  # whether it comes with a chat template

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of each text, with no special token added."""

    def encode_chat(self, messages: Sequence[Message], turns: Sequence[int]) -> tuple[Ids, NDArray[np.bool_]]:
        """A conversation's ids, and which belong to `turns`. Raises ValueError if the template refuses it."""

    def encode_prompt(self, text: str) -> list[int]:
        """`text` as the start of a training document."""

    def encode_chat_prompt(self, text: str) -> list[int]:
        """`text` as a user's turn, up to where the assistant's answer begins."""

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelt out, and ids beyond the vocabulary are left out."""

    def save_pretrained(self, folder: str | Path) -> None:
        """Write files from which AutoTokenizer gives the same ids."""


def tokenizer_name(config: Config) -> str:
    return config.data.tokenizer or config.model.path or "bytes"


def load_tokenizer(name: str, cache_dir: str | None = None) -> Tokenizer:
    """`name` is `bytes`, a hub name or a folder."""
    return ByteTokenizer() if name == "bytes" else HubTokenizer(name, Cache(cache_dir))


class ByteTokenizer:
    """UTF-8 bytes as ids 0 to 255, and 256 for the end of a document or of an assistant's turn."""

    _EOS, _EOS_TEXT = 256, "<|endoftext|>"
    _TEMPLATE = (
        "{% for m in messages %}{{ m.role + ': ' + m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt else '' }}"
    )

    def __init__(self) -> None:
        self.vocab_size = self._EOS + 1
        self.bos_ids: list[int] = []
        self.eos_id: int | None = self._EOS
        self.stop_ids = [self._EOS]
        self.identity = "bytes"
        self.is_chat = False

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_chat(self, messages: Sequence[Message], turns: Sequence[int]) -> tuple[Ids, NDArray[np.bool_]]:
        ids: list[int] = []
        supervised: list[bool] = []
        for turn, message in enumerate(messages):
            if message.get("tool_calls"):
                raise ValueError("the byte tokenizer has no form for tool calls")
            header = f"{message['role']}: ".encode()
            body = [*message["content"].encode(), self._EOS if message["role"] == "assistant" else ord("\n")]
            ids += [*header, *body]
            supervised += [False] * len(header) + [turn in turns] * len(body)
        return np.array(ids), np.array(supervised)

    def encode_prompt(self, text: str) -> list[int]:
        return list((text or "\n").encode())

    def encode_chat_prompt(self, text: str) -> list[int]:
        return list(f"user: {text}\nassistant: ".encode())

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (
            bytes([i]) if i < self._EOS else self._EOS_TEXT.encode() for i in ids if 0 <= i <= self._EOS
        )
        return b"".join(pieces).decode(errors="replace")

    def save_pretrained(self, folder: str | Path) -> None:
        transformers = _import_transformers("Saving a tokenizer")
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        # GPT-2's alphabet: a printable byte stands for itself, and the others take 256, 257, ... in order.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (char for char in alphabet if ord(char) > 255)
        vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = Tokenizer(models.BPE(vocab, merges=[]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            eos_token=self._EOS_TEXT,
            pad_token=self._EOS_TEXT,
            chat_template=self._TEMPLATE,
        ).save_pretrained(folder)


class HubTokenizer:
    """transformers takes seconds to import, so a run whose tokens are cached reads only a few kept facts."""

    def __init__(self, name: str, cache: Cache) -> None:
        self._name = name
        files = _local_files(name) or (self._inner and _local_files(name))
        facts = cache.value("tokenizers", stamp(files), self._facts) if files else self._facts()
        self.vocab_size: int = facts["vocab_size"]
        self.bos_ids: list[int] = facts["bos_ids"]
        self.eos_id: int | None = facts["eos_id"]
        self.stop_ids: list[int] = facts["stop_ids"]
        self.identity: str = facts["identity"]
        self.is_chat: bool = facts["is_chat"]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)  # on all cores
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_chat(self, messages: Sequence[Message], turns: Sequence[int]) -> tuple[Ids, NDArray[np.bool_]]:
        text, spans = assistant_spans(self._render, messages, turns, self._stop_pattern)
        encoding = self._backend.encode(text, add_special_tokens=False)
        begins, ends = np.array(encoding.offsets).T
        supervised = np.zeros(len(begins), bool)
        for start, stop in spans:
            supervised |= (ends > start) & (begins < stop)
        return np.array(encoding.ids, np.int32), supervised

    def encode_prompt(self, text: str) -> list[int]:
        return self.bos_ids + self.encode([text if text or self.bos_ids else "\n"])[0].tolist()

    def encode_chat_prompt(self, text: str) -> list[int]:
        return self.encode([self._render([{"role": "user", "content": text}], prompt=True)])[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([i for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def save_pretrained(self, folder: str | Path) -> None:
        self._inner.save_pretrained(folder)

    @cached_property
    def _inner(self) -> Any:
        transformers = _import_transformers(f"The tokenizer {self._name}")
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

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        from jinja2 import TemplateError

        if not self._inner.chat_template:
            raise UsageError(
                f"The tokenizer {self._name} has no chat template. Set data.tokenizer to the model's "
                "instruct variant, or to a copy of its folder with a chat_template.jinja added."
            )
        try:
            return self._inner.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it ({error})") from None

    def _facts(self) -> dict[str, Any]:
        inner, backend = self._inner, self._backend
        framed = backend.encode("a")
        stops = {inner.eos_token_id}
        if inner.chat_template:
            exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
            try:
                ids, supervised = self.encode_chat(exchange, [1])
                stops |= set(ids[supervised][-1:].tolist()) & set(inner.get_added_vocab().values())
            except ValueError:  # a template that wants more than this must not bar training on plain text
                pass
        return {
            "vocab_size": max(inner.get_vocab().values()) + 1,
            "bos_ids": framed.ids[: [*framed.special_tokens_mask, 0].index(0)],
            "eos_id": inner.eos_token_id,
            "stop_ids": sorted(stops - {None}),
            "identity": digest(json.loads(backend.to_str()), inner.chat_template, inner.eos_token_id)[:16],
            "is_chat": bool(inner.chat_template),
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


def _import_transformers(purpose: str) -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise UsageError(f"{purpose} needs transformers: pip install 'meshlaunch[hf]'.") from None
    return transformers
