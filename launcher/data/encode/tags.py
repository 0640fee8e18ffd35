"""A rendered conversation, and where each message lies in it.

The conversation is rendered a second time, with tags put into its texts. A tag is digits, which no filter
changes. It goes inside any white space and markup at a text's ends, which templates trim and test for.
"""

import re
from enum import IntEnum

from launcher.data.encode.chat import Conversation, Message, Span
from launcher.data.encode.template import ChatTemplate

_EDGE = r"\s|<[^<>\s]{1,64}>|/\w{1,16}"  # such as <tool_response> and /nothink
_EDGE_REVERSED = re.compile(r"(?:\s|>[^<>\s]{1,64}<|\w{1,16}/)*+")
_OPENS = re.compile(r"(\{%[-+]?)\s*generation\s*([-+]?%\})")
_CLOSES = re.compile(r"(\{%[-+]?)\s*endgeneration\s*([-+]?%\})")
_NOTHING = "if true %}{% endif"  # a statement that takes over a block's control of white space


class Tag(IntEnum):
    BEGIN = 0  # of a message's content
    END = 1
    REASONING = 2
    OPEN = 3  # of a {% generation %} block
    CLOSE = 4


class TaggedChat:
    def __init__(self, template: ChatTemplate, chat: Conversation) -> None:
        self.template, self._tools = template, chat.tools
        endings = template.endings
        self.answer_stop = _any_of(endings.last, endings.earlier)
        self.any_stop = _any_of(endings.last, endings.earlier, endings.call)
        messages = [_without(self.answer_stop, message) for message in chat.messages]
        self.messages, self.text = template.accepted_form(messages, chat.tools)

        self._prefix = "7301946528"
        while self._prefix in self.text:
            self._prefix += "1"
        self._pattern = re.compile(rf"{self._prefix}(\d)(\d{{8}})")
        self._edge = re.compile(rf"(?:(?!{self.any_stop.pattern})(?:{_EDGE}))*+")
        self.tagged = [self._with_tags(number, message) for number, message in enumerate(self.messages)]

        self.places: dict[tuple[int, Tag], int] = {}  # by message; one that the template leaves out has none
        self.marked: list[Span] = []  # the template's own {% generation %} blocks
        self._find_tags()

    def prompt_after(self, tagged: list[Message]) -> str:
        """What follows the last of these messages, up to the end of the generation prompt."""
        return self._pattern.split(self.template.render(tagged, self._tools, prompt=True))[-1]

    def words(self, number: int, since: int = 0) -> list[int]:
        """Where the words of a message begin and end."""
        found = (self.places.get((number, tag), -1) for tag in (Tag.REASONING, Tag.BEGIN, Tag.END))
        return [at for at in found if at >= since]

    def is_answer(self, number: int) -> bool:
        return self.messages[number]["role"] == "assistant"

    def has_content(self, number: int) -> bool:
        return self.tagged[number].get("content") != self.messages[number].get("content")

    def shows_content(self, number: int) -> bool:
        return (number, Tag.BEGIN) in self.places or (number, Tag.END) in self.places

    def loses_content(self, number: int) -> bool:
        return self.has_content(number) and not self.shows_content(number)

    def loses_reasoning(self, number: int) -> bool:
        if self.tagged[number].get("reasoning_content") != self.messages[number].get("reasoning_content"):
            return (number, Tag.REASONING) not in self.places
        # A thought that is written in the content takes one of its ends with it.
        return ((number, Tag.BEGIN) in self.places) != ((number, Tag.END) in self.places)

    def _find_tags(self) -> None:
        opens, closes = self._tag(Tag.OPEN), self._tag(Tag.CLOSE)
        source = _OPENS.sub(rf"\1 generation %}}{opens}{{% {_NOTHING} \2", self.template.source)
        source = _CLOSES.sub(rf"\1 {_NOTHING} %}}{closes}{{% endgeneration \2", source)
        parts = self._pattern.split(self.template.render(self.tagged, self._tools, source=source))
        if "".join(parts[::3]) != self.text:
            raise ValueError("the chat template rewrites a message so that the turns cannot be told apart")
        at = opened = 0
        for before, kind, number in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
            at += len(before)
            tag = Tag(int(kind))
            if tag is Tag.OPEN:
                opened = at
            elif tag is Tag.CLOSE:
                self.marked.append((opened, at))
            else:
                self.places.setdefault((int(number), tag), at)

    def _with_tags(self, number: int, message: Message) -> Message:
        message = dict(message)
        head, words, tail = self._split(message.get("reasoning_content", ""))
        if words:
            message["reasoning_content"] = head + self._tag(Tag.REASONING, number) + words + tail
        head, words, tail = self._split(message.get("content", ""))
        # Without tags in an empty question or result, the answer to it could not be found.
        if words or message["role"] not in ("assistant", "system", "developer"):
            begin, end = self._tag(Tag.BEGIN, number), self._tag(Tag.END, number)
            message["content"] = head + begin + words + end + tail
        return message

    def _split(self, text: str) -> tuple[str, str, str]:
        """The markup that a text begins with, its words, and the markup that it ends with."""
        start = self._edge.match(text).end()  # type: ignore[union-attr]
        stop = len(text) - _EDGE_REVERSED.match(text[start:][::-1]).end()  # type: ignore[union-attr]
        if start == stop:  # the middle of markup such as <tool_response></tool_response>
            start = stop = max(text.rfind("</"), 0) or len(text.rstrip())
        return text[:start], text[start:stop], text[stop:]

    def _tag(self, tag: Tag, number: int = 0) -> str:
        return f"{self._prefix}{tag:d}{number:08}"


def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker) for marker in markers if marker) or "(?!)")


def _without(stop: re.Pattern[str], message: Message) -> Message:
    """An answer that ends with its stop token would get a second from the template."""
    content = message.get("content", "").rstrip()
    if message["role"] == "assistant":
        for match in stop.finditer(content):
            if match.end() == len(content):
                return {**message, "content": content[: match.start()]}
    return message
