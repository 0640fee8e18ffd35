"""Encoding records as documents: their tokens, their labels, and counts of what was skipped."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.data import DataConfig
from launcher.data.chat.messages import Conversation, Transcript
from launcher.data.chat.transcribe import adding_token, for_bytes
from launcher.data.read.columns import UnknownInput, is_meaningful
from launcher.data.read.fields import Skip, main_fields, numbers
from launcher.data.read.records import Record, RecordFormat, size_of
from launcher.data.sequences import IGNORE, Ids, Values
from launcher.data.tokenize.documents import RECORD_BYTE, Documents
from launcher.data.tokenize.examples import Example, ExampleReader, Labelled, answer_gap
from launcher.data.tokenize.source_map import Mark
from launcher.data.tokenize.tokenizer import ByteTokenizer, Tokenizer

_MOST = 16  # notes in a summary

NO_LABEL = "skipped: no token has a label"
ANSWER_CUT_OFF = "skipped: cut off before the answer begins (raise train.seq_len)"
TOO_LONG = "skipped: longer than train.seq_len"
TRUNCATED = "truncated: longer than train.seq_len"
_ONE_FOR_EACH_ANSWER = (
    "made into several examples, since the chat template keeps an answer's reasoning only until the next turn"
)
_EXPECTED = re.compile(rf"skipped: (empty|its .* is (false.*|0))|{re.escape(_ONE_FOR_EACH_ANSWER)}")

log = logging.getLogger(__name__)


@dataclass
class EncodeStats:
    """Counts from encoding a source: what was skipped or cut, the labelled tokens, and the largest id."""

    notes: Counter[str] = field(default_factory=Counter)
    labelled: int = 0  # tokens
    top_id: int = -1
    top_place: str = ""
    top_token: str | None = None  # its text, if it is one of the tokenizer's added tokens

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EncodeStats":
        return replace(cls(**fields), notes=Counter(fields["notes"]))

    def add(self, later: "EncodeStats") -> None:
        self.notes += later.notes
        self.labelled += later.labelled
        if later.top_id > self.top_id:
            self.top_id, self.top_place, self.top_token = later.top_id, later.top_place, later.top_token

    def summary(self) -> str:
        """Return the most frequent notes as one line."""
        notes = sorted(self.notes.items(), key=lambda item: (-item[1], item[0]))
        parts = [f"{counted(count, 'example')} {note}" for note, count in notes[:_MOST]]
        if len(notes) > len(parts):
            parts.append(f"and {counted(len(notes) - len(parts), 'other note')}")
        return "; ".join(parts)

    def report(self, title: str) -> None:
        """Log the notes, if any. They are a warning unless all are what the data ask for."""
        if self.notes:
            is_expected = all(_EXPECTED.fullmatch(note) for note in self.notes)
            log.log(logging.INFO if is_expected else logging.WARNING, "%s: %s", title, self.summary())

    def check_labelled(self, source: str) -> None:
        if not self.labelled:
            raise UsageError(
                f"{source} has no token to predict ({self.summary() or 'no example has a label'}). "
                "Check the file, the field names and train.seq_len."
            )

    def check_vocabulary(self, vocab_size: int | None) -> None:
        if vocab_size is None or self.top_id < vocab_size:
            return
        fix = (
            "Use the model's own tokenizer (data.tokenizer), or raise model.vocab_size if the model has no "
            "model.path."
        )
        if self.top_token:
            fix = f"It is {self.top_token}; to grow the model for it, add {adding_token(self.top_token)}."
        raise UsageError(
            f"{self.top_place}: the token id {self.top_id} is outside the model's vocabulary of "
            f"{vocab_size}. {fix}"
        )


class EncodedBatch(NamedTuple):
    documents: Documents
    marks: list[Mark]
    stats: EncodeStats


class EncodedExample(NamedTuple):
    """One document, with the record that it came from."""

    record: Record
    ids: Ids
    labels: Ids
    columns: Mapping[str, Values] = {}  # those of objective.columns that have a value for each token

    def cut(self, length: int) -> "EncodedExample":
        columns = {name: values[:length] for name, values in self.columns.items()}
        return EncodedExample(self.record, self.ids[:length], self.labels[:length], columns)


@dataclass(frozen=True)
class Joined:
    """A prompt and its completion as one text, with no template."""

    transcript: Transcript
    has_stop: bool  # the chat's own, so that it needs no end token


def take(records: Iterator[Record], size: int, least: int = 16) -> list[Record]:
    """Return the next records, until they hold `size` characters. Each counts for at least `least`."""
    batch = []
    while size > 0 and (record := next(records, None)):
        batch.append(record)
        size -= max(size_of(record.value), least)
    return batch


class Encoder:
    """Turns records of one format into documents.

    `tokenizer` is None for input_ids. `columns` are numeric columns to carry with the tokens.
    """

    def __init__(
        self,
        record_format: RecordFormat,
        tokenizer: Tokenizer | None,
        config: DataConfig,
        seq_len: int,
        columns: Sequence[str] = (),
    ) -> None:
        self.format, self._config, self.columns = record_format, config, list(dict.fromkeys(columns))
        self._tokenizer: Any = tokenizer
        wants_chat = config.chat is True or (config.chat == "auto" and bool(tokenizer and tokenizer.is_chat))
        has_halves = record_format.kind in ("pair", "preference", "prompt")
        self.chat = record_format.kind == "messages" or (has_halves and wants_chat)
        self.dtype = "uint16" if tokenizer and tokenizer.vocab_size <= 2**16 else "int32"
        self._limit = None if config.overlong == "split" else seq_len

    @property
    def identity(self) -> list[Any]:
        """Every setting that the tokens of a record depend on, for cache keys."""
        config = self._config
        tokenizer = self._tokenizer and [self._tokenizer.identity, self._tokenizer.additions]
        layout: list[Any] = [self.format.kind, self.format.fields, answer_gap(self.format, config)]
        # Ignoring any other column only lifts a refusal, and must not make a stream count as changed.
        dropped = sorted(filter(is_meaningful, config.ignore_columns))
        if config.columns or dropped:
            layout.append([list(config.columns.items()), dropped])
        if self.columns:
            layout.append({"values": self.columns})
        return [*layout, tokenizer, self.chat, config.template_args, config.overlong, self._limit]

    def check(self, records: Sequence[Record]) -> None:
        """Refuse what `encode` would refuse in these records, without tokenising them."""
        self._examples(records, EncodeStats())

    def encode(self, records: Sequence[Record]) -> EncodedBatch:
        stats = EncodeStats()
        encoded = list(self._shortened(self._tokenised(self._examples(records, stats)), stats))
        if not encoded:
            documents = Documents(np.empty(0, self.dtype), None, np.empty(0, np.int64), self._values([]))
            return EncodedBatch(documents, [], stats)
        kept, ids, labels, _ = zip(*encoded, strict=True)
        bounds = np.cumsum([0, *map(len, ids)])
        documents = Documents(
            np.concatenate(ids, dtype=self.dtype, casting="unsafe"),
            None if self.format.kind == "text" else np.concatenate(labels, dtype=np.int32),
            bounds[:-1][[record.opens for record in kept]],
            self._values(encoded),
        )

        is_label = documents.targets >= 0
        stats.labelled += int(np.count_nonzero(is_label) - np.count_nonzero(is_label[documents.starts]))
        tokens = documents.tokens
        if documents.are_prompts:
            tokens = np.where(documents.targets == RECORD_BYTE, 0, tokens)
        for array in (tokens, documents.targets):
            top = array.argmax()
            if array[top] > stats.top_id:
                stats.top_place = kept[bounds.searchsorted(top, "right") - 1].rough_place
                stats.top_id = int(array[top])
                stats.top_token = self._tokenizer and self._tokenizer.added_token(stats.top_id)

        firsts = zip(bounds.tolist(), kept, strict=False)
        marks = [Mark(first, record.origin, record.number) for first, record in firsts if record.opens]
        if not kept[0].opens:  # the batch begins in the middle of a text
            marks.insert(0, Mark(0, records[0].origin, records[0].number))
        return EncodedBatch(documents, marks, stats)

    def _values(self, encoded: list[EncodedExample]) -> dict[str, Values]:
        """Return each column's value for each token. An example's own number stands for all its tokens."""
        columns = {}
        for name in self.columns:
            parts = [
                one.columns[name] if name in one.columns else np.full(len(one.ids), numbers(one.record, name))
                for one in encoded
            ]
            columns[name] = np.concatenate([[], *parts], dtype=np.float32)
        return columns

    def _tokenised(self, examples: list[tuple[Record, Any]]) -> Iterator[EncodedExample]:
        # All texts in one call, which the tokenizer spreads over the cores.
        texts = [example for _, example in examples if isinstance(example, str)]
        transcripts = [
            getattr(example, "transcript", example)
            for _, example in examples
            if isinstance(example, Transcript | Joined)
        ]
        if texts:
            ids = iter(self._tokenizer.encode(texts))
        if transcripts:
            chats = self._tokenizer.encode_transcripts(transcripts)
        for record, example in examples:
            if isinstance(example, Labelled):
                yield from (EncodedExample(record, *document) for document in example.documents())
            elif isinstance(example, str):
                tokens = next(ids)
                before, after = self._frame(record, tokens, example)
                tokens = _join(before, tokens, after)
                yield EncodedExample(record, tokens, tokens)
            else:
                tokens, supervised = next(chats)
                labels = np.where(supervised, tokens, IGNORE)
                if isinstance(example, Joined):
                    open_ended = replace(record, closes=not example.has_stop)
                    before, after = self._frame(open_ended, tokens, example.transcript.text)
                    tokens = _join(before, tokens, after)
                    labels = _join([IGNORE] * len(before), labels, after)
                yield EncodedExample(record, tokens, labels)

    def _examples(self, records: Sequence[Record], stats: EncodeStats) -> list[tuple[Record, Any]]:
        examples = []
        for record in records:
            try:
                examples += [(record, example) for example in self._read(record, stats)]
            except Skip as reason:
                stats.notes[f"skipped: {reason}"] += 1
            except UnknownInput as error:
                raise UsageError(f"{record.place}: {error}.") from None
            except ValueError as error:
                if not self._config.skip_bad_rows:
                    raise record.refusal(error) from None
                stats.notes["skipped: malformed"] += 1
        return examples

    def _read(self, record: Record, stats: EncodeStats) -> list[Any]:
        """Return the record's examples, ready to be tokenised. Most records have one."""
        values, reader = (
            main_fields(record, self.format),
            ExampleReader(record, self.format, self._config, self.columns),
        )
        reader.check_wanted()
        stop = self._stop_after(values[0]) if self.format.kind == "pair" else ""
        example = reader.example(self.chat, is_templated=bool(stop))
        reader.columns.check_rest(is_plain=not isinstance(example, Conversation))
        written = self._write(example, stop, reader.notes)
        stats.notes.update(reader.notes)
        return written

    def _stop_after(self, prompt: Any) -> str:
        """Return the token that ends the answer, if the prompt has been through the chat template."""
        return self._tokenizer.stop_after(prompt) if self.chat and isinstance(prompt, str) else ""

    def _write(self, example: Example, stop: str, notes: set[str]) -> list[Any]:
        """Render an example as the texts to tokenise.

        An answer that the template shortens once later turns follow gets a conversation of its own.
        """
        if isinstance(example, Labelled):
            return [example]
        if isinstance(example, list):
            return [self._plain(example, stop)]
        if isinstance(self._tokenizer, ByteTokenizer):
            example = for_bytes(example)
        transcripts = [self._tokenizer.transcribe(example)]
        while shortened := transcripts[0].shortened:
            transcripts.insert(0, self._tokenizer.transcribe(example.up_to(list(shortened))))
            notes.add(_ONE_FOR_EACH_ANSWER)
        for transcript in transcripts:
            notes |= transcript.notes
        return [transcript for transcript in transcripts if transcript.spans] or transcripts

    def _plain(self, texts: list[str], stop: str) -> str | Joined:
        if len(texts) == 1:
            return texts[0]
        prompt, completion = texts
        if stop and not completion.rstrip().endswith(stop):
            completion += stop
        text = prompt + completion
        return Joined(Transcript(text, [(len(prompt), len(text))]), bool(stop))

    def _frame(self, record: Record, ids: Ids, text: str) -> tuple[list[int], list[int]]:
        """Return the tokens to put before and after a document, unless its text has them already."""
        tokenizer, before, after = self._tokenizer, [], []
        if record.opens and ids[: len(tokenizer.bos_ids)].tolist() != tokenizer.bos_ids:
            before = tokenizer.bos_ids
        has_eos = tokenizer.eos_text and text.rstrip().endswith(tokenizer.eos_text)
        if record.closes and tokenizer.eos_id is not None and not has_eos:
            after = [tokenizer.eos_id]
        return before, after

    def _shortened(self, encoded: Iterator[EncodedExample], stats: EncodeStats) -> Iterator[EncodedExample]:
        """Apply data.overlong, and drop the documents that have no label."""
        limit, overlong = self._limit, self._config.overlong
        for one in encoded:
            record, ids, labels, _ = one
            if limit and not (record.opens and record.closes):
                raise UsageError(
                    f"data.overlong={overlong} would lose nearly all of {record.origin.name}, "
                    "which is one document; set data.text_unit=paragraph or line."
                )
            if self._lacks_labels(labels):
                stats.notes[NO_LABEL] += 1
            elif not limit or len(ids) <= limit:
                if len(ids):
                    yield one
            elif overlong == "drop":
                stats.notes[TOO_LONG] += 1
            elif self._lacks_labels(labels[:limit]):
                stats.notes[ANSWER_CUT_OFF] += 1
            else:
                stats.notes[TRUNCATED] += 1
                yield one.cut(limit)

    def _lacks_labels(self, labels: Ids) -> bool:
        """Return True if no token but the first has a label. Nothing predicts the first."""
        return self.format.kind != "text" and not np.any(labels[1:] != IGNORE)


def _join(*parts: Ids | list[int]) -> Ids:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")
