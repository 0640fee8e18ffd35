"""Finding the assistant's turns in a rendered conversation, with no help from the template."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]

_PROBE = "\ue000probe\ue001"  # from Unicode's private use area, so no real text shares an end with it


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    turns: list[int]  # the messages to learn from
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Transcript:
    text: str
    spans: list[tuple[int, int]]  # the characters of each turn to learn, up to the end of its stop token

    def supervised(self, begins: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.bool_]:
        """Which tokens overlap a span, given the characters at which each begins and ends."""
        found = np.zeros(len(begins), bool)
        for start, stop in self.spans:
            found |= (ends > start) & (begins < stop)
        return found


def transcribe(
    render: Callable[[Sequence[Message]], str], chat: Conversation, stop: re.Pattern[str]
) -> Transcript:
    """Render the conversation, and find its turns in the text.

    A turn is whatever changes when the message is swapped for a probe. That holds for templates that trim
    the text, add tool calls or rewrite earlier turns, where comparing rendered prefixes does not.
    """
    text = render(chat.messages)
    spans = []
    for turn in chat.turns:
        messages = list(chat.messages)
        messages[turn] = {"role": "assistant", "content": _PROBE}
        before, found, after = render(messages).partition(_PROBE)
        if not found:
            raise ValueError("the chat template leaves out an assistant turn")
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        if ending := stop.match(text, end):
            end = ending.end()
        spans.append((start, end))
    return Transcript(text, spans)


def _shared(text: str, prefix: str) -> int:
    """How many characters the two begin with in common."""
    if text.startswith(prefix):  # the usual case, and far quicker
        return len(prefix)
    return len(commonprefix([text, prefix]))  # noqa: RUF071
