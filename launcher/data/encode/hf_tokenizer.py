"""Hugging Face tokenizers and their chat templates."""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.common import progress
from launcher.common.errors import LauncherError, UsageError
from launcher.data.cache import Cache, digest, stamp
from launcher.data.encode import tokenizer_folder
from launcher.data.encode.chat import Conversation, Transcript
from launcher.data.encode.documents import Ids
from launcher.data.encode.template import ChatTemplate, Refused, is_free_argument
from launcher.data.encode.transcribe import transcribe
from launcher.data.remote.repository import TOKENIZER_FILES
from launcher.data.remote.tokenizers import load_from_hub

_FACTS_VERSION = 3
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's token for one byte
_NO_CHAT = Conversation([], [])


@dataclass(frozen=True)
class Changes:
    """What a config makes of a tokenizer."""

    template: str | None = None  # its text
    args: dict[str, Any] = field(default_factory=dict)  # for the template
    special_tokens: list[str] = field(default_factory=list)
    eos_token: str | None = None  # "" for none
    stop_ids: list[int] | None = None  # in place of those in the model's folder


UNCHANGED = Changes()


class HfTokenizer:
    """transformers takes seconds to import, so a run whose tokens are cached reads only a few kept facts."""

    def __init__(
        self, name: str, cache: Cache, changes: Changes = UNCHANGED, revision: str | None = None
    ) -> None:
        self._name, self._changes, self._cache, self._revision = name, changes, cache, revision
        self._template = lru_cache(maxsize=64)(self._make_template)
        self._pickled: bytes | None = None
        self._as_loaded: dict[str, Any] = {}  # its template and end token before the additions
        if _local_folder(name, revision) is None:
            _ = self._inner  # downloads its files
        files = _files_in(_local_folder(name, revision))
        key = [_FACTS_VERSION, stamp(files), asdict(changes)]
        facts = cache.value("tokenizers", key, self._facts) if files else self._facts()
        self.vocab_size: int = facts["vocab_size"]
        self.bos_ids: list[int] = facts["bos_ids"]
        self.eos_id: int | None = facts["eos_id"]
        self.eos_text: str = facts["eos_text"]
        self.stop_ids: list[int] = facts["stop_ids"]
        self.identity: str = facts["identity"]
        self.additions: dict[str, str] = facts["additions"]
        self.is_chat: bool = facts["is_chat"]
        self.added_ids: list[int] = facts["added_ids"]

    def __getstate__(self) -> dict[str, Any]:
        """For a worker, which then reads no file, and imports transformers only for a chat."""
        state = vars(self) | {"_backend": self._backend, "_added": self._added}
        state["_pickled"] = pickle.dumps(self._inner)
        state["splits_special"] = self._backend.encode_special_tokens  # which its own pickle leaves out
        return {key: value for key, value in state.items() if key not in ("_inner", "_template")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_backend"].encode_special_tokens = state.pop("splits_special")
        vars(self).update(state, _template=lru_cache(maxsize=64)(self._make_template))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)  # on all cores
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def transcribe(self, chat: Conversation) -> Transcript:
        return transcribe(self.template_for(chat), chat)

    def template_for(self, chat: Conversation) -> ChatTemplate:
        """A row's own arguments win over the config's."""
        if not self._inner.chat_template:
            raise UsageError(
                f"The tokenizer {self._name} has no chat template. Add data.chat_template=chatml, or name a "
                "Jinja file there."
            )
        source = self._inner.get_chat_template(tools=chat.tools)
        return self._template(source, json.dumps(self._changes.args | chat.args, default=str))

    def _make_template(self, source: str, args: str) -> ChatTemplate:
        return ChatTemplate(self._inner, source, json.loads(args))

    def stop_after(self, prompt: str) -> str:
        template = self.template_for(_NO_CHAT)
        ending = template.generation_prompt.strip()
        if template.marker.search(ending) and prompt.rstrip().endswith(ending):
            return template.endings.last or self.eos_text
        return ""

    def added_token(self, token: int) -> str | None:
        return self._added.get(token)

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
        ids = self.encode([text])[0].tolist()
        if ids[: len(self.bos_ids)] == self.bos_ids:
            return ids
        return self.bos_ids + ids

    def encode_chat_prompt(self, text: str) -> list[int]:
        prompt = self.template_for(_NO_CHAT).render([{"role": "user", "content": text}], prompt=True)
        return self.encode([prompt])[0].tolist()

    def encode_turns(self, chat: Conversation) -> list[int]:
        template = self.template_for(chat)
        messages, _ = template.accepted_form(chat.messages, chat.tools)
        return self.encode([template.render(messages, chat.tools, prompt=True)])[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([i for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def token_bytes(self) -> NDArray[np.int64]:
        key = ["token bytes", self.identity]
        return np.array(self._cache.value("tokenizers", key, self._count_token_bytes), np.int64)

    def save_pretrained(self, folder: str | Path) -> None:
        self._inner.save_pretrained(folder)

    @cached_property
    def _inner(self) -> Any:
        if self._pickled:
            return pickle.loads(self._pickled)
        with progress.working():
            return self._load()

    def _load(self) -> Any:
        try:
            import transformers
        except ImportError:
            raise UsageError(
                f"The tokenizer {self._name} needs transformers; run `pip install transformers`."
            ) from None
        folder = Path(self._name).expanduser()
        cure = "Set data.tokenizer to bytes, a hub name or a folder with tokenizer files."
        try:
            if folder.is_dir():
                inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            else:
                inner = load_from_hub(self._name, self._revision, self._cache)
        except LauncherError:
            raise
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
        if tokens := self._changes.special_tokens:
            inner.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
        if self._changes.template is not None:
            inner.chat_template = self._changes.template
        self._as_loaded = {
            name: getattr(inner, name) for name in ("chat_template", "eos_token", "eos_token_id")
        }
        self._complete(inner)
        return inner

    def _complete(self, inner: Any) -> None:
        """Give the tokenizer the chat template and the end token that are stated outside its own files."""
        folder, eos_token = _local_folder(self._name, self._revision), self._changes.eos_token
        if folder and self._changes.template is None:
            template = tokenizer_folder.processor_template(
                folder, tokenizer_has_one=bool(inner.chat_template)
            )
            inner.chat_template = template or inner.chat_template
        if eos_token and eos_token not in inner.get_added_vocab():
            raise UsageError(
                f"data.eos_token is {eos_token}, which is no special token of the tokenizer {self._name}. "
                "Correct it, or list it in data.special_tokens too."
            )
        if eos_token is not None:
            inner.eos_token = eos_token or None
        elif folder and inner.eos_token is None:
            inner.eos_token = tokenizer_folder.find_end_token(folder, inner)

    @cached_property
    def _backend(self) -> Any:
        backend = self._inner.backend_tokenizer
        backend.no_truncation()  # a tokenizer.json can have either switched on
        backend.no_padding()
        return backend

    @cached_property
    def _added(self) -> dict[int, str]:
        return {token: text for text, token in self._inner.get_added_vocab().items()}

    def _count_token_bytes(self) -> list[int]:
        backend, counts = self._backend, [0] * self.vocab_size
        is_byte_level = '"ByteLevel"' in json.dumps(json.loads(backend.to_str())["decoder"])
        # A decoder drops the space before a text's first word, so each token is decoded after another.
        before = backend.encode("a", add_special_tokens=False).ids[:1]
        offset = len(backend.decode(before, skip_special_tokens=False).encode())
        for text, token in backend.get_vocab(with_added_tokens=False).items():
            if is_byte_level:  # each character spells one byte
                counts[token] = len(text)
            elif _BYTE_FALLBACK.fullmatch(text):
                counts[token] = 1
            else:
                decoded = backend.decode([*before, token], skip_special_tokens=False)
                counts[token] = len(decoded.encode()) - offset
        for token, added in backend.get_added_tokens_decoder().items():
            counts[token] = 0 if added.special else len(added.content.encode())
        return counts

    def _check_args(self) -> None:
        template = self._inner.chat_template or ""
        words = re.findall(r"\w+", json.dumps(template).replace("\\n", " "))
        for name in self._changes.args:
            if name not in words or not is_free_argument(self._inner, name):
                raise UsageError(
                    f"data.template_args.{name} is no argument of the chat template. Correct the name, "
                    "leave it out, or name a template that reads it in data.chat_template."
                )

    def _facts(self) -> dict[str, Any]:
        inner, backend = self._inner, self._backend
        self._check_args()
        framed = backend.encode("a")
        vocab_size, loaded = max(inner.get_vocab().values()) + 1, self._as_loaded
        now = {name: getattr(inner, name) for name in ("chat_template", "eos_token")}
        return {
            "vocab_size": vocab_size,
            "bos_ids": framed.ids[: [*framed.special_tokens_mask, 0].index(0)],
            "eos_id": inner.eos_token_id,
            "eos_text": inner.eos_token or "",
            "stop_ids": [token for token in self._stop_ids() if 0 <= token < vocab_size],
            "identity": digest(json.loads(backend.to_str()), loaded["chat_template"], loaded["eos_token_id"])[
                :16
            ],
            "additions": {name: digest(value) for name, value in now.items() if value != loaded[name]},
            "is_chat": bool(inner.chat_template),
            "added_ids": inner.convert_tokens_to_ids(self._changes.special_tokens),
        }

    def _stop_ids(self) -> list[int]:
        """Return the end token, the token that ends the template's answers, and the model's stop tokens."""
        inner, of_model = self._inner, self._changes.stop_ids
        stops = [inner.eos_token_id]
        if inner.chat_template:
            with suppress(Refused):  # a template that wants more must not bar training on plain text
                stops.append(inner.get_added_vocab().get(self.template_for(_NO_CHAT).endings.last))
        if of_model is None and (folder := _local_folder(self._name, self._revision)):
            of_model = tokenizer_folder.stop_ids(folder)
        return [token for token in dict.fromkeys([*stops, *(of_model or [])]) if token is not None]


def _local_folder(name: str, revision: str | None) -> Path | None:
    """Return the tokenizer's own folder, or that in the hub's cache if it has been downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a hub name
        for file in TOKENIZER_FILES[:2]:  # a model's download has fetched its config.json already
            if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(found).parent
    return None


def _files_in(folder: Path | None) -> list[Path]:
    """Return the files of a folder that bear on its tokenizer."""
    if folder is None:
        return []
    patterns = (*tokenizer_folder.FILE_PATTERNS, "additional_chat_templates/*")
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
