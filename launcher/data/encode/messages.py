"""Messages and tools as OpenAI, ShareGPT and transformers write them, brought to the form of transformers."""

from datetime import date, datetime, time
from typing import Any

from launcher.data.encode.chat import Message
from launcher.data.encode.fields import as_list, as_object, as_text, decoded, sample
from launcher.data.read.records import BadRecord

# A role outside these is refused: were it a misspelt `assistant`, the turn would silently teach nothing.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **{"function_call": "assistant", "tool_call": "assistant"},
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # the content is the call, as JSON
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

KNOWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}
WEIGHT, CALL_TEXT = "weight", "call text"  # kept in a message until its conversation is made


def read_message(item: Any) -> Message:
    """A tool call's `content` stays absent if it was, since templates tell that from an empty one."""
    message = {}
    if isinstance(item, dict):  # Arrow fills in None for every key that any other message has
        message = {key.lower(): value for key, value in item.items() if value not in (None, [])}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.pop("content", message.pop("refusal", None)))
    if not isinstance(role, str):
        raise BadRecord(f"the message {sample(item)} needs a 'role' and a 'content'")
    name = role.strip().lower()
    if name not in _ROLES:
        raise BadRecord(f"the role {role!r} is none of {', '.join(_ROLES)}")
    message["role"] = _ROLES[name]

    if name in _CALL_ROLES:
        if isinstance(content, str):
            message[CALL_TEXT] = content
        message["tool_calls"], content = _calls_in(content), None
    if call := message.pop("function_call", None):  # OpenAI's earlier form
        message["tool_calls"] = _calls_in(call)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [as_object(call, "a tool call") for call in as_list(calls, "tool_calls")]

    reasoning = [message.pop(key) for key in _REASONING_KEYS if key in message]
    if any(reasoning):
        message["reasoning_content"] = as_text(next(filter(None, reasoning)), "reasoning_content")
    if content is not None:
        message["content"] = _content(content)
    elif not message.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRecord(f"the message {sample(item)} needs a 'role' and a 'content'")
    if message.get(WEIGHT, 1) not in (0, 1):
        raise BadRecord(f"a message's weight is {sample(message[WEIGHT])}, not 0 or 1")
    return message


def read_tools(value: Any, filled: bool) -> list[Any]:
    """`filled`: whether Arrow gave each object a null for every key of any other."""
    tools = [as_object(tool, "a tool") for tool in as_list(value, "tools")]
    if filled and not isinstance(value, str):
        return _without_nulls(tools)
    return tools


def has_null_properties(tools: Any) -> bool:
    """No schema is written so, but a table that is saved as JSON keeps the nulls that Arrow filled in."""
    if isinstance(tools, list):
        return any(map(has_null_properties, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return has_null_properties(list(tools.values()))


def with_object_arguments(call: Message, tools: list[Any], filled: bool) -> Message:
    """A tool call whose arguments are an object, with the nulls that its author wrote and no others."""
    function = function_of(call)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = as_object(arguments.strip() or "{}", "a tool call's arguments")
    elif filled and isinstance(arguments, dict):
        required = _required(function.get("name"), tools)
        kept = {key: value for key, value in arguments.items() if value is not None or key in required}
        arguments = {key: _without_nulls(value) for key, value in kept.items()}
    function = {**_without_nulls(function), "arguments": arguments or {}}
    if isinstance(call.get("function"), dict):
        return {**_without_nulls(call), "function": function}
    return function


def function_of(item: Message) -> Message:
    """Of a tool or a call, which OpenAI wraps in `function` and others do not."""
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


def _content(value: Any) -> str:
    """A text, or a list of parts that are all text."""
    if not isinstance(value, list):
        value = [value]
    return "".join(map(_text_of_part, value))


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("text") is not None:
        part = part["text"]
    return as_text(part, "content")
