"""Conversations, and reading their messages, content parts and tools into the form that transformers uses.

The input may be in the form of OpenAI, Anthropic, ShareGPT or transformers.
"""

from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.read.columns import MASKED_KEY, WEIGHT_KEYS, is_media, is_metadata
from launcher.data.read.fields import ROLES, as_list, as_object, as_text, as_weight, decoded, is_empty, sample
from launcher.data.read.records import BadRecord

Message = dict[str, Any]

_CALL_ROLES = ("function_call", "tool_call")  # the content is the call, as JSON
_CONTENT_KEYS = ("value", "content", "refusal", "text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

KNOWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}
WEIGHT, CALL_TEXT = "weight", "call text"  # kept in a message until its conversation is made

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning")
_TEXT_KEYS = ("text", "value", "content", "refusal", *_REASONING_TYPES)

Span = tuple[int, int]


@dataclass(frozen=True)
class Conversation:
    """The messages of one example, and all else that the chat template needs to render them."""

    messages: list[Message]
    turns: list[int]  # the messages to learn from
    tools: list[Any] | None = None
    args: dict[str, Any] = field(default_factory=dict)  # for the template
    call_texts: dict[int, str] = field(default_factory=dict)  # by message: tool calls that came as text
    # The message keys and arguments that the template must read, each with its description for a refusal.
    needs: dict[str, str] = field(default_factory=dict)

    def with_calls_as_text(self) -> "Conversation":
        """Return the conversation with its tool calls as plain text, for a template that has no calls."""
        messages = list(self.messages)
        for turn, text in self.call_texts.items():
            messages[turn] = {"role": "assistant", "content": text}
        return replace(self, messages=messages, call_texts={})

    def up_to(self, turns: list[int]) -> "Conversation":
        """Return the conversation that ends with the last of `turns`, and learns only those."""
        call_texts = {turn: text for turn, text in self.call_texts.items() if turn <= turns[-1]}
        return replace(self, messages=self.messages[: turns[-1] + 1], turns=turns, call_texts=call_texts)


def read_messages(items: list[Any]) -> list[Message]:
    """Return the messages in transformers' form, with consecutive tool calls joined into one turn."""
    messages: list[Message] = []
    for message in (message for item in items for message in _read_item(item)):
        if messages and _is_further_call(messages[-1], message):
            earlier = messages[-1]
            earlier["tool_calls"] += message["tool_calls"]
            if CALL_TEXT in earlier and CALL_TEXT in message:
                earlier[CALL_TEXT] += "\n" + message[CALL_TEXT]
        else:
            messages.append(message)
    return messages


def _read_item(item: Any) -> list[Message]:
    """Return one message in transformers' form, preceded by any tool results that it holds as parts.

    A tool call's `content` stays absent if it was, since templates tell that from an empty one.
    """
    message = {}
    if isinstance(item, dict):  # Arrow fills in None for every key that any other message has
        message = {key.lower(): value for key, value in item.items() if value not in (None, [])}
    role = message.pop("from", message.get("role"))
    if not isinstance(role, str):
        raise BadRecord(f"the message {sample(item)} needs a 'role' and a 'content'")
    name = role.strip().lower()
    if name not in ROLES:
        raise BadRecord(f"the role {role!r} is none of {', '.join(ROLES)}")
    message["role"] = ROLES[name]
    media = [key for key, value in message.items() if is_media(key) and not is_empty(value)]
    if media:
        raise BadRecord(f"a message has {media[0]!r}, and images, audio and video are not supported")
    _settle_weight(message)

    content = _pop_first(message, _CONTENT_KEYS)
    calls = _calls_in(message.pop("function_call", None) or [])  # OpenAI's earlier form
    listed = as_list(message.pop("tool_calls", None) or [], "tool_calls")
    calls += [as_object(call, "a tool call") for call in listed]
    if name in _CALL_ROLES:
        if isinstance(content, str):
            message[CALL_TEXT] = content
        calls, content = calls or _calls_in(content), None
    parts = read_content("" if content is None else content)
    reasoning = as_text(_pop_first(message, _REASONING_KEYS) or "", "reasoning_content") + parts.reasoning
    if calls or parts.calls:
        message["tool_calls"] = calls + parts.calls
    if reasoning:
        message["reasoning_content"] = reasoning
    if content is not None:
        message["content"] = parts.text
    elif not (calls or reasoning):
        raise BadRecord(f"the message {sample(item)} needs a 'role' and a 'content'")
    if message["role"] != "assistant" and message.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRecord(f"a {message['role']} message has a tool call or reasoning, which only an answer can")
    if parts.results and not parts.text:
        return parts.results
    return [*parts.results, message]


def _pop_first(message: Message, keys: tuple[str, ...]) -> Any:
    """Remove and return the value that has one of these names. A second, other value stays as unknown."""
    present = [key for key in keys if key in message]
    if not present:
        return None
    first = next((key for key in present if not is_empty(message[key])), present[0])
    value = message[first]
    for key in present:
        if is_empty(message[key]) or message[key] == value:
            del message[key]
        elif key in KNOWN_KEYS:
            raise BadRecord(f"a message has both {first!r} and {key!r}, and they differ")
    return value


def _settle_weight(message: Message) -> None:
    """Replace the keys that say whether a message carries the loss with one weight."""
    weights = []
    for key in (*WEIGHT_KEYS, MASKED_KEY):
        value = message.pop(key, None)
        if is_empty(value):
            continue
        weight = as_weight(value)
        if weight is None:
            raise BadRecord(f"a message's {key} is {sample(value)}, not 0 or 1")
        if weight and key in ("train", "training") and message["role"] != "assistant":
            raise BadRecord(f"a {message['role']} message has {key}=true, and only answers carry the loss")
        weights.append(1 - weight if key == MASKED_KEY else weight)
    if weights:
        message[WEIGHT] = min(weights)


def _is_further_call(earlier: Message, message: Message) -> bool:
    """Return True if `message` only adds a tool call to the turn of `earlier`.

    Some formats give each call its own message, but a model writes them all before it stops.
    """
    is_bare = not (message.get("content") or message.get("reasoning_content"))
    weighs_alike = earlier.get(WEIGHT, 1) == message.get(WEIGHT, 1)
    return "tool_calls" in earlier and "tool_calls" in message and is_bare and weighs_alike


def read_tools(value: Any, filled: bool) -> list[Any]:
    """Return a list of tools. With `filled`, undo Arrow's added nulls and its floats for whole numbers."""
    tools = [as_object(tool, "a tool") for tool in as_list(value, "tools")]
    if filled and not isinstance(value, str):
        return _with_whole_numbers(_without_nulls(tools))
    return tools


def has_null_properties(tools: Any) -> bool:
    """Return True if a tool's schema has a null property, which shows that it has been through Arrow."""
    if isinstance(tools, list):
        return any(map(has_null_properties, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return has_null_properties(list(tools.values()))


def with_object_arguments(call: Message, tools: list[Any], filled: bool) -> Message:
    """Return a tool call with its arguments as an object, and without the nulls that Arrow added."""
    function = function_of(call)
    arguments = function.get("arguments")
    if arguments is None:  # Llama's format calls them parameters
        arguments = function.get("parameters")
    if isinstance(arguments, str):
        arguments = as_object(arguments.strip() or "{}", "a tool call's arguments")
    elif filled and isinstance(arguments, dict):
        required = _required(function.get("name"), tools)
        kept = {key: value for key, value in arguments.items() if value is not None or key in required}
        arguments = _with_whole_numbers({key: _without_nulls(value) for key, value in kept.items()})
    function = {**_without_nulls(function), "arguments": arguments or {}}
    if isinstance(call.get("function"), dict):
        return {**_without_nulls(call), "function": function}
    return function


def function_of(item: Message) -> Message:
    """Return the function of a tool or a call, which OpenAI wraps in `function` and others do not."""
    if isinstance(item.get("function"), dict):
        return item["function"]
    return item


def as_function(item: Any) -> Message:
    return {"type": "function", "function": function_of(as_object(item, "a function"))}


def _calls_in(value: Any) -> list[Message]:
    calls = decoded(value)
    if not isinstance(calls, list):
        calls = [calls]
    return list(map(as_function, calls))


def _required(name: Any, tools: list[Any]) -> list[str]:
    for function in map(function_of, tools):
        if function.get("name") == name and isinstance(function.get("parameters"), dict):
            return function["parameters"].get("required") or []
    return []


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, datetime) and value.time() == time():  # Arrow takes "2020-01-01" for a time
        return value.date().isoformat()
    if isinstance(value, date):
        return value.isoformat()
    return value


def _with_whole_numbers(value: Any) -> Any:
    """Turn 1.0 back into 1. A table stores a whole number as a float if another row has a fraction there."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


@dataclass
class Content:
    """The parts of a message's content, sorted by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, each as a message of its own


def read_content(value: Any) -> Content:
    """Sort a message's content by kind. Raises BadRecord for a part that cannot be trained on."""
    content = Content()
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            content.text += as_text(part, "content")
            continue
        part = {key: item for key, item in part.items() if not is_empty(item) or key == "text"}
        kind = str(part.pop("type", "text"))
        media = next(filter(is_media, [kind, *part]), None)
        if media:
            raise BadRecord(f"a message holds {media!r}, and images, audio and video are not supported")
        if kind in _TEXT_TYPES:
            content.text += _text_of(part)
        elif kind in _REASONING_TYPES:
            content.reasoning += _text_of(part)
        elif kind == "tool_use":
            content.calls.append(_call_of(part))
        elif kind == "tool_result":
            content.results.append(_result_of(part))
        else:
            raise BadRecord(f"a message has a part of the type {kind!r}, which is not supported")
    return content


def _text_of(part: dict[str, Any]) -> str:
    key = next((key for key in _TEXT_KEYS if part.get(key)), None)
    for other, value in part.items():
        if other in (*WEIGHT_KEYS, MASKED_KEY):
            if value != (other != MASKED_KEY):
                raise BadRecord(
                    f"a part of a message has its own {other!r}, and only a whole message can be kept out of "
                    "the loss"
                )
        elif other != key and not is_empty(value) and not is_metadata(other):
            raise BadRecord(f"a part of a message has the unknown key {other!r}: {sample(part)}")
    return as_text(part[key], "content") if key else ""


def _call_of(part: dict[str, Any]) -> Message:
    call = {"type": "function", "function": {"name": part.get("name"), "arguments": part.get("input")}}
    return {**call, "id": part["id"]} if "id" in part else call


def _result_of(part: dict[str, Any]) -> Message:
    result = {"role": "tool", "content": read_content(part.get("content", "")).text}
    return {**result, "tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else result


@dataclass(frozen=True)
class Transcript:
    """A rendered conversation, with the spans of characters that are learnt."""

    text: str
    spans: list[Span]  # the characters to learn
    notes: frozenset[str] = frozenset()  # for the user; each is worded to follow "3 rows"
    # Turns that are not learnt here, since the template shortens them once the conversation goes on.
    shortened: tuple[int, ...] = ()

    def supervised(self, begins: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask of the tokens that overlap a span, given where each begins and ends in the text."""
        beyond = len(self.text) + 1
        starts, stops = np.array([*sorted(self.spans), (beyond, beyond)]).T
        return starts[np.maximum.accumulate(stops).searchsorted(begins, "right")] < ends
