"""What became of the records of a source."""

import json
import shlex
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.messages import counted

_MOST = 16  # notes in a summary


@dataclass
class Tally:
    """What became of the records."""

    notes: Counter[str] = field(default_factory=Counter)
    labelled: int = 0  # tokens
    top_id: int = -1
    top_place: str = ""
    top_token: str | None = None  # its text, if it is one of the tokenizer's added tokens

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tally":
        return replace(cls(**fields), notes=Counter(fields["notes"]))

    def add(self, later: "Tally") -> None:
        self.notes += later.notes
        self.labelled += later.labelled
        if later.top_id > self.top_id:
            self.top_id, self.top_place, self.top_token = later.top_id, later.top_place, later.top_token

    def summary(self) -> str:
        """Return the most frequent notes as one line."""
        notes = sorted(self.notes.items(), key=lambda item: (-item[1], item[0]))
        parts = [f"{counted(count, 'row')} {note}" for note, count in notes[:_MOST]]
        if len(notes) > len(parts):
            parts.append(f"and {counted(len(notes) - len(parts), 'other note')}")
        return "; ".join(parts)

    def check_labelled(self, source: str) -> None:
        if not self.labelled:
            raise UsageError(
                f"{source} has no token to predict ({self.summary() or 'no row has a label'}). "
                "Check the file, the field names and train.seq_len."
            )

    def check_vocabulary(self, vocab_size: int | None) -> None:
        if vocab_size is None or self.top_id < vocab_size:
            return
        cure = (
            "Use the model's own tokenizer (data.tokenizer), or raise model.vocab_size if the model has no "
            "model.path."
        )
        if self.top_token:
            cure = f"It is {self.top_token}; to grow the model for it, add {adding_token(self.top_token)}."
        raise UsageError(
            f"{self.top_place}: the token id {self.top_id} is outside the model's vocabulary of "
            f"{vocab_size}. {cure}"
        )


def adding_token(token: str) -> str:
    """The override, quoted for Hydra and for a shell."""
    return shlex.quote(f"data.special_tokens=[{json.dumps(token, ensure_ascii=False)}]")
