"""Finding the part of a rendered conversation that the model itself must write.

A turn runs from where the generation prompt ends through its stop token. The prompt is rendered from the few
messages before the turn, so the cost is linear in the conversation's length.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import IntEnum

from launcher.data.chat.messages import Conversation, Message, Span
from launcher.data.chat.template import ChatTemplate, Refused, shared_start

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
    """A rendered conversation, and where each message lies in it.

    The conversation is rendered a second time, with tags put into its texts. A tag is digits, which no filter
    changes. It goes inside any white space and markup at a text's ends, which templates trim and test for.
    """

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
        """Return the text from the end of the last message to the end of the generation prompt."""
        return self._pattern.split(self.template.render(tagged, self._tools, prompt=True))[-1]

    def words(self, number: int, since: int = 0) -> list[int]:
        """Return the offsets, from `since` on, at which a message's reasoning and content begin or end."""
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
        """Split a text into its leading markup, its words and its trailing markup."""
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
    """Remove a stop token from the end of an answer, since the template would add a second."""
    content = message.get("content", "").rstrip()
    if message["role"] == "assistant":
        for match in stop.finditer(content):
            if match.end() == len(content):
                return {**message, "content": content[: match.start()]}
    return message


@dataclass(frozen=True)
class Turn:
    """Where one assistant turn lies in the rendered text."""

    number: int  # of its message
    start: int
    end: int
    limit: int  # nothing from here on can be the turn's
    prefill: str  # the end of the generation prompt, if the text lacks it
    stop: str  # the stop token, if the text lacks it


class TurnFinder:
    def __init__(self, chat: TaggedChat) -> None:
        self._chat, self._template, self._text = chat, chat.template, chat.text
        self._supplied = sorted(at for (number, _), at in chat.places.items() if not chat.is_answer(number))
        questions = [number for number, message in enumerate(chat.messages) if message["role"] == "user"]
        self._last_question, self._last = max(questions, default=-1), len(chat.messages) - 1

    def turns(self) -> Iterator[Turn]:
        chat = self._chat
        system = [message for message in chat.tagged[:1] if message["role"] in ("system", "developer")]
        question: list[Message] = []
        since: list[Message] = []  # what has followed it, from the previous turn on
        anchor = done = 0  # where the last supplied words end, and where the previous turn does
        for number, message in enumerate(chat.tagged):
            if not chat.is_answer(number):
                anchor = max(anchor, chat.places.get((number, Tag.END), 0))
                since.append(message)
                if message["role"] == "user":
                    question, since = [message], []
                continue
            prompt = self._template.generation_prompt
            if question and anchor >= done:
                with suppress(Refused):  # it may not take so few messages for a conversation
                    prompt = chat.prompt_after([*system, *question, *since])
            turn = self._turn(number, max(anchor, done), prompt)
            yield turn
            done, since = turn.end, [message]
            if "tool_calls" in message and message.get("content"):
                since = [{**message, "content": ""}]  # Gemma 4 would put it after the tools' results

    def _turn(self, number: int, anchor: int, prompt: str) -> Turn:
        limit = self._limit(number, anchor)
        start, prefill = self._start(number, anchor, limit, prompt)
        if number < self._last_question or self._chat.is_answer(max(number - 1, 0)):
            prefill = ""  # a template may shorten its history, and the model sees that too

        end, stop = self._stop_after(number, start, limit), ""
        if number == self._last:
            end, stop = self._last_end(start, end)
        elif end is None:
            end = self._open_end(number, start, limit)
        if self._is_followed_by_answer(number):
            limit -= len(self._text[end:limit].lstrip())
        return Turn(number, start, end, limit, prefill, stop)

    def _limit(self, number: int, anchor: int) -> int:
        """Return where the next message's words begin."""
        at = bisect_right(self._supplied, anchor)
        limits = [len(self._text), *self._supplied[at : at + 1]]
        following = self._next_shown(number)
        if following is not None:
            limits += self._chat.words(following, anchor)
        return min(limits)

    def _start(self, number: int, anchor: int, limit: int, prompt: str) -> tuple[int, str]:
        """Return where the generation prompt ends in the text, and the end of it that the text lacks."""
        words = min([limit, *self._chat.words(number, anchor)])
        start, missing = self._match(prompt, anchor, words)
        if prompt and missing == prompt and words < limit:  # no header, as a greeting may have none
            return words, missing
        thought = self._template.thought_marker
        if thought and self._text.endswith(f"{thought}\n", 0, start) and self._text.startswith("\n<", start):
            start += 1  # in an empty thought the two line ends are one token, which the prompt has begun
        return start, missing

    def _match(self, prompt: str, begin: int, end: int) -> tuple[int, str]:
        if self._text.startswith(prompt, begin, end):
            return begin + len(prompt), ""
        wanted, found = self._template.pieces(prompt), self._template.pieces(self._text[begin:end])
        first, at, size = SequenceMatcher(None, wanted, found, autojunk=False).find_longest_match()
        shared, thought = wanted[first : first + size], self._template.thought_marker
        if first + size < len(wanted) and thought in shared:  # a thought that goes another way is the model's
            size = shared.index(thought)
        return begin + len("".join(found[: at + size])), "".join(wanted[first + size :])

    def _stop_after(self, number: int, start: int, limit: int) -> int | None:
        """Return where the turn's stop token ends, or None if it has none."""
        words = self._words_end(number, start, limit)
        if "tool_calls" not in self._chat.messages[number]:
            match = self._chat.answer_stop.search(self._text, words, limit)
            return match and match.end()
        ends = [match.end() for match in self._chat.any_stop.finditer(self._text, words, limit)]
        if self._is_followed_by_answer(number):
            return min(ends, default=None)
        return max(ends, default=None)  # each of several calls may be closed as a turn is

    def _last_end(self, start: int, end: int | None) -> tuple[int, str]:
        """Return where the conversation's last turn ends, and the stop token that it lacks."""
        endings, eos, close = self._template.endings, self._template.eos, len(self._text.rstrip())
        if end is None:
            if "tool_calls" in self._chat.messages[-1] and endings.call:
                return max(start, close), endings.call
            return max(start, close), endings.last or eos
        if eos and self._text[end:].strip() == eos:  # Phi adds it, and generation may wait for either
            return close, ""
        return end, ""

    def _open_end(self, number: int, start: int, limit: int) -> int:
        """Return where a turn ends that has no stop token before the next speaker's header."""
        words = self._words_end(number, start, limit)
        # Such a header begins as the assistant's does, or else on a line of its own.
        opener = next(filter(str.strip, self._template.pieces(self._template.generation_prompt)), "")
        at = self._text.rfind(opener, words, limit)
        if at >= 0 and self._template.marker.fullmatch(opener):
            return at
        message = self._chat.messages[number]
        if "tool_calls" in message:
            return max(words, self._text.rfind("\n", words, limit), self._calls_end(number, start, limit))
        content = message.get("content", "").strip()
        at = self._text.find(content, start, limit)
        if at >= 0:
            return max(words, at + len(content))
        return words

    def _calls_end(self, number: int, start: int, limit: int) -> int:
        """Return where a turn's tool calls end, by comparing it with the same turn rendered last."""
        question = [{"role": "user", "content": "?"}]
        try:
            prompt = self._template.render(question, prompt=True)
            alone = self._template.render([*question, self._chat.messages[number]])
        except Refused:
            return start
        own, found = map(self._template.pieces, (alone.removeprefix(prompt), self._text[start:limit]))
        return start + len("".join(shared_start(own, found)).rstrip())

    def _words_end(self, number: int, start: int, limit: int) -> int:
        return max([start, *(at for at in self._chat.words(number, start) if at <= limit)])

    def _next_shown(self, number: int) -> int | None:
        """Return the number of the next message that the template does not leave out."""
        chat, later = self._chat, range(number + 1, self._last + 1)
        return next((n for n in later if chat.is_answer(n) or not chat.loses_content(n)), None)

    def _is_followed_by_answer(self, number: int) -> bool:
        following = self._next_shown(number)
        return following is not None and self._chat.is_answer(following)
