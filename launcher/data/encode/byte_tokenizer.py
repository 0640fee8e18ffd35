"""A tokenizer that needs no download and no training."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.data.encode.chat import Conversation, Transcript
from launcher.data.encode.documents import Ids

_STOP = "\udcff"  # in a transcript; it encodes as the byte 0xFF, which UTF-8 never has
_CHATML = "name a template in data.chat_template, such as chatml"


class ByteTokenizer:
    """UTF-8 bytes as ids 0 to 255, and 256 for the end of a document or of an assistant's turn."""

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
            characters = np.cumsum(ids >> 6 != 0b10) - 1  # a byte 10xxxxxx goes on with the one before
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
        """A byte-level BPE with no merges, written directly so that an export needs no transformers."""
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
