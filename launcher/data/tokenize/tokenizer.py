"""The interface of a tokenizer, choosing the one that a run uses, and the built-in byte tokenizer."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.config.data import CHATML_TOKENS
from launcher.config.schema import Config
from launcher.data.cache import Cache
from launcher.data.chat.messages import Conversation, Transcript
from launcher.data.chat.template import CHATML, read_template
from launcher.data.remote.models import base_beneath, local_name, tokenizer_source
from launcher.data.remote.repository import commit_of
from launcher.data.sequences import Ids
from launcher.data.tokenize import hf_tokenizer
from launcher.data.tokenize.hf_tokenizer import UNCHANGED, Changes, HfTokenizer

_STOP = "\udcff"  # in a transcript; it encodes as the byte 0xFF, which UTF-8 never has
_CHATML = "name a template in data.chat_template, such as chatml"


class Tokenizer(Protocol):
    vocab_size: int
    bos_ids: list[int]  # what every document begins with
    eos_id: int | None
    eos_text: str  # how a text spells it; "" if none can
    stop_ids: list[int]  # every id that ends a generation
    identity: str  # a hash of the content, not of the path
    additions: dict[str, str]  # a hash of its template and end token, if these are not from its own files
    is_chat: bool  # whether it comes with a chat template
    added_ids: list[int]  # of the special tokens that the config asks for, new to the tokenizer or not

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text, with no special token added."""

    def transcribe(self, chat: Conversation) -> Transcript:
        """Render a conversation with its spans to learn. Raises ValueError if the template refuses it."""

    def stop_after(self, prompt: str) -> str:
        """Return the token that ends the answer to a prompt that is templated already, or else ""."""

    def added_token(self, token: int) -> str | None:
        """Return a token's text if it was added to the learnt vocabulary, or else None."""

    def encode_transcripts(
        self, transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
        """Yield the ids of each transcript, and a mask of those that are supervised."""

    def encode_prompt(self, text: str) -> list[int]:
        """Encode `text` as the start of a training document."""

    def encode_chat_prompt(self, text: str) -> list[int]:
        """Encode `text` as a user's turn, up to where the assistant's answer begins."""

    def encode_turns(self, chat: Conversation) -> list[int]:
        """Encode messages up to where the next answer begins. Raises ValueError if they are refused."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, with special tokens spelt out and unknown ids left out."""

    def token_bytes(self) -> NDArray[np.int64]:
        """Return how many UTF-8 bytes of text each id stands for. A special token stands for none."""

    def save_pretrained(self, folder: str | Path) -> None:
        """Write files from which AutoTokenizer gives the same ids."""


def tokenizer_name(config: Config) -> str:
    return _name_and_revision(config)[0]


def tokenizer_revision(config: Config) -> str | None:
    name, revision = _name_and_revision(config)
    return commit_of(config.model.pins, name, revision) or revision


def _name_and_revision(config: Config) -> tuple[str, str | None]:
    name, model = config.data.tokenizer, config.model
    if model.path and name in (None, model.path):
        return tokenizer_source(model)
    return name or "bytes", None


def open_tokenizer(config: Config) -> Tokenizer:
    """Return the run's tokenizer, with the chat template and the special tokens that the config gives it."""
    data, template = config.data, None
    tokens = data.special_tokens
    if data.chat_template:
        template = read_template(data.chat_template)
    if data.chat_template == CHATML:
        tokens = [*CHATML_TOKENS, *tokens]
    tokens = [*(config.model.added_tokens or ()), *tokens]  # those of earlier stages keep their ids
    stop_ids = _stop_ids_of_model(config)
    changes = Changes(template, data.template_args, list(dict.fromkeys(tokens)), data.eos_token, stop_ids)
    return load_tokenizer(tokenizer_name(config), data.cache_dir, changes, tokenizer_revision(config))


def _stop_ids_of_model(config: Config) -> list[int] | None:
    """Return the model's stop tokens, or None where the tokenizer's own folder has them."""
    model = config.model
    if not model.path or config.data.tokenizer not in (None, model.path):
        return None
    if "eos_token_id" in model.overrides:
        return hf_tokenizer.as_ids(model.overrides["eos_token_id"])
    base = base_beneath(model)
    if base:  # an adapter generates by its base's settings
        base.file("generation_config.json")
        return hf_tokenizer.model_stop_ids(base.folder)
    return None


def load_tokenizer(
    name: str, cache_dir: str | None = None, changes: Changes = UNCHANGED, revision: str | None = None
) -> Tokenizer:
    """Load a tokenizer by its `name`, which is `bytes`, a hub name, a folder or a URL."""
    cache = Cache(cache_dir)
    if name == "bytes":
        if changes == UNCHANGED:
            return ByteTokenizer()
        name = str(cache.folder("tokenizers", "bytes", ByteTokenizer().save_pretrained))
    return HfTokenizer(local_name(name, "data.tokenizer"), cache, changes, revision)


class ByteTokenizer:
    """A tokenizer of UTF-8 bytes, with the id 256 for the end of a document or of an assistant's turn."""

    _EOS, _EOS_TEXT = 256, "<|endoftext|>"
    _PIECES = (*(bytes([byte]) for byte in range(256)), _EOS_TEXT.encode())
    _TEMPLATE = (
        "{% for m in messages %}{{ m.role + ': ' + m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt else '' }}"
    )

    def __init__(self) -> None:
        self.vocab_size = self._EOS + 1
        self.bos_ids: list[int] = []
        self.eos_id: int | None = self._EOS
        self.eos_text = ""
        self.stop_ids = [self._EOS]
        self.identity = "bytes"
        self.additions: dict[str, str] = {}
        self.is_chat = False
        self.added_ids: list[int] = []

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def transcribe(self, chat: Conversation) -> Transcript:
        parts, spans, length, learnt = [], [], 0, set(chat.turns)
        for turn, message in enumerate(chat.messages):
            if chat.tools or message.get("tool_calls"):
                raise ValueError(f"the byte tokenizer has no form for tools ({_CHATML})")
            if "content" not in message:
                raise ValueError(f"the byte tokenizer has no form for reasoning ({_CHATML})")
            header = f"{message['role']}: "
            parts.append(header + message["content"] + (_STOP if message["role"] == "assistant" else "\n"))
            if turn in learnt:
                spans.append((length + len(header), length + len(parts[-1])))
            length += len(parts[-1])
        return Transcript("".join(parts), spans)

    def stop_after(self, prompt: str) -> str:
        return ""

    def added_token(self, token: int) -> str | None:
        return None

    def encode_transcripts(
        self, transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
        for transcript in transcripts:
            ids = np.frombuffer(transcript.text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)
            characters = np.cumsum(ids >> 6 != 0b10) - 1  # a byte 10xxxxxx continues a character
            yield np.where(ids == 0xFF, self._EOS, ids), transcript.supervised(characters, characters + 1)

    def encode_prompt(self, text: str) -> list[int]:
        return list((text or "\n").encode())

    def encode_chat_prompt(self, text: str) -> list[int]:
        return list(f"user: {text}\nassistant: ".encode())

    def encode_turns(self, chat: Conversation) -> list[int]:
        ids, _ = next(self.encode_transcripts([self.transcribe(chat)]))
        return [*ids.tolist(), *b"assistant: "]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (self._PIECES[i] for i in ids if 0 <= i <= self._EOS)
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self) -> NDArray[np.int64]:
        return (np.arange(self.vocab_size) != self._EOS).astype(np.int64)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the files of a byte-level BPE with no merges, without needing transformers."""
        # GPT-2's alphabet: a visible byte stands for itself, and the others take 256, 257, ... in order.
        stand_ins = map(chr, count(256))
        visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
        vocab = {chr(byte) if byte in visible else next(stand_ins): byte for byte in range(256)}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        files = {
            "tokenizer.json": {
                "version": "1.0",
                "added_tokens": [{"id": self._EOS, "content": self._EOS_TEXT, "special": True, **flags}],
                "pre_tokenizer": level,
                "decoder": level,
                "model": {"type": "BPE", "vocab": vocab, "merges": []},
            },
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": self._EOS_TEXT,
                "pad_token": self._EOS_TEXT,
                "chat_template": self._TEMPLATE,
                "clean_up_tokenization_spaces": False,
            },
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (Path(folder) / name).write_text(json.dumps(content, indent=2))
