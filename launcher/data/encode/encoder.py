"""From records to documents: their tokens, and which of those are supervised."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.encode.chat import Conversation, Transcript
from launcher.data.encode.documents import Documents, Ids
from launcher.data.encode.examples import Labelled, Skip, Texts, parse
from launcher.data.encode.tally import Tally
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.read.records import Record, RecordFormat, size_of
from launcher.data.rows import IGNORE
from launcher.errors import UsageError

Encoded = tuple[Record, Ids, Ids]  # with its ids and its labels


def take(records: Iterator[Record], size: int) -> list[Record]:
    """The next records, until they hold `size` characters."""
    batch = []
    while size > 0 and (record := next(records, None)):
        batch.append(record)
        size -= max(size_of(record.value), 16)  # so that a batch of empty records ends too
    return batch


def make_encoder(
    record_format: RecordFormat, tokenizer: Tokenizer | None, config: DataConfig, seq_len: int
) -> "Encoder":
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

    @property
    def identity(self) -> list[Any]:
        """All that the tokens of given records depend on."""
        tokenizer, overlong = self._tokenizer and self._tokenizer.identity, self._config.overlong
        return [self.format.kind, self.format.fields, tokenizer, self.chat, overlong, self._limit]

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

        is_label = documents.targets != IGNORE
        tally.labelled += int(np.count_nonzero(is_label) - np.count_nonzero(is_label[documents.starts]))
        for array in (documents.tokens, documents.targets):
            if array[top := array.argmax()] > tally.top_id:
                tally.top_place = kept[bounds.searchsorted(top, "right") - 1].rough_place
                tally.top_id = int(array[top])
        return documents, [record for record in kept if record.opens]

    def _tokenised(self, records: Sequence[Record], tally: Tally) -> Iterator[Encoded]:
        examples = [(record, example) for record in records if (example := self._parse(record, tally))]
        # All texts in one call, which the tokenizer spreads over the cores.
        texts = [text for _, example in examples if isinstance(example, list) for text in example]
        transcripts = [example for _, example in examples if isinstance(example, Transcript)]
        if texts:
            ids = iter(self._tokenizer.encode(texts))
        if transcripts:
            chats = self._tokenizer.encode_transcripts(transcripts)
        for record, example in examples:
            if isinstance(example, Labelled):
                yield record, example.ids, example.labels
            elif isinstance(example, Transcript):
                tokens, supervised = next(chats)
                yield record, tokens, np.where(supervised, tokens, IGNORE)
            else:
                yield self._framed(record, [next(ids) for _ in example])

    def _parse(self, record: Record, tally: Tally) -> Texts | Transcript | Labelled | None:
        try:
            example = parse(record, self.format, self.chat)
            if isinstance(example, Conversation):
                return self._tokenizer.transcribe(example)
            return example
        except Skip as reason:
            tally.notes[f"skipped: {reason}"] += 1
        except ValueError as error:
            if not self._config.skip_bad_rows:
                raise record.refusal(error) from None
            tally.notes["skipped: malformed"] += 1
        return None

    def _framed(self, record: Record, parts: list[Ids]) -> Encoded:
        """A text, or a prompt and its completion, between the tokens that begin and end a document."""
        bos, eos = [], []
        if record.opens:
            bos = self._tokenizer.bos_ids
        if record.closes and (eos_id := self._tokenizer.eos_id) not in (None, *parts[-1][-1:].tolist()):
            eos = [eos_id]
        ids = np.concatenate([bos, *parts, eos], dtype=np.int32, casting="unsafe")
        if self.format.kind == "text":
            return record, ids, ids
        labels = ids.copy()
        labels[: len(bos) + len(parts[0])] = IGNORE
        return record, ids, labels

    def _shortened(self, encoded: Iterator[Encoded], tally: Tally) -> Iterator[Encoded]:
        limit, overlong = self._limit, self._config.overlong
        for record, ids, labels in encoded:
            if limit and not (record.opens and record.closes):
                raise UsageError(
                    f"data.overlong={overlong} would lose nearly all of {record.origin.name}, "
                    "which is one document; set data.text_unit=paragraph or line."
                )
            if not limit or len(ids) <= limit:
                if len(ids):
                    yield record, ids, labels
            elif overlong == "drop":
                tally.notes["skipped: longer than train.seq_len"] += 1
            else:
                tally.notes["truncated: longer than train.seq_len"] += 1
                yield record, ids[:limit], labels[:limit]
