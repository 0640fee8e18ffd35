"""A conversation, and the text that it becomes."""

from dataclasses import dataclass, field, replace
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
    # The message keys and arguments that the template must read, each with the words for a refusal.
    needs: dict[str, str] = field(default_factory=dict)

    def with_calls_as_text(self) -> "Conversation":
        """For a template that has no form for tool calls."""
        messages = list(self.messages)
        for turn, text in self.call_texts.items():
            messages[turn] = {"role": "assistant", "content": text}
        return replace(self, messages=messages, call_texts={})

    def up_to(self, turns: list[int]) -> "Conversation":
        """Return the conversation that ends with the last of `turns`, and learns only those."""
        call_texts = {turn: text for turn, text in self.call_texts.items() if turn <= turns[-1]}
        return replace(self, messages=self.messages[: turns[-1] + 1], turns=turns, call_texts=call_texts)


@dataclass(frozen=True)
class Transcript:
    text: str
    spans: list[Span]  # the characters to learn
    notes: frozenset[str] = frozenset()  # what the user should know of this row, each to follow "3 rows"
    # Turns that are not learnt here, since the template shortens them once the conversation goes on.
    shortened: tuple[int, ...] = ()

    def supervised(self, begins: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.bool_]:
        """Which tokens overlap a span, given the characters at which each begins and ends."""
        beyond = len(self.text) + 1
        starts, stops = np.array([*sorted(self.spans), (beyond, beyond)]).T
        return starts[np.maximum.accumulate(stops).searchsorted(begins, "right")] < ends
