"""Finding the assistant's turns in a rendered conversation, with no help from the template."""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

Message = dict[str, Any]

_PROBE = "\ue000probe\ue001"  # from Unicode's private use area, so no real text shares an end with it


def assistant_spans(
    render: Callable[[Sequence[Message]], str],
    messages: Sequence[Message],
    turns: Sequence[int],
    stop: re.Pattern[str],
) -> tuple[str, list[tuple[int, int]]]:
    """The rendered text, and the characters of each of `turns` up to the end of its stop token.

    A turn is whatever changes when the message is swapped for a probe. That holds for templates that trim
    the text, add tool calls or rewrite earlier turns, where comparing rendered prefixes does not.
    """
    text = render(messages)
    spans = []
    for turn in turns:
        probed = render([*messages[:turn], {"role": "assistant", "content": _PROBE}, *messages[turn + 1 :]])
        before, found, after = probed.partition(_PROBE)
        if not found:
            raise ValueError("the chat template leaves out an assistant turn")
        start = len(commonprefix([text, before]))
        end = len(text) - len(commonprefix([text[start:][::-1], after[::-1]]))
        ending = stop.match(text, end)
        spans.append((start, ending.end() if ending else end))
    return text, spans
