"""A conversation, and the text that it becomes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Span = tuple[int, int]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    turns: list[int]  # the messages to learn from
    tools: list[Any] | None = None
    args: dict[str, Any] = field(default_factory=dict)  # for the template
    call_texts: dict[int, str] = field(default_factory=dict)  # by message: tool calls that came as text

    def with_calls_as_text(self) -> "Conversation":
        """For a template that has no form for tool calls."""
        messages = list(self.messages)
        for turn, text in self.call_texts.items():
            messages[turn] = {"role": "assistant", "content": text}
        return Conversation(messages, self.turns, self.tools, self.args)


@dataclass(frozen=True)
class Transcript:
    text: str
    spans: list[Span]  # the characters to learn
    notes: frozenset[str] = frozenset()  # what the user should know of this row, each to follow "3 rows"

    def supervised(self, begins: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.bool_]:
        """Which tokens overlap a span, given the characters at which each begins and ends."""
        beyond = len(self.text) + 1
        starts, stops = np.array([*sorted(self.spans), (beyond, beyond)]).T
        return starts[np.maximum.accumulate(stops).searchsorted(begins, "right")] < ends
