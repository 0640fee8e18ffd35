"""The kinds of row, checked and brought to three forms: texts, a conversation, or ids."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from launcher.data.encode import messages as forms
from launcher.data.encode.chat import Conversation, Message
from launcher.data.encode.documents import Ids
from launcher.data.encode.fields import Skip, as_integers, as_list, as_object, as_text, main_fields, optional
from launcher.data.read.records import BadRecord, Record, RecordFormat, plain_name
from launcher.data.rows import IGNORE

_EMPTY_ANSWER = "with an empty answer, which is kept out of the loss"


@dataclass(frozen=True)
class Labelled:
    ids: Ids
    labels: Ids  # unshifted
    lengths: tuple[int, ...] = ()  # of its documents, if it holds several


# A text, or a prompt and its completion.
Texts = list[str]
Example = Texts | Conversation | Labelled


class Row:
    """A record that remembers which of its columns were read. Its methods raise BadRecord or Skip."""

    def __init__(self, record: Record, record_format: RecordFormat) -> None:
        self._values, self._format = main_fields(record, record_format), record_format
        self._columns: dict[str, Any] = record.value if isinstance(record.value, dict) else {}
        self._is_table = record.origin.is_table
        self._read = set(map(plain_name, record_format.fields))
        self.notes: set[str] = set()

    @property
    def unused(self) -> list[str]:
        filled = (name for name, value in self._columns.items() if value not in (None, "", [], {}))
        return [name for name in filled if plain_name(name) not in self._read]

    @property
    def prompt(self) -> Any:
        return self._values[0]

    def example(self, chat: bool) -> Example:
        """`chat`: whether a prompt and its completion go through the chat template."""
        kind, names = self._format.kind, self._format.fields
        if kind == "text":
            return [as_text(self._values[0], names[0])]
        if kind == "ids":
            return self._labelled(as_integers(self._values[0], names[0]))
        if kind == "messages":
            return self._conversation([], _messages(self._values[0]))
        return self._pair(chat)

    def _get(self, name: str) -> Any:
        self._read.add(plain_name(name))
        return optional(self._columns, name)

    def _pair(self, chat: bool) -> Texts | Conversation:
        (prompt, completion), names = self._values, self._format.fields
        label = str(optional(self._columns, "label")).lower()  # of trl's unpaired preferences
        if label == "false":
            raise Skip("its label is false, which marks a bad completion")
        if label == "true":
            self._read.add("label")
        if plain_name(names[0]) == "instruction" and (given := self._get("input")) is not None:  # Alpaca
            parts = as_text(prompt, names[0]), as_text(given, "input")
            prompt = "\n\n".join(filter(str.strip, parts))
        if isinstance(prompt, str) and not prompt.strip():
            self.notes.add("with an empty prompt (check data.prompt_field)")
        if not (chat or isinstance(completion, list)):
            return [as_text(prompt, names[0]), as_text(completion, names[1])]

        context = []
        for exchange in as_list(self._get("history") or [], "history"):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise BadRecord("each item of 'history' must be a question and its answer")
            context += _turns(exchange[0], "history", "user") + _turns(exchange[1], "history", "assistant")
        context += _turns(prompt, names[0], "user")
        return self._conversation(context, _turns(completion, names[1], "assistant"))

    def _conversation(self, context: list[Message], messages: list[Message]) -> Conversation:
        """The assistant's turns are learnt in `messages`, and not in `context`."""
        if not any(message["role"] == "system" for message in context + messages):
            for name in ("system", "system_prompt"):
                if (system := self._get(name)) is not None:
                    context = [{"role": "system", "content": as_text(system, name)}, *context]
                    break
        tools, filled = self._tools()
        chat = Conversation(context + messages, [], tools or None, self._template_args())
        for number, message in enumerate(chat.messages):
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [forms.with_object_arguments(call, tools, filled) for call in calls]
            if text := message.pop(forms.CALL_TEXT, None):
                chat.call_texts[number] = text
            weight = message.pop(forms.WEIGHT, 1)
            if message["role"] != "assistant" or number < len(context) or not weight:
                continue
            if _is_empty(message):
                self.notes.add(_EMPTY_ANSWER)
            else:
                chat.turns.append(number)
        if not chat.turns:
            raise Skip("no assistant turn")
        return chat

    def _tools(self) -> tuple[list[Any], bool]:
        """The tools, and whether the row has the nulls that Arrow fills in."""
        tools, functions = self._get("tools") or [], self._get("functions") or []
        filled = self._is_table or forms.has_null_properties([tools, functions])
        tools = forms.read_tools(tools, filled)
        if plain_name(self._format.fields[0]) == "conversations":  # ShareGPT lists bare functions
            tools = list(map(forms.as_function, tools))
        return tools + list(map(forms.as_function, forms.read_tools(functions, filled))), filled

    def _template_args(self) -> dict[str, Any]:
        args = dict(as_object(self._get("chat_template_kwargs") or {}, "chat_template_kwargs"))
        if documents := self._get("documents"):
            args["documents"] = forms.read_tools(documents, self._is_table)
        return {name: value for name, value in args.items() if value is not None}

    def _labelled(self, ids: Ids) -> Labelled:
        def column(name: str, default: Ids) -> Ids:
            return aligned(self._get(name), name, ids, default)

        ones = np.ones_like(ids)
        labels = column("labels", ids)
        for name in ("completion_mask", "assistant_masks", "loss_mask"):
            labels = np.where(column(name, ones), labels, IGNORE)
        row = unpadded(ids, labels, column("attention_mask", ones))
        if (lengths := self._get("seq_lengths")) is None:  # as trl packs rows
            return row
        lengths = as_integers(lengths, "seq_lengths")
        if lengths.sum() != len(row.ids) or lengths.min(initial=0) < 0:
            raise BadRecord(f"it has {len(row.ids)} input_ids, and its seq_lengths add up to {lengths.sum()}")
        return replace(row, lengths=tuple(lengths))


def documents_of(row: Labelled) -> list[tuple[Ids, Ids]]:
    bounds = np.cumsum([0, *(row.lengths or [len(row.ids)])])
    return [(row.ids[start:stop], row.labels[start:stop]) for start, stop in pairwise(bounds)]


def aligned(value: Any, name: str, ids: Ids, default: Ids) -> Ids:
    """A column with one number for each id."""
    if value is None:
        return default
    array = as_integers(value, name)
    if len(array) != len(ids):
        raise BadRecord(f"it has {len(ids)} input_ids and {len(array)} {name}")
    return array


def unpadded(ids: Ids, labels: Ids, attention_mask: Ids) -> Labelled:
    real = attention_mask != 0
    row = Labelled(ids[real], labels[real])
    if not len(row.ids):
        raise Skip("empty")
    for array in (row.ids, row.labels[row.labels != IGNORE]):
        if len(outside := array[(array < 0) | (array >= 2**31)]):
            raise BadRecord(f"the id {outside[0]} is outside every vocabulary (only a label may be {IGNORE})")
    return row


def _turns(value: Any, name: str, role: str) -> list[Message]:
    """A prompt or a completion, which is either messages or the text of one."""
    if isinstance(value, list):
        return _messages(value)
    return [{"role": role, "content": as_text(value, name)}]


def _messages(value: Any) -> list[Message]:
    messages: list[Message] = []
    for message in map(forms.read_message, as_list(value, "messages")):
        if messages and _is_further_call(messages[-1], message):
            earlier = messages[-1]
            earlier["tool_calls"] += message["tool_calls"]
            if forms.CALL_TEXT in earlier and forms.CALL_TEXT in message:
                earlier[forms.CALL_TEXT] += "\n" + message[forms.CALL_TEXT]
        else:
            messages.append(message)
    return messages


def _is_further_call(earlier: Message, message: Message) -> bool:
    """Some formats give each of a turn's calls a message. A model writes them all before it stops."""
    is_bare = not (message.get("content") or message.get("reasoning_content"))
    weighs_alike = earlier.get(forms.WEIGHT, 1) == message.get(forms.WEIGHT, 1)
    return "tool_calls" in earlier and "tool_calls" in message and is_bare and weighs_alike


def _is_empty(message: Message) -> bool:
    return not (message.get("content", "").strip() or message.keys() & {"tool_calls", "reasoning_content"})
