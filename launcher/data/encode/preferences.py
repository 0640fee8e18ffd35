"""From rows of `prompt`, `chosen` and `rejected` to pairs of documents.

A pair is stored as one document, so that no packing, stream or held-out split can part its answers. The label
SECOND_ANSWER marks where the second begins, and a row shows the model two documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.encode.documents import SECOND_ANSWER
from launcher.data.encode.encoder import ANSWER_CUT_OFF, NO_LABEL, TOO_LONG, TRUNCATED, Encoded, Encoder
from launcher.data.encode.fields import main_fields, optional
from launcher.data.encode.messages import read_message
from launcher.data.encode.tally import Tally
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.read.records import BadRecord, Record, RecordFormat, plain_name
from launcher.data.rows import IGNORE

_CANNOT_SPLIT = "skipped: a pair cannot be split over rows (raise train.seq_len, or data.overlong=truncate)"


class PreferenceEncoder(Encoder):
    def __init__(
        self, record_format: RecordFormat, tokenizer: Tokenizer, config: DataConfig, seq_len: int
    ) -> None:
        super().__init__(record_format, tokenizer, config, seq_len)
        self._prompt_field, self._seq_len = config.prompt_field or "prompt", seq_len
        self._answers = RecordFormat("preference", record_format.fields[-2:])
        self._completions = [
            Encoder(RecordFormat("pair", [self._prompt_field, name]), tokenizer, config, seq_len)
            for name in self._answers.fields
        ]
        self.chat = self._completions[0].chat

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, {"pairs": 1, "seq_len": self._seq_len}]

    def _example(self, record: Record, tally: Tally) -> list[Any]:
        """Each answer as the completion of the prompt."""
        answers = [[one] if isinstance(one, dict) else one for one in main_fields(record, self._answers)]
        prompt, answers = _without_repeats(optional(record.value, self._prompt_field), answers)
        if prompt is None:
            raise BadRecord(
                f"it has no {self._prompt_field!r} (data.prompt_field names another field), and its answers "
                "are not conversations that begin alike"
            )
        taken = set(map(plain_name, [self._prompt_field, *self._answers.fields]))
        others = {name: value for name, value in record.value.items() if plain_name(name) not in taken}
        examples, tallies = [], (Tally(), Tally())
        for encoder, answer, own in zip(self._completions, answers, tallies, strict=True):
            fields = others | dict(zip(encoder.format.fields, (prompt, answer), strict=True))
            examples.append(encoder._example(replace(record, value=fields), own))
        tally.notes += tallies[0].notes | tallies[1].notes  # they count rows, not answers
        return examples

    def _tokenised(self, records: Sequence[Record], tally: Tally) -> Iterator[Encoded]:
        pairs = self._examples(records, tally)
        return self._encoded([(record, example) for record, pair in pairs for example in pair])

    def _shortened(self, encoded: Iterator[Encoded], tally: Tally) -> Iterator[Encoded]:
        """Joins the answers, which come in turn. Truncation cuts the longer one first."""
        for (record, *chosen), (_, *rejected) in zip(encoded, encoded, strict=True):
            ids, labels = zip(chosen, rejected, strict=True)
            fits = sum(map(len, ids)) <= self._seq_len
            limit = max(self._seq_len // 2, self._seq_len - min(map(len, ids)))
            if any(map(self._lacks_labels, labels)):
                tally.notes[NO_LABEL] += 1
            elif not fits and self._config.overlong == "split":
                tally.notes[_CANNOT_SPLIT] += 1
            elif not fits and self._config.overlong == "drop":
                tally.notes[TOO_LONG] += 1
            elif any(self._lacks_labels(one[:limit]) for one in labels):
                tally.notes[ANSWER_CUT_OFF] += 1
            else:
                if not fits:
                    tally.notes[TRUNCATED] += 1
                marked = [IGNORE], labels[0][1:limit], [SECOND_ANSWER], labels[1][1:limit]
                yield record, np.concatenate([one[:limit] for one in ids]), np.concatenate(marked)


def _without_repeats(prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
    """Many data sets give each answer as a whole conversation. What both begin with is then the prompt."""
    if not all(isinstance(answer, list) and answer for answer in answers):
        return prompt, answers
    chosen, rejected = answers
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if isinstance(prompt, list) and prompt:
        if chosen[:shared][: len(prompt)] != prompt:
            return prompt, answers
        shared = len(prompt)
    else:
        roles = [read_message(message)["role"] for message in chosen[:shared]]
        if "user" not in roles or (prompt is not None and roles[0] == "assistant"):  # they follow the prompt
            return prompt, answers
    return chosen[:shared], [chosen[shared:], rejected[shared:]]
