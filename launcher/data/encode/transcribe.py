"""From a conversation to its text, the spans to learn, and a word on all that the template leaves out."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

from launcher.data.encode.chat import Conversation, Span, Transcript
from launcher.data.encode.messages import KNOWN_KEYS, function_of
from launcher.data.encode.tags import TaggedChat
from launcher.data.encode.tally import adding_token
from launcher.data.encode.template import ChatTemplate
from launcher.data.encode.turns import Turn, TurnFinder

_CURE = "name another in data.chat_template, such as chatml"


def transcribe(template: ChatTemplate, chat: Conversation) -> Transcript:
    """Raises ValueError if the template refuses the conversation, or makes an empty answer of a turn."""
    notes = set(_unread(template, chat))
    if chat.call_texts and not template.writes_calls:
        chat = chat.with_calls_as_text()
        notes.add(f"whose tool calls are learnt as plain text, since the chat template has none ({_CURE})")
    tagged, learnt = TaggedChat(template, chat), set(chat.turns)
    for number, message in enumerate(tagged.messages):
        if tagged.loses_content(number) and not tagged.is_answer(number):
            notes.add(_left_out(f"a {message['role']} message"))

    parts, spans = [], []
    copied = added = 0  # characters of the rendered text, and those put into it
    for turn in TurnFinder(tagged).turns():
        if turn.number not in learnt:
            continue
        notes.update(_losses(tagged, turn))
        if _lacks_empty_thought(tagged, turn):
            parts += [tagged.text[copied : turn.start], turn.prefill]
            copied, added = turn.start, added + len(turn.prefill)
        elif turn.prefill:
            notes.add(
                f"whose last answer does not begin with {turn.prefill!r}, as the generation prompt does "
                f"(turn reasoning on or off in data.template_args, or {_CURE})"
            )
        if not (own := _spans(tagged, turn)):
            notes.add(f"with a turn outside the chat template's generation marks ({_CURE})")
            continue
        spans += [(start + added, end + added) for start, end in own]
        if turn.stop:
            parts += [tagged.text[copied : turn.end], turn.stop]
            spans.append((turn.end + added, turn.end + added + len(turn.stop)))
            copied, added = turn.end, added + len(turn.stop)
    return Transcript("".join([*parts, tagged.text[copied:]]), spans, frozenset(notes))


def _spans(chat: TaggedChat, turn: Turn) -> list[Span]:
    """The turn, or the part of it that the template marks and its stop token."""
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
    """Gemma 4's prompt opens and closes one, which its template does not write before the answer."""
    markers, thought = chat.template.marker.findall(turn.prefill), chat.template.thought_marker
    return len(markers) > 1 and markers[0] == thought and not chat.text.startswith(thought, turn.start)


def _losses(chat: TaggedChat, turn: Turn) -> Iterator[str]:
    """What the template leaves out of a turn. Raises ValueError if no answer is left."""
    number = turn.number
    calls, written = len(chat.messages[number].get("tool_calls", [])), _calls_written(chat, turn)
    lost = []
    if written < calls:
        lost.append("a tool call")
    if chat.loses_content(number):
        lost.append("the text of an answer")
    if not (lost or chat.messages[number].get("content") or calls) and chat.loses_reasoning(number):
        lost.append("reasoning")
    if lost and not (written or chat.shows_content(number)):
        raise ValueError(
            f"the chat template leaves out {lost[0]}, so that message {number + 1} would teach an empty "
            f"answer ({_CURE})"
        )
    yield from map(_left_out, lost)
    if chat.loses_reasoning(number):
        yield (
            "with reasoning that the chat template leaves out (many keep it only after the last question: "
            f"give each answer a row of its own, or {_CURE})"
        )


def _calls_written(chat: TaggedChat, turn: Turn) -> int:
    calls = chat.messages[turn.number].get("tool_calls")
    if not calls or not chat.template.writes_calls:
        return 0
    names = Counter(str(function_of(call).get("name", "")) for call in calls)
    return sum(min(count, chat.text.count(name, turn.start, turn.end)) for name, count in names.items())


def _unread(template: ChatTemplate, chat: Conversation) -> Iterator[str]:
    if chat.tools and not template.reads("tools"):
        yield _left_out("a list of tools")
    for key in {key for message in chat.messages for key in message} - KNOWN_KEYS:
        if not template.reads(key):
            yield f"with the unused message key {key!r} (a weight of 0 keeps a turn out of the loss)"
    for key in chat.args:
        if not template.reads(key):
            yield _left_out(f"the argument {key!r}")
    if (stop := template.endings.last) and stop not in template.tokens:
        yield f"ended by {stop}, at which generation cannot stop (add {adding_token(stop)})"


def _left_out(what: str) -> str:
    return f"with {what} that the chat template leaves out ({_CURE})"
