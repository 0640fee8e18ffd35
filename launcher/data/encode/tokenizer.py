"""What a run needs of a tokenizer, and which one it gets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema import Config
from launcher.config.stages import CHATML_TOKENS
from launcher.data.cache import Cache
from launcher.data.encode import tokenizer_folder
from launcher.data.encode.byte_tokenizer import ByteTokenizer
from launcher.data.encode.chat import Conversation, Transcript
from launcher.data.encode.documents import Ids
from launcher.data.encode.hf_tokenizer import UNCHANGED, Changes, HfTokenizer
from launcher.data.encode.template import CHATML, read_template
from launcher.data.remote.models import base_beneath, local_name, tokenizer_source
from launcher.data.remote.pins import commit_of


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
        """The ids of each text, with no special token added."""

    def transcribe(self, chat: Conversation) -> Transcript:
        """Raises ValueError if the template refuses it."""

    def stop_after(self, prompt: str) -> str:
        """The token that ends the answer, if the prompt has been through the chat template. Else ""."""

    def added_token(self, token: int) -> str | None:
        """Its text, if it is one of those that were added to the learnt vocabulary."""

    def encode_transcripts(
        self, transcripts: Sequence[Transcript]
    ) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
        """The ids of each, and which of them are supervised."""

    def encode_prompt(self, text: str) -> list[int]:
        """`text` as the start of a training document."""

    def encode_chat_prompt(self, text: str) -> list[int]:
        """`text` as a user's turn, up to where the assistant's answer begins."""

    def encode_turns(self, chat: Conversation) -> list[int]:
        """The messages, up to where the assistant's next answer begins. Raises ValueError if refused."""

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelt out, and ids beyond the vocabulary are left out."""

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
    """The run's tokenizer, with the chat template and the special tokens that the config gives it."""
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
        return tokenizer_folder.as_ids(model.overrides["eos_token_id"])
    if base := base_beneath(model):  # an adapter generates by its base's settings
        base.file("generation_config.json")
        return tokenizer_folder.stop_ids(base.folder)
    return None


def load_tokenizer(
    name: str, cache_dir: str | None = None, changes: Changes = UNCHANGED, revision: str | None = None
) -> Tokenizer:
    """`name` is `bytes`, a hub name, a folder or a URL."""
    cache = Cache(cache_dir)
    if name == "bytes":
        if changes == UNCHANGED:
            return ByteTokenizer()
        name = str(cache.folder("tokenizers", "bytes", ByteTokenizer().save_pretrained))
    return HfTokenizer(local_name(name, "data.tokenizer"), cache, changes, revision)
