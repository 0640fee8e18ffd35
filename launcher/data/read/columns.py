"""Accounting for the columns of a record: each is used, or known to be irrelevant, or refused.

The tables of names come from the dataset registries of other trainers and from widely used datasets. A name
that is in none of them is unknown, and the user must say what it means.
"""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from launcher.config.data import DataConfig
from launcher.data.read.fields import FOR_PAIRS, decoded, holds_pair, is_empty, messages_or_text, sample
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field, plain_name

# The columns that have a meaning with no key, by that meaning.
USUAL_NAMES = {
    "system": ("system", "system_prompt", "system_message"),
    "context": ("context",),
    "input": ("input",),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
    "weight": ("weight", "sample_weight", "loss_weight"),
}
# The keys by which a message says whether it carries the loss.
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training")
MASKED_KEY = "masked"  # says the opposite
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_COPY_LENGTH = 20  # characters; a shorter text may occur in an example by chance
_PROSE = re.compile(r"\w[^\w\s]?\s+\S|[^\x00-\u2e7f]{4}")  # two words, or a script with no spaces
_SWITCHES = ("on", "off", "true", "false", "none", "low", "medium", "high")
_PASSAGE_WORDS = 30  # a text this long is more than a description, whatever its column is called
# In a record of the key's kind that has the key's column, these columns only say how it was made.
_PROVENANCE = {
    ("messages", "prompt_id"): ("prompt",),  # UltraChat
    ("messages", "gen_input_configs"): ("intent", "knowledge", "qualityexplanation"),  # Magpie
    ("pair", "gen_input_configs"): ("intent", "knowledge", "qualityexplanation"),
    ("text", "seed_data"): ("prompt",),  # Cosmopedia
}
_SHORT_PARTS = ("answer", "finalanswer", "input", "context", "system", "systemprompt")
_NEEDS_TEMPLATE = ("history", "tools", "documents", "reasoning", "template_args")


def _names(text: str) -> frozenset[str]:
    return frozenset(map(plain_name, text.split()))


_MEANINGFUL = _names(
    "labels attention_mask seq_lengths position_ids name refusal tool_calls function_call tool_call_id "
    + " ".join([*(name for names in USUAL_NAMES.values() for name in names), *WEIGHT_KEYS, *TOKEN_MASKS])
    + f" {MASKED_KEY} prompt"
)

# A name that ends with one of these words describes an example and is no part of it.
_METADATA_ENDINGS = _names("""
    id ids uid uuid guid qid idx index indices key no num hash sha md5 checksum digest fingerprint
    source src origin provenance dataset corpus collection split subset partition shard dump snapshot crawl
    url uri link domain host site path file filename dir ext extension offset line row page repo
    date time timestamp datetime year at created added updated modified published version
    language lang locale script langs country license licence copyright author annotator contributor
    category subcategory categories topic subtopic subject genre tag keyword type kind format style
    difficulty level model generator teacher name meta metadata remark stats attributes signals
    count length len size tokens words chars bytes ratio fraction perplexity ppl prob probability distance
    views votes upvotes likes stars seed temperature moderation toxicity cluster
""")
_METADATA_BEGINNINGS = _names("num n meta metadata")
_METADATA = _names("""
    title info extra_info meta_info skill ability channel turn turns audience seed_data
    warcinfo hexsha used_in_training in_gsm8k_train custom_instruction skip_prompt_formatting
    toxic redacted state hashed_ip header turn_identifier finish_reason usage logprobs annotations
    cache_control signature markdown gen_input_configs input_quality
    llama_guard_2 instruct_reward expected_answer ground_truth constraints special_tokens_mask offset_mapping
""")
_SCORES = _names("score scores rating ratings rank quality")
_VERDICTS = _names("label labels kto reward rewards correct correctness weight weights mask loss preference")
# Together these name a demand on the answer, as target_language does.
_OF_ANSWER, _DEMANDS = _names("target tgt output response answer"), _names("language lang style format level")
_SIDES = _names("chosen rejected")
_MEDIA = _names("image images img imgs picture photo video videos audio audios speech wav pixel")
# Beside a `text` column, these show that the text is only a part of the example.
_PARTS = _names("""
    prompt instruction question query problem input context passage system history messages
    completion response answer answers output target solution summary code translation chosen rejected
    image images audio video
""")


@lru_cache(maxsize=4096)
def is_metadata(name: str, of_pair: bool = False) -> bool:
    """Return True if a column of this name does not bear on training. `of_pair`: in a preference pair."""
    words = _words(name)
    if plain_name(name) in _METADATA or not words or words[0] == "unnamed":  # pandas' index
        return True
    if is_media(name):
        return False
    has_side = bool(_SIDES & set(words))
    words = [word for word in words if word not in _SIDES]
    # The columns of a pair themselves say which answer is the better one.
    if words and (of_pair or has_side) and words[-1] in _SCORES | {"margin"}:
        return True
    if has_side and words in (["reward"], ["rewards"]):
        return True
    if not words or (_VERDICTS & set(words) and words[-1] != "model"):
        return False
    if words[-1] in _SCORES:  # a bare score may mark a bad answer; language_score is a filter's leftover
        return len(words) > 1
    if words[0] in ("is", "has") or words[-1] in _PARTS or (words[0] in _OF_ANSWER and words[-1] in _DEMANDS):
        return False
    ends_so = {words[-1], words[-1].removesuffix("s")} & _METADATA_ENDINGS
    return bool(ends_so) or (len(words) > 1 and words[0] in _METADATA_BEGINNINGS)


@lru_cache(maxsize=4096)
def is_media(name: str) -> bool:
    """Return True for a name such as `images`, `audio_path` or `image_url`."""
    words = _words(name)
    if words and words[-1] in ("url", "urls", "path", "paths", "file", "files", "bytes", "values", "base"):
        words = words[:-1]
    return bool(words) and words[-1] in _MEDIA


def is_part_of_example(name: str) -> bool:
    return plain_name(name) in _PARTS


def is_meaningful(name: str) -> bool:
    """Return True if a column or a message key of this name changes the tokens by default."""
    return plain_name(name) in _MEANINGFUL


def _words(name: str) -> list[str]:
    """Split a name such as `promptID`, `prompt-id` or `prompt_id_2` into words, without digits and signs."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


_MEANINGS = {plain_name(name): meaning for meaning, names in USUAL_NAMES.items() for name in names}


class UnknownInput(Exception):
    """Something in a record has no known meaning. The record is not malformed, so it is never skipped."""


class Columns:
    """The columns of one record. It remembers which were read, so that the rest can be checked."""

    def __init__(
        self, record: Record, record_format: RecordFormat, config: DataConfig, numeric: Sequence[str] = ()
    ) -> None:
        self._values: dict[str, Any] = record.value if isinstance(record.value, dict) else {}
        self._format, self._config = record_format, config
        self._named = {plain_name(name): meaning for name, meaning in config.columns.items()}
        self._ignored = set(map(plain_name, config.ignore_columns))
        self._read = set(map(plain_name, [*record_format.fields, *numeric]))
        self._claimed = self._read | self._named.keys() | self._ignored

    def items(self, meaning: str, usual: bool = True) -> list[tuple[str, Any]]:
        """Return the filled columns of a meaning: first those that the user named, then `usual` ones."""
        found: list[tuple[str, Any]] = []
        if not (usual or self._named):
            return found
        for name, value in self._values.items():
            plain = plain_name(name)
            is_usual = usual and plain not in self._claimed and _MEANINGS.get(plain) == meaning
            if (is_usual or self._named.get(plain) == meaning) and not is_empty(value):
                if not (is_usual and _is_switch(name, value)):
                    found.append((name, value))
                self._read.add(plain)
        return sorted(found, key=lambda item: plain_name(item[0]) not in self._named)

    def get(self, name: str) -> Any:
        """Return a column by its own name, or None if it is empty or the user has said what it is."""
        key = find_field(self._values, name)
        if key is None or plain_name(name) in self._claimed or is_empty(self._values[key]):
            return None
        self._read.add(plain_name(name))
        return self._values[key]

    def drops(self, key: str) -> bool:
        """Return True if data.ignore_columns has exactly this name, so that the column is never read."""
        return plain_name(key) in self._ignored

    def ignores(self, key: str) -> bool:
        """Return True if data.ignore_columns has this name, or a pattern that matches it."""
        patterns = self._config.ignore_columns
        return self.drops(key) or any(fnmatchcase(key.lower(), pattern.lower()) for pattern in patterns)

    def ignoring(self, *names: str) -> str:
        """Return the override that adds these names to data.ignore_columns."""
        return ignoring([*self._config.ignore_columns, *names])

    def check_rest(self, is_plain: bool) -> None:
        """Refuse the unread columns that may matter. `is_plain`: no chat template writes the example."""
        names = [name for name in self._values if plain_name(name) not in self._read]
        if self._format.kind == "text" and not self._named:  # the quick way for a large corpus
            names = [name for name in names if not is_metadata(name)]
        rest = {name: self._values[name] for name in names if not self.ignores(name)}
        rest = {name: value for name, value in rest.items() if not is_empty(value)}
        for name in rest:
            meaning = self._named.get(plain_name(name))
            if meaning:
                raise UnknownInput(self._has_no_place(name, meaning, is_plain))
            if is_media(name) and self._format.kind != "text":
                raise BadRecord(
                    f"the column {name!r} holds images, audio or video, which are not supported (if the "
                    f"text makes sense without them, add {self.ignoring(name)})"
                )
        rest = {name: value for name, value in rest.items() if not self._is_irrelevant(name, value)}
        if not rest:
            return
        used = [text for name in self._values if plain_name(name) in self._read for text in self._texts(name)]
        unknown = [name for name in rest if not self._is_copy(name, used)]
        if "chosen" in self._values and "chosen" not in unknown and not self.ignores("chosen"):
            unknown = [name for name in unknown if name != "rejected"]  # the chosen answer is what is learnt
        if unknown:
            raise UnknownInput(self._refusal(unknown, is_plain))

    def _is_irrelevant(self, name: str, value: Any) -> bool:
        plain, kind = plain_name(name), self._format.kind
        if kind == "ids":  # the tokens are the example, so only another value for each token can add to it
            value = decoded(value)
            is_per_token = isinstance(value, list) and bool(value) and isinstance(value[0], int | float)
            if plain == "tokentypeids":
                return not (is_per_token and any(value))
            return is_metadata(name) or not (is_per_token or _is_false_label(plain, value))
        if _is_switch(name, value) or any(plain in _PROVENANCE.get((kind, key), ()) for key in self._values):
            return True
        if is_metadata(name, kind == "preference"):
            return kind == "text" or not _is_passage(value)
        if kind != "text":
            is_tag = plain == "task" and not _PROSE.search(str(value))
            return is_tag or (plain == "mask" and value == "User")  # NeMo's way to say what we do anyway
        if _is_false_label(plain, value) or _MEANINGS.get(plain) == "system":
            return False
        # A document stands alone, and corpora have metadata of every name. Only more text can belong to it.
        if self._config.field or plain == "description":
            return True
        is_prose = isinstance(value, str | list) and any(map(_PROSE.search, self._texts(name)))
        return not (is_part_of_example(name) or is_prose)

    def _is_copy(self, name: str, used: list[str]) -> bool:
        """Return True if the example holds the column's text already, as UltraChat's holds its `prompt`."""
        texts, whole = self._texts(name), "\n".join(used)
        if not texts:
            return False
        if plain_name(name) == "text" and all(part in texts[0] for part in used):
            return True  # the same example in some prompt format, as in Alpaca
        # Other short texts, and the choices of a question, may occur in the example by chance.
        is_short_part = plain_name(name) in _SHORT_PARTS and not isinstance(self._values[name], list)
        shortest = 1 if is_short_part or self._format.kind == "text" else _COPY_LENGTH
        return all(text in used or (len(text) >= shortest and text in whole) for text in texts)

    def _texts(self, name: str) -> list[str]:
        value = self._values[name]
        if type(value) is int and plain_name(name).endswith("answer"):
            value = str(value)
        with suppress(BadRecord):
            value = messages_or_text(value)
        return [" ".join(text.split()) for text in _strings(value) if text.strip()]

    def _has_no_place(self, name: str, meaning: str, is_plain: bool) -> str:
        ignore = self.ignoring(name)
        if is_plain and self._format.kind in ("pair", "preference") and meaning in _NEEDS_TEMPLATE:
            return (
                f"the column {name!r} can be written only by a chat template, and this example goes through "
                f"none. Set data.chat=true (and data.chat_template=chatml if the tokenizer has no template), "
                f"or leave the column out with {ignore}"
            )
        if meaning in ("chosen", "rejected"):
            return f"data.columns.{name}={meaning} is for preference pairs; {FOR_PAIRS}"
        fields = " and ".join(map(repr, self._format.fields))
        return (
            f"data.columns.{name}={meaning} has no place in an example that is read from {fields}. Name the "
            f"example's halves with data.prompt_field and data.completion_field, or use {ignore} instead"
        )

    def _refusal(self, unknown: list[str], is_plain: bool) -> str:
        meaning = _MEANINGS.get(plain_name(unknown[0]))
        if is_plain and self._format.kind in ("pair", "preference") and meaning in _NEEDS_TEMPLATE:
            return self._has_no_place(unknown[0], meaning, is_plain)
        names, fields = ", ".join(map(repr, unknown)), " and ".join(map(repr, self._format.fields))
        subject, them = ("the column", "it") if len(unknown) == 1 else ("the columns", "them")
        fixes = [f"To train without {them}, add {self.ignoring(*unknown)}"]
        if self._format.kind == "text":
            fixes.append("To learn an answer to a prompt, set data.prompt_field and data.completion_field")
        elif self._format.kind != "ids":
            fixes.append(
                f"To use {'it' if len(unknown) == 1 else 'one'}, give its meaning in data.columns, as in "
                f"data.columns.{unknown[0]}=context (or input, system, history, reasoning, tools, label)"
            )
        if self._format.kind != "preference" and holds_pair(self._values):
            fixes.append(f"Or, {FOR_PAIRS}")
        return (
            f"the example is read from {fields}, and {subject} {names} may change what it means "
            f"({unknown[0]!r} is {sample(self._values[unknown[0]])}). {'. '.join(fixes)}"
        )


def ignoring(names: list[str]) -> str:
    """Return the override that ignores these names, quoted for Hydra and for a shell."""
    items = [
        name if re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        for name in names
    ]
    return shlex.quote(f"data.ignore_columns=[{','.join(items)}]")


def _is_switch(name: str, value: Any) -> bool:
    """Return True for a column such as `reasoning: on`, which says how an answer was made."""
    return _MEANINGS.get(plain_name(name)) == "reasoning" and str(value).lower() in _SWITCHES


def _is_passage(value: Any) -> bool:
    return (
        isinstance(value, str) and not value.startswith(("{", "[")) and len(value.split()) >= _PASSAGE_WORDS
    )


def _is_false_label(plain: str, value: Any) -> bool:
    return _MEANINGS.get(plain) == "label" and str(value).lower() == "false"


def _strings(value: Any) -> Iterator[str]:
    """Yield the texts in a value, without the roles of its messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in ("role", "from", "type")])
