"""The content of a message as a list of typed parts, as the APIs of OpenAI and Anthropic write it."""

from dataclasses import dataclass, field
from typing import Any

from launcher.data.encode.chat import Message
from launcher.data.encode.column_names import MASKED_KEY, WEIGHT_KEYS, is_media, is_metadata
from launcher.data.encode.fields import as_text, is_empty, sample
from launcher.data.read.records import BadRecord

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning")
_TEXT_KEYS = ("text", "value", "content", "refusal", *_REASONING_TYPES)


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, each as a message of its own


def read_content(value: Any) -> Content:
    """Sort a text, or a list of parts, by kind. Raises BadRecord for a part that cannot be trained on."""
    content = Content()
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            content.text += as_text(part, "content")
            continue
        part = {key: item for key, item in part.items() if not is_empty(item) or key == "text"}
        kind = str(part.pop("type", "text"))
        if media := next(filter(is_media, [kind, *part]), None):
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
