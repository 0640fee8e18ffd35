"""Encoding preference pairs: records of `prompt`, `chosen` and `rejected`.

A pair is stored as one document, so that no packing, stream or validation split can part its answers. The
label SECOND_ANSWER marks where the second begins, and a sequence shows the model two documents.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.chat.messages import Conversation, Message
from launcher.data.chat.shared_prompt import (
    is_transcript_of,
    split_conversations,
    split_texts,
    without_prompt,
)
from launcher.data.read.columns import ignoring
from launcher.data.read.fields import Skip, is_empty, main_fields
from launcher.data.read.records import BadRecord, Record, RecordFormat, find_field
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.documents import SECOND_ANSWER
from launcher.data.tokenize.encoder import (
    ANSWER_CUT_OFF,
    NO_LABEL,
    TOO_LONG,
    TRUNCATED,
    EncodedExample,
    Encoder,
    EncodeStats,
)
from launcher.data.tokenize.examples import ExampleReader, as_messages
from launcher.data.tokenize.tokenizer import Tokenizer

Half = str | list[Message]  # a prompt or an answer

_IDENTICAL = "both answers are the same"
_IDENTICAL_ONCE_CUT = "skipped: its answers differ only beyond train.seq_len (raise it)"
_CANNOT_SPLIT = (
    "skipped: a pair cannot be split over sequences (raise train.seq_len, or data.overlong=truncate)"
)


class PreferenceEncoder(Encoder):
    def __init__(
        self, record_format: RecordFormat, tokenizer: Tokenizer, config: DataConfig, seq_len: int
    ) -> None:
        super().__init__(record_format, tokenizer, config, seq_len)
        self._seq_len = seq_len
        self._prompt_field, *self._answer_fields = record_format.fields

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, {"pairs": 1, "seq_len": self._seq_len}]

    def _read(self, record: Record, stats: EncodeStats) -> list[Any]:
        """Return the chosen and the rejected answer, each as the completion of the prompt."""
        values = main_fields(record, RecordFormat("preference", self._answer_fields))
        reader = ExampleReader(record, self.format, self._config)
        reader.check_wanted()
        if is_empty(values[0]):
            raise Skip("empty")
        if values[0] == values[1]:
            raise Skip(_IDENTICAL)
        answers = list(map(reader.read_half, values, self._answer_fields))
        prompt, answers, is_implied = self._separate(self._prompt(record, reader), answers)
        if any(map(is_empty, answers)):
            raise Skip("empty")

        stop = self._stop_after(prompt)
        examples = [
            reader.answered(prompt, answer, self.chat, is_implied or bool(stop)) for answer in answers
        ]
        reader.columns.check_rest(is_plain=not isinstance(examples[0], Conversation))
        written = [text for example in examples for text in self._write(example, stop, reader.notes)]
        if len(written) > 2:
            raise BadRecord(
                "an answer has several turns, and the chat template keeps the reasoning of only the last "
                "(name another in data.chat_template, such as chatml)"
            )
        stats.notes.update(reader.notes)
        return written

    def _prompt(self, record: Record, reader: ExampleReader) -> Half | None:
        key = find_field(record.value, self._prompt_field)
        if key is None or record.value[key] in (None, "", []) or reader.columns.drops(key):
            return None
        return reader.read_half(record.value[key], key)

    def _separate(self, prompt: Half | None, answers: list[Half]) -> tuple[Half, list[Half], bool]:
        """Return the prompt, the answers without it, and whether it is the start that two texts share."""
        texts = [answer for answer in answers if isinstance(answer, str)]
        if len(texts) < 2:
            return *self._separate_chats(prompt, answers), False
        if isinstance(prompt, list):
            return prompt, answers, False
        if prompt is not None and not is_transcript_of(prompt, texts):
            rests = without_prompt(prompt, texts)
            is_own_turn = self.chat and rests != texts and not self._stop_after(prompt)
            return prompt, [rest.lstrip() if is_own_turn else rest for rest in rests], False
        shared, rests = split_texts(*texts)
        if not shared.strip():
            raise self._no_prompt()
        return shared, [*rests], True

    def _separate_chats(self, prompt: Half | None, answers: list[Half]) -> tuple[Half, list[Half]]:
        asked = as_messages(prompt, "user") if prompt else []
        chats = [as_messages(answer, "assistant") for answer in answers]
        context, rests = split_conversations([], chats) if not asked else self._with_prompt(asked, chats)
        if not context:
            raise self._no_prompt()
        return prompt if prompt and context == asked else context, [*rests]

    def _with_prompt(
        self, prompt: list[Message], answers: list[list[Message]]
    ) -> tuple[list[Message], list[list[Message]]]:
        try:
            return split_conversations(prompt, answers)
        except BadRecord as fault:
            split_conversations([], answers)  # if the answers disagree too, that is the fault to report
            fix = ignoring([*self._config.ignore_columns, self._prompt_field])
            raise BadRecord(f"{fault} (to use only the conversations, add {fix})") from None

    def _no_prompt(self) -> BadRecord:
        return BadRecord(
            f"it has no {self._prompt_field!r} (data.prompt_field names another field), and its answers do "
            "not begin with a prompt that they share"
        )

    def _shortened(self, encoded: Iterator[EncodedExample], stats: EncodeStats) -> Iterator[EncodedExample]:
        """Join each two answers into one document that fits a sequence. The longer is cut first."""
        for chosen, rejected in zip(encoded, encoded, strict=True):
            ids, labels = (chosen.ids, rejected.ids), (chosen.labels, rejected.labels)
            fits = sum(map(len, ids)) <= self._seq_len
            limit = max(self._seq_len // 2, self._seq_len - min(map(len, ids)))
            if any(map(self._lacks_labels, labels)):
                stats.notes[NO_LABEL] += 1
            elif np.array_equal(*ids):
                stats.notes[f"skipped: {_IDENTICAL}"] += 1
            elif not fits and self._config.overlong == "split":
                stats.notes[_CANNOT_SPLIT] += 1
            elif not fits and self._config.overlong == "drop":
                stats.notes[TOO_LONG] += 1
            elif any(self._lacks_labels(one[:limit]) for one in labels):
                stats.notes[ANSWER_CUT_OFF] += 1
            elif np.array_equal(ids[0][:limit], ids[1][:limit]):
                stats.notes[_IDENTICAL_ONCE_CUT] += 1
            else:
                if not fits:
                    stats.notes[TRUNCATED] += 1
                marked = [IGNORE], labels[0][1:limit], [SECOND_ANSWER], labels[1][1:limit]
                yield EncodedExample(
                    chosen.record, np.concatenate([one[:limit] for one in ids]), np.concatenate(marked)
                )
