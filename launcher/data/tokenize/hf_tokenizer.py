"""Hugging Face tokenizers, with the chat template and stop tokens that their model's folder states.

AutoTokenizer misses some of those: AutoProcessor has its own places for the chat template, and `generate`
takes its stop tokens from generation_config.json or config.json.
"""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.common import progress
from launcher.common.errors import LauncherError, UsageError
from launcher.data.cache import Cache, digest, stamp
from launcher.data.chat.messages import Conversation, Transcript
from launcher.data.chat.template import ChatTemplate, Refused, is_free_argument
from launcher.data.chat.transcribe import transcribe
from launcher.data.remote.repository import TOKENIZER_FILES, Repository, in_turn
from launcher.data.sequences import Ids

_FACTS_VERSION = 3
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's token for one byte
_NO_CHAT = Conversation([], [])

_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
# Of every file that bears on a tokenizer, in this module or in AutoTokenizer.
FILE_PATTERNS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "tekken.json"),
    *("vocab*", "merges*", "*.model", "*.tiktoken", "config.json", "generation_config.json"),
    *_PROCESSOR_CONFIGS,
)

_USUAL_END_TOKENS = ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>")

# In an outage transformers takes these for absent, and gives another tokenizer with no error.
_OPTIONAL = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
# AutoProcessor and `generate` take a chat template and stop tokens from these.
_OF_THE_MODEL = (
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "generation_config.json",
)


@dataclass(frozen=True)
class Changes:
    """The changes that a config makes to a tokenizer."""

    template: str | None = None  # its text
    args: dict[str, Any] = field(default_factory=dict)  # for the template
    special_tokens: list[str] = field(default_factory=list)
    eos_token: str | None = None  # "" for none
    stop_ids: list[int] | None = None  # in place of those in the model's folder


UNCHANGED = Changes()


class HfTokenizer:
    """A tokenizer of transformers, which is loaded only when it is needed.

    transformers takes seconds to import, so a run whose tokens are cached reads only a few cached facts.
    """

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
        """Return the state for a worker, which then reads no file and imports transformers only for chats."""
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
        """Return the template for a conversation, whose own arguments win over the config's."""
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
        fix = "Set data.tokenizer to bytes, a hub name or a folder with tokenizer files."
        try:
            if folder.is_dir():
                inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            else:
                inner = load_from_hub(self._name, self._revision, self._cache)
        except LauncherError:
            raise
        except Exception as error:  # the hub, the parsers and the converters each have their own
            reason = str(error).strip().partition("\n")[0].rstrip(". ")
            raise UsageError(f"Cannot load the tokenizer {self._name}: {reason}. {fix}") from None
        # From a model's config alone, transformers makes a tokenizer that turns every text into nothing.
        if len(inner) <= len(inner.all_special_ids):
            raise UsageError(f"{self._name} holds no tokenizer. {fix}")
        if not hasattr(inner, "backend_tokenizer"):
            raise UsageError(
                f"The tokenizer {self._name} has no tokenizer.json form. Train on input_ids instead."
            )
        tokens = self._changes.special_tokens
        if tokens:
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
            template = processor_template(folder, tokenizer_has_one=bool(inner.chat_template))
            inner.chat_template = template or inner.chat_template
        if eos_token and eos_token not in inner.get_added_vocab():
            raise UsageError(
                f"data.eos_token is {eos_token}, which is no special token of the tokenizer {self._name}. "
                "Correct it, or list it in data.special_tokens too."
            )
        if eos_token is not None:
            inner.eos_token = eos_token or None
        elif folder and inner.eos_token is None:
            inner.eos_token = find_end_token(folder, inner)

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
        identity = digest(json.loads(backend.to_str()), loaded["chat_template"], loaded["eos_token_id"])
        now = {name: getattr(inner, name) for name in ("chat_template", "eos_token")}
        return {
            "vocab_size": vocab_size,
            "bos_ids": framed.ids[: [*framed.special_tokens_mask, 0].index(0)],
            "eos_id": inner.eos_token_id,
            "eos_text": inner.eos_token or "",
            "stop_ids": [token for token in self._stop_ids() if 0 <= token < vocab_size],
            "identity": identity[:16],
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
        folder = _local_folder(self._name, self._revision)
        if of_model is None and folder:
            of_model = model_stop_ids(folder)
        return [token for token in dict.fromkeys([*stops, *(of_model or [])]) if token is not None]


def _local_folder(name: str, revision: str | None) -> Path | None:
    """Return the tokenizer's own folder, or that in the hub's cache if it has been downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a hub name
        for file in TOKENIZER_FILES[:2]:  # a model's download has fetched its config.json already
            found = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(found, str):
                return Path(found).parent
    return None


def _files_in(folder: Path | None) -> list[Path]:
    """Return the files of a folder that bear on its tokenizer."""
    if folder is None:
        return []
    patterns = (*FILE_PATTERNS, "additional_chat_templates/*")
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def processor_template(folder: Path, *, tokenizer_has_one: bool) -> str | None:
    """Return the chat template that AutoProcessor has and AutoTokenizer misses, if it is the one to use.

    A model with a processor is loaded through that, so its template wins over the tokenizer's.
    """
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_CONFIGS)
    if tokenizer_has_one and not has_processor:
        return None
    in_config = _read_json(folder / "processor_config.json").get("chat_template")
    return in_config or _read_json(folder / "chat_template.json").get("chat_template")


def model_stop_ids(folder: Path) -> list[int]:
    """Return the ids at which transformers' `generate` stops."""
    return _end_ids(_read_json(folder / "generation_config.json")) or _end_ids(
        _read_json(folder / "config.json")
    )


def find_end_token(folder: Path, tokenizer: Any) -> str | None:
    """Find an end token for a tokenizer that names none, as a bare tokenizer.json does.

    It is the model's, or else the only added token with one of the usual names.
    """
    added = {token_id: text for text, token_id in tokenizer.get_added_vocab().items()}
    for token_id in (*_end_ids(_read_json(folder / "config.json")), *model_stop_ids(folder)):
        if token_id in added:  # a config that was left at its class's default may name an ordinary token
            return added[token_id]
    usual = [text for text in _USUAL_END_TOKENS if text in added.values()]
    return usual[0] if len(usual) == 1 else None


def as_ids(stated: int | list[int] | None) -> list[int]:
    """Return the value of an `eos_token_id` field as a list."""
    if stated is None:
        return []
    return list(stated) if isinstance(stated, list) else [stated]


def _end_ids(config: dict[str, Any]) -> list[int]:
    text_config = config.get("text_config") or {}
    return as_ids(config.get("eos_token_id")) or as_ids(text_config.get("eos_token_id"))


def _read_json(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Fix it, or download it again.") from None


def load_from_hub(name: str, revision: str | None, cache: Cache) -> Any:
    """Load a tokenizer from the hub, or from the hub's cache alone if that gives the same one.

    transformers lists the repository at every load, which only one process of a node should do.
    """
    from huggingface_hub import is_offline_mode
    from transformers import AutoTokenizer

    load = partial(AutoTokenizer.from_pretrained, name, trust_remote_code=False)
    if is_offline_mode():
        return load(revision=revision)
    repository = Repository(name, "data.tokenizer", *TOKENIZER_FILES, revision=revision)
    fetched = []

    def fetch() -> str:
        for file in (*TOKENIZER_FILES, *_OPTIONAL, *_OF_THE_MODEL):
            repository.file(file)
        try:
            fetched.append(in_turn(name, partial(load, revision=repository.commit)))
        except OSError as error:  # transformers' word for any fault, and the cache's for a bad disk
            raise ValueError(str(error)) from None
        return _fingerprint(fetched[0])

    expected = cache.value("hub-tokenizers", [name, repository.commit, _OF_THE_MODEL], fetch)
    if not fetched:
        with suppress(Exception):  # the hub's cache has lost a file, for which each parser has its own
            local = load(revision=repository.commit, local_files_only=True)
            if _fingerprint(local) == expected:
                return local
        fetch()
    return fetched[0]


def _fingerprint(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return digest(backend and backend.to_str(), tokenizer.chat_template, tokenizer.eos_token_id)
