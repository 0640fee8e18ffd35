"""From records to documents: their tokens, and which of those are supervised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.encode.chat import Conversation, Transcript
from launcher.data.encode.documents import Documents, Ids
from launcher.data.encode.examples import Labelled, Row, documents_of
from launcher.data.encode.fields import Skip
from launcher.data.encode.tally import Tally
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.read.records import ALPACA, Record, RecordFormat, size_of
from launcher.data.rows import IGNORE
from launcher.errors import UsageError

Encoded = tuple[Record, Ids, Ids]  # with its ids and its labels

NO_LABEL = "skipped: no token has a label"
ANSWER_CUT_OFF = "skipped: cut off before the answer begins (raise train.seq_len)"
TOO_LONG = "skipped: longer than train.seq_len"
TRUNCATED = "truncated: longer than train.seq_len"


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


def make_encoder(
    record_format: RecordFormat, tokenizer: Tokenizer | None, config: DataConfig, seq_len: int
) -> "Encoder":
    if record_format.kind == "preference":
        from launcher.data.encode.preferences import PreferenceEncoder

        assert tokenizer
        return PreferenceEncoder(record_format, tokenizer, config, seq_len)
    return Encoder(record_format, tokenizer, config, seq_len)


class Encoder:
    def __init__(
        self, record_format: RecordFormat, tokenizer: Tokenizer | None, config: DataConfig, seq_len: int
    ) -> None:
        """`tokenizer` is None for input_ids rows."""
        self.format, self._config = record_format, config
        self._tokenizer: Any = tokenizer
        wants_chat = config.chat is True or (config.chat == "auto" and bool(tokenizer and tokenizer.is_chat))
        self.chat = record_format.kind == "messages" or (record_format.kind == "pair" and wants_chat)
        self.dtype = "uint16" if tokenizer and tokenizer.vocab_size <= 2**16 else "int32"
        self._limit = None if config.overlong == "split" else seq_len
        self._gap = ""  # between a prompt and its completion
        if record_format == ALPACA and not (config.prompt_field or config.completion_field):
            self._gap = "\n\n"

    @property
    def identity(self) -> list[Any]:
        """All that the tokens of given records depend on."""
        config, tokenizer = (
            self._config,
            self._tokenizer and [self._tokenizer.identity, self._tokenizer.additions],
        )
        layout = [self.format.kind, self.format.fields, self._gap]
        return [*layout, tokenizer, self.chat, config.template_args, config.overlong, self._limit]

    def encode(self, records: Sequence[Record], tally: Tally) -> Documents:
        return self.encode_traced(records, tally)[0]

    def encode_traced(self, records: Sequence[Record], tally: Tally) -> tuple[Documents, list[Record]]:
        """The documents, and for each of their `starts` the record that it came from."""
        encoded = list(self._shortened(self._tokenised(records, tally), tally))
        if not encoded:
            return Documents(np.empty(0, self.dtype), None, np.empty(0, np.int64)), []
        kept, ids, labels = zip(*encoded, strict=True)
        bounds = np.cumsum([0, *map(len, ids)])
        documents = Documents(
            np.concatenate(ids, dtype=self.dtype, casting="unsafe"),
            None if self.format.kind == "text" else np.concatenate(labels, dtype=np.int32),
            bounds[:-1][[record.opens for record in kept]],
        )

        is_label = documents.targets >= 0
        tally.labelled += int(np.count_nonzero(is_label) - np.count_nonzero(is_label[documents.starts]))
        for array in (documents.tokens, documents.targets):
            if array[top := array.argmax()] > tally.top_id:
                tally.top_place = kept[bounds.searchsorted(top, "right") - 1].rough_place
                tally.top_id = int(array[top])
                tally.top_token = self._tokenizer and self._tokenizer.added_token(tally.top_id)
        return documents, [record for record in kept if record.opens]

    def _tokenised(self, records: Sequence[Record], tally: Tally) -> Iterator[Encoded]:
        return self._encoded(self._examples(records, tally))

    def _encoded(self, examples: list[tuple[Record, Any]]) -> Iterator[Encoded]:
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
                yield from ((record, *document) for document in documents_of(example))
            elif isinstance(example, str):
                before, after = self._frame(record, tokens := next(ids), example)
                tokens = _join(before, tokens, after)
                yield record, tokens, tokens
            else:
                tokens, supervised = next(chats)
                labels = np.where(supervised, tokens, IGNORE)
                if isinstance(example, Joined):
                    open_ended = replace(record, closes=not example.has_stop)
                    before, after = self._frame(open_ended, tokens, example.transcript.text)
                    tokens, labels = (
                        _join(before, tokens, after),
                        _join([IGNORE] * len(before), labels, after),
                    )
                yield record, tokens, labels

    def _examples(self, records: Sequence[Record], tally: Tally) -> list[tuple[Record, Any]]:
        examples = []
        for record in records:
            try:
                examples.append((record, self._example(record, tally)))
            except Skip as reason:
                tally.notes[f"skipped: {reason}"] += 1
            except ValueError as error:
                if not self._config.skip_bad_rows:
                    raise record.refusal(error) from None
                tally.notes["skipped: malformed"] += 1
        return examples

    def _example(self, record: Record, tally: Tally) -> Any:
        row = Row(record, self.format)
        stop = ""
        if self.chat and self.format.kind == "pair" and isinstance(row.prompt, str):
            stop = self._tokenizer.stop_after(row.prompt)  # if the prompt has been through the template
        example: Any = row.example(self.chat and not stop)
        if isinstance(example, Conversation):
            example = self._tokenizer.transcribe(example)
            row.notes |= example.notes
        elif isinstance(example, list):
            example = self._plain(example, stop)
        tally.notes.update(row.notes)
        tally.count_unused(row.unused)
        return example

    def _plain(self, texts: list[str], stop: str) -> str | Joined:
        if len(texts) == 1:
            return texts[0]
        prompt, completion = texts
        if not stop:
            prompt += self._gap
        elif not completion.rstrip().endswith(stop):
            completion += stop
        text = prompt + completion
        return Joined(Transcript(text, [(len(prompt), len(text))]), bool(stop))

    def _frame(self, record: Record, ids: Ids, text: str) -> tuple[list[int], list[int]]:
        """The tokens that begin and end a document, unless its text has them."""
        tokenizer, before, after = self._tokenizer, [], []
        if record.opens and ids[: len(tokenizer.bos_ids)].tolist() != tokenizer.bos_ids:
            before = tokenizer.bos_ids
        has_eos = tokenizer.eos_text and text.rstrip().endswith(tokenizer.eos_text)
        if record.closes and tokenizer.eos_id is not None and not has_eos:
            after = [tokenizer.eos_id]
        return before, after

    def _shortened(self, encoded: Iterator[Encoded], tally: Tally) -> Iterator[Encoded]:
        limit, overlong = self._limit, self._config.overlong
        for record, ids, labels in encoded:
            if limit and not (record.opens and record.closes):
                raise UsageError(
                    f"data.overlong={overlong} would lose nearly all of {record.origin.name}, "
                    "which is one document; set data.text_unit=paragraph or line."
                )
            if self._lacks_labels(labels):
                tally.notes[NO_LABEL] += 1
            elif not limit or len(ids) <= limit:
                if len(ids):
                    yield record, ids, labels
            elif overlong == "drop":
                tally.notes[TOO_LONG] += 1
            elif self._lacks_labels(labels[:limit]):
                tally.notes[ANSWER_CUT_OFF] += 1
            else:
                tally.notes[TRUNCATED] += 1
                yield record, ids[:limit], labels[:limit]

    def _lacks_labels(self, labels: Ids) -> bool:
        """Nothing predicts a document's first token."""
        return self.format.kind != "text" and not np.any(labels[1:] != IGNORE)


def _join(*parts: Ids | list[int]) -> Ids:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")
