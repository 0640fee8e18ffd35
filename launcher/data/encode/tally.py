"""What became of the records of a source."""

from collections import Counter
from dataclasses import dataclass, field

from launcher.errors import UsageError
from launcher.messages import counted


@dataclass
class Tally:
    """What became of the records."""

    notes: Counter[str] = field(default_factory=Counter)
    labelled: int = 0  # tokens
    top_id: int = -1
    top_place: str = ""

    def summary(self) -> str:
        return "; ".join(f"{counted(n, 'row')} {note}" for note, n in sorted(self.notes.items()))

    def check_labelled(self, source: str) -> None:
        if not self.labelled:
            raise UsageError(
                f"{source} has no token to predict ({self.summary() or 'no row has a label'}). "
                "Check the file, the field names and train.seq_len."
            )

    def check_vocabulary(self, vocab_size: int | None) -> None:
        if vocab_size is not None and self.top_id >= vocab_size:
            raise UsageError(
                f"{self.top_place}: the token id {self.top_id} is outside the model's vocabulary of "
                f"{vocab_size}. Use the model's own tokenizer (data.tokenizer), or raise model.vocab_size."
            )
