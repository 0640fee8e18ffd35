"""Turning a conversation into its text and the spans to learn, and refusing what the template would lose."""

import json
import shlex
from bisect import bisect_left, bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from launcher.data.chat.messages import Conversation, Span, Transcript, function_of
from launcher.data.chat.template import ChatTemplate, Refused
from launcher.data.chat.turns import TaggedChat, Turn, TurnFinder
from launcher.data.read.columns import UnknownInput, ignoring

_FIX = "name another in data.chat_template, such as chatml"


def transcribe(template: ChatTemplate, chat: Conversation) -> Transcript:
    """Render a conversation, and find the spans to learn.

    Raises ValueError if the template refuses the conversation, or leaves out a part of it.
    """
    for name, description in chat.needs.items():
        if not template.reads(name):
            raise UnknownInput(f"the chat template does not read {description}")
    notes, shortened = set(), []
    stop = template.endings.last
    if stop and stop not in template.tokens:
        notes.add(f"ended by {stop}, at which generation cannot stop (add {adding_token(stop)})")
    if chat.call_texts and not template.writes_calls:
        chat = chat.with_calls_as_text()
        notes.add(f"whose tool calls are learnt as plain text, since the chat template has none ({_FIX})")
    tagged, learnt = TaggedChat(template, chat), set(chat.turns)
    _check_supplied(tagged, chat)

    parts, spans = [], []
    copied = added = 0  # characters of the rendered text, and those put into it
    for turn in TurnFinder(tagged).turns():
        _check_calls(tagged, turn)
        if turn.number not in learnt:
            continue
        lost = _lost_words(tagged, turn.number)
        if lost:
            if turn.number == len(chat.messages) - 1:
                raise _cannot_write(lost)
            shortened.append(turn.number)
            continue
        if _lacks_empty_thought(tagged, turn):
            parts += [tagged.text[copied : turn.start], turn.prefill]
            copied, added = turn.start, added + len(turn.prefill)
        elif turn.prefill:
            notes.add(
                f"whose last answer does not begin with {turn.prefill!r}, as the generation prompt does "
                f"(turn reasoning on or off in data.template_args, or {_FIX})"
            )
        own = _spans(tagged, turn)
        if not own:
            notes.add(f"with a turn outside the chat template's generation marks ({_FIX})")
            continue
        spans += [(start + added, end + added) for start, end in own]
        if turn.stop:
            parts += [tagged.text[copied : turn.end], turn.stop]
            spans.append((turn.end + added, turn.end + added + len(turn.stop)))
            copied, added = turn.end, added + len(turn.stop)
    return Transcript("".join([*parts, tagged.text[copied:]]), spans, frozenset(notes), tuple(shortened))


def for_bytes(chat: Conversation) -> Conversation:
    """Return the chat with only roles and contents, which are all that the byte tokenizer writes."""
    fix = "name a template in data.chat_template, such as chatml"
    for description in chat.needs.values():
        raise UnknownInput(f"the byte tokenizer does not read {description}")
    if any("reasoning_content" in chat.messages[turn] for turn in chat.turns):
        raise ValueError(f"the byte tokenizer has no form for reasoning ({fix})")
    _check_speakers(chat, "")
    written = ("role", "content", "tool_calls")  # it refuses the calls itself
    messages = [{key: message[key] for key in written if key in message} for message in chat.messages]
    return replace(chat, messages=messages, args={})


def _spans(chat: TaggedChat, turn: Turn) -> list[Span]:
    """Return the spans to learn of a turn: all of it, or what the template marks and the stop token."""
    if not chat.marked:
        return [(turn.start, turn.end)]
    first = bisect_right(chat.marked, turn.start, key=lambda span: span[1])
    last = bisect_left(chat.marked, turn.limit, key=lambda span: span[0])
    spans = [(max(start, turn.start), min(end, turn.limit)) for start, end in chat.marked[first:last]]
    if spans:
        stops = [match.span() for match in chat.any_stop.finditer(chat.text, spans[-1][1], turn.end)]
        spans += stops[-1:]
    return spans


def _lacks_empty_thought(chat: TaggedChat, turn: Turn) -> bool:
    """Return True if the generation prompt has an empty thought that the turn lacks, as in Gemma 4."""
    markers, thought = chat.template.marker.findall(turn.prefill), chat.template.thought_marker
    return len(markers) > 1 and markers[0] == thought and not chat.text.startswith(thought, turn.start)


def _check_supplied(tagged: TaggedChat, chat: Conversation) -> None:
    """Refuse a template that leaves out the tools, or what the user, the system or a tool says."""
    if chat.tools and not _writes_tools(tagged):
        raise _cannot_write("the list of tools")
    if not tagged.template.writes_calls and any("tool_calls" in message for message in tagged.messages):
        raise _cannot_write("a tool call")
    for number, message in enumerate(tagged.messages):
        if tagged.loses_content(number) and not tagged.is_answer(number):
            raise _cannot_write(f"message {number + 1}, whose role is {message['role']}")
    _check_speakers(chat, tagged.text)


def _writes_tools(chat: TaggedChat) -> bool:
    with suppress(Refused):  # then it needs them
        return chat.template.render(chat.messages, None) != chat.text
    return True


def _check_speakers(chat: Conversation, text: str) -> None:
    """Refuse a chat between several named users, if the text does not say who speaks."""
    names = {str(one["name"]) for one in chat.messages if one["role"] == "user" and one.get("name")}
    if len(names) > 1 and not all(name in text for name in names):
        raise ValueError(
            "it has several users, and the chat template does not write their names (put each name into its "
            f"message's content, or add {ignoring(['name'])})"
        )


def _check_calls(chat: TaggedChat, turn: Turn) -> None:
    calls = chat.messages[turn.number].get("tool_calls", [])
    for name, count in Counter(str(function_of(call).get("name", "")) for call in calls).items():
        if chat.text.count(name, turn.start, turn.end) >= count:
            continue
        if chat.text.count(name, turn.start) < count or name in chat.text[turn.start : turn.end]:
            raise _cannot_write(f"a call of {name!r} in message {turn.number + 1}")
        raise ValueError(
            f"the chat template writes the call of {name!r} apart from the rest of message "
            f"{turn.number + 1}, so it is unclear what the model must write ({_FIX})"
        )


def _lost_words(chat: TaggedChat, number: int) -> str:
    """Describe the part of an answer that the template leaves out, or return ""."""
    if chat.loses_reasoning(number):
        return f"the reasoning of message {number + 1}"
    if not chat.loses_content(number):
        return ""
    beside = " beside its tool call" if "tool_calls" in chat.messages[number] else ""
    return f"the text of message {number + 1}{beside}"


def _cannot_write(what: str) -> ValueError:
    return ValueError(f"the chat template cannot write {what} ({_FIX})")


def adding_token(token: str) -> str:
    """Return the override that adds a special token, quoted for Hydra and for a shell."""
    return shlex.quote(f"data.special_tokens=[{json.dumps(token, ensure_ascii=False)}]")
