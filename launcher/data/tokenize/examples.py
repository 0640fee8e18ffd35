"""Reading a record as an example in one of three forms: texts, a conversation, or token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.chat import messages as forms
from launcher.data.chat.messages import Conversation, Message
from launcher.data.chat.shared_prompt import split_conversations
from launcher.data.read.columns import TOKEN_MASKS, Columns, UnknownInput, is_metadata
from launcher.data.read.fields import (
    Skip,
    as_integers,
    as_list,
    as_object,
    as_text,
    as_verdict,
    as_weight,
    is_empty,
    main_fields,
    messages_or_text,
    numbers,
    sample,
)
from launcher.data.read.records import BadRecord, Record, RecordFormat, plain_name
from launcher.data.sequences import IGNORE, Ids, Values

_EMPTY_ANSWER = "with an empty answer, which is kept out of the loss"
_GAP = "\n\n"  # between the parts of a prompt

# A text, or a prompt and its completion.
Texts = list[str]


@dataclass(frozen=True)
class Labelled:
    """An example that is token ids already."""

    ids: Ids
    labels: Ids  # unshifted
    lengths: tuple[int, ...] = ()  # of its documents, if it holds several
    columns: Mapping[str, Values] = field(default_factory=dict)  # one value for each token

    def documents(self) -> Iterator[tuple[Ids, Ids, dict[str, Values]]]:
        for start, stop in pairwise(np.cumsum([0, *(self.lengths or [len(self.ids)])])):
            columns = {name: values[start:stop] for name, values in self.columns.items()}
            yield self.ids[start:stop], self.labels[start:stop], columns


def read_labelled(ids: Ids, columns: Columns, per_token: Mapping[str, Values]) -> Labelled:
    """Return the ids with their labels, less any padding. Raises BadRecord or Skip."""

    def column(name: str, default: Ids) -> Ids:
        value = columns.get(name)
        array = default if value is None else as_integers(value, name)
        if len(array) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(array)} {name}")
        return array

    ones = np.ones_like(ids)
    labels = column("labels", ids)
    for name in TOKEN_MASKS:
        labels = np.where(column(name, ones), labels, IGNORE)
    attention = column("attention_mask", ones)
    real = attention != 0
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(values)} {name}")
    example = Labelled(
        ids[real], labels[real], columns={name: values[real] for name, values in per_token.items()}
    )
    _check_ids(example)

    # Packed examples are told by positions that start again, or by a mask that numbers them.
    positions = column("position_ids", np.arange(len(ids)))[real]
    starts = np.flatnonzero((np.diff(positions) <= 0) | (np.diff(attention[real]) != 0)) + 1
    lengths = np.diff([0, *starts, len(example.ids)])
    stated = columns.get("seq_lengths")  # as trl packs examples
    if stated is not None:
        lengths = as_integers(stated, "seq_lengths")
    if lengths.sum() != len(example.ids) or lengths.min(initial=0) < 0:
        raise BadRecord(f"it has {len(example.ids)} input_ids, and its seq_lengths add up to {lengths.sum()}")
    return replace(example, lengths=tuple(lengths))


def _check_ids(example: Labelled) -> None:
    if not len(example.ids):
        raise Skip("empty")
    for array in (example.ids, example.labels[example.labels != IGNORE]):
        outside = array[(array < 0) | (array >= 2**31)]
        if len(outside):
            raise BadRecord(f"the id {outside[0]} is outside every vocabulary (only a label may be {IGNORE})")


Example = Texts | Conversation | Labelled


class ExampleReader:
    """Builds the example of one record from its columns. Its methods raise BadRecord or Skip.

    `numeric` are the columns that the objective reads, which therefore have no other meaning.
    """

    def __init__(
        self, record: Record, record_format: RecordFormat, config: DataConfig, numeric: Sequence[str] = ()
    ) -> None:
        self._record, self._format, self._config = record, record_format, config
        self.columns = Columns(record, record_format, config, numeric)
        self._numeric = numeric
        self.notes: set[str] = set()

    def check_wanted(self) -> None:
        """Raise Skip if a label or a weight says that the example must not be learnt."""
        has_answer = self._format.kind in ("pair", "messages")
        for name, value in self.columns.items("label", usual=has_answer):
            is_named = plain_name(name) in map(plain_name, self._config.columns)
            spelling, verdict = str(value).strip().lower(), as_verdict(value)
            if not is_named and spelling == str(main_fields(self._record, self._format)[-1]).strip().lower():
                continue  # it is the answer again
            # Beside an answer that the user named, 0 and 1 are as likely to be the classes of a task.
            if self._config.completion_field and not is_named and spelling not in ("true", "false"):
                raise UnknownInput(
                    f"{name!r} is {sample(value)}, which may be a class or may mark a good or a bad answer. "
                    f"To skip the bad answers, add data.columns.{name}=label. To learn them all, add "
                    f"{self.columns.ignoring(name)}"
                )
            if verdict is None:
                raise BadRecord(
                    f"{name!r} is {sample(value)}, which does not say whether the answer is good or bad (if "
                    f"it means something else, add {self.columns.ignoring(name)})"
                )
            if not verdict:
                raise Skip(f"its {name} is false, which marks a bad completion")
        for name, value in self.columns.items("weight"):
            weight = as_weight(value)
            if weight is None:
                raise BadRecord(
                    f"its {name} is {sample(value)}, and an example can weigh only 0 or 1 (to weigh all "
                    f"alike, add {self.columns.ignoring(name)})"
                )
            if not weight:
                raise Skip(f"its {name} is 0")

    def example(self, chat: bool, is_templated: bool = False) -> Example:
        """Return the record's example.

        `chat`: whether a prompt and its completion go through the chat template. `is_templated`: whether the
        prompt has been through it already.
        """
        values, names = main_fields(self._record, self._format), self._format.fields
        found = {name: numbers(self._record, name) for name in self._numeric}
        lists = {name: array for name, array in found.items() if array.ndim}
        if lists and self._format.kind != "ids":
            raise BadRecord(f"{next(iter(lists))!r} is a list, and a value for each token needs input_ids")
        if self._format.kind == "text":
            return [as_text(values[0], names[0])]
        if self._format.kind == "ids":
            return read_labelled(as_integers(values[0], names[0]), self.columns, lists)
        if self._format.kind == "messages":
            return self._conversation([], self._with_prompt_parts(self.messages(values[0])))
        prompt, completion = self._halves(*values)
        return self.answered(prompt, completion, chat, is_templated)

    def messages(self, value: Any) -> list[Message]:
        """Read a list of messages, without the keys that the user has said to ignore."""
        items = as_list(value, "messages")
        if self._config.ignore_columns:
            items = [self._without_dropped(item) if isinstance(item, dict) else item for item in items]
        return forms.read_messages(items)

    def read_half(self, value: Any, name: str) -> str | list[Message]:
        """Return a record's prompt or its answer, either of which may be text or messages."""
        value = messages_or_text(value)
        return self.messages(value) if isinstance(value, list) else as_text(value, name)

    def answered(
        self, prompt: str | list[Message], answer: str | list[Message], chat: bool, is_templated: bool = False
    ) -> Texts | Conversation:
        """Return the example in which `answer` is learnt after `prompt`."""
        if isinstance(prompt, str) and isinstance(answer, str) and is_templated:
            return [prompt, answer]
        if isinstance(prompt, str):
            prompt = self._whole_prompt(prompt, usual=True)
            if not prompt.strip():
                self.notes.add("with an empty prompt (check data.prompt_field)")
        else:
            prompt = self._with_prompt_parts(prompt)
        if isinstance(prompt, str) and isinstance(answer, str) and not chat:
            prompt = _GAP.join([*self._new_texts("system", prompt), prompt])
            return [prompt + answer_gap(self._format, self._config), answer]
        return self._conversation(as_messages(prompt, "user"), as_messages(answer, "assistant"))

    def _halves(self, prompt: Any, completion: Any) -> tuple[str | list[Message], str | list[Message]]:
        """Read a prompt and its completion. A completion that is a whole chat gives the prompt only once."""
        prompt_name, completion_name = self._format.fields
        question, answer = self.read_half(prompt, prompt_name), self.read_half(completion, completion_name)
        if isinstance(answer, str):
            return question, answer
        asked = as_messages(question, "user") if question else []
        try:
            context, (rest,) = split_conversations(asked, [answer])
        except BadRecord:
            if isinstance(question, str) and isinstance(completion, str):
                return question, completion  # the task is to write a chat as JSON
            raise
        return question if context == asked else context, rest

    def _whole_prompt(self, prompt: str, usual: bool) -> str:
        """Return the prompt with its context before it and its input after it."""
        is_alpaca = plain_name(self._format.fields[0]) == "instruction"
        contexts = self._new_texts("context", prompt, usual)
        inputs = [_lines(value, name) for name, value in self.columns.items("input", usual and is_alpaca)]
        if not (contexts or inputs):
            return prompt
        return _GAP.join(filter(str.strip, [*contexts, prompt, *inputs]))

    def _with_prompt_parts(self, messages: list[Message]) -> list[Message]:
        """Put the columns that the user named as context or input into the first question."""
        for number, message in enumerate(messages):
            if message["role"] == "user":
                content = self._whole_prompt(message.get("content", ""), usual=False)
                return [*messages[:number], {**message, "content": content}, *messages[number + 1 :]]
        return messages

    def _new_texts(self, meaning: str, present: str, usual: bool = True) -> list[str]:
        """Return the texts of the columns with this meaning, less those that `present` holds already."""
        texts = [_lines(value, name) for name, value in self.columns.items(meaning, usual)]
        return [text for text in dict.fromkeys(texts) if not _holds(present, text)]

    def _conversation(self, context: list[Message], messages: list[Message]) -> Conversation:
        """Build a conversation that learns the assistant's turns in `messages`, and not in `context`."""
        is_context = [True] * len(context) + [False] * len(messages)
        whole = [dict(message) for message in context + messages]
        opening = int(bool(whole) and whole[0]["role"] in ("system", "developer"))
        for added in (self._history(), self._system(whole)):
            whole[opening:opening] = added
            is_context[opening:opening] = [True] * len(added)
        tools, filled = self._tools()
        chat = Conversation(whole, [], tools or None, self._template_args())
        for number, message in enumerate(chat.messages):
            calls = message.get("tool_calls")
            if calls:
                message["tool_calls"] = [forms.with_object_arguments(call, tools, filled) for call in calls]
            text = message.pop(forms.CALL_TEXT, None)
            if text:
                chat.call_texts[number] = text
            weight = message.pop(forms.WEIGHT, 1)
            if message["role"] != "assistant" or is_context[number] or not weight:
                continue
            if _is_empty(message):
                self.notes.add(_EMPTY_ANSWER)
            else:
                chat.turns.append(number)
        if not chat.turns:
            raise Skip("no assistant turn")
        self._add_reasoning(chat)
        return replace(chat, needs=self._needs(chat))

    def _system(self, messages: list[Message]) -> list[Message]:
        """Return the system message that the columns give, unless the messages have it."""
        own = [one.get("content", "") for one in messages if one["role"] in ("system", "developer")]
        texts = self._new_texts("system", _GAP.join(own))
        if texts and own:
            name = self.columns.items("system")[0][0]
            raise BadRecord(
                f"its system message differs from its column {name!r} (to use only the messages, add "
                f"{self.columns.ignoring(name)})"
            )
        return [{"role": "system", "content": _GAP.join(texts)}] if texts else []

    def _history(self) -> list[Message]:
        history: list[Message] = []
        for name, value in self.columns.items("history"):
            items = as_list(value, name)
            if all(isinstance(item, dict) for item in items):
                history += self.messages(items)
                continue
            for exchange in items:
                if not isinstance(exchange, list) or len(exchange) != 2:
                    raise BadRecord(f"each item of {name!r} must be a question and its answer")
                for half, role in zip(exchange, ("user", "assistant"), strict=True):
                    history += as_messages(self.read_half(half, name), role)
        return history

    def _add_reasoning(self, chat: Conversation) -> None:
        """Give a column's reasoning to the answer. A pair has two answers, so it cannot be placed there."""
        if self._format.kind == "preference":
            return
        answers = [chat.messages[turn] for turn in chat.turns]
        present = [answer.get(key, "") for answer in answers for key in ("reasoning_content", "content")]
        texts = self._new_texts("reasoning", _GAP.join(present))
        if not texts:
            return
        if len(answers) > 1 or "reasoning_content" in answers[0]:
            name = self.columns.items("reasoning")[0][0]
            raise BadRecord(
                f"it is unclear which answer the column {name!r} belongs to (put it in that message as "
                f"'reasoning_content', or add {self.columns.ignoring(name)})"
            )
        answers[0]["reasoning_content"] = _GAP.join(texts)

    def _tools(self) -> tuple[list[Any], bool]:
        """Return the tools, and whether the record has been through Arrow, which alters objects."""
        columns = self.columns.items("tools")
        filled = self._record.origin.is_table or forms.has_null_properties([value for _, value in columns])
        is_sharegpt = plain_name(self._format.fields[0]) == "conversations"
        tools: list[Any] = []
        for name, value in columns:
            listed = forms.read_tools(value, filled)
            are_bare = is_sharegpt or plain_name(name) == "functions"
            tools += list(map(forms.as_function, listed)) if are_bare else listed
        return tools, filled

    def _template_args(self) -> dict[str, Any]:
        args: dict[str, Any] = {}
        for name, value in self.columns.items("template_args"):
            args |= self._without_dropped(as_object(value, name))
        for _, value in self.columns.items("documents"):
            args["documents"] = forms.read_tools(value, self._record.origin.is_table)
        return {name: value for name, value in args.items() if value is not None}

    def _needs(self, chat: Conversation) -> dict[str, str]:
        """Return the names that the template must read, each with its description for a refusal."""
        needs = {}
        for name, value in chat.args.items():
            if not (isinstance(value, bool) or is_empty(value)):  # a switch of another template adds no text
                needs[name] = f"the template argument {name!r}"
        for message in chat.messages:
            for key in message.keys() - forms.KNOWN_KEYS:
                if not (is_metadata(key) or is_empty(message[key])):
                    needs[key] = f"the message key {key!r}"
        return {
            name: f"{what}, which may change what the example means. To train without it, add "
            f"{self.columns.ignoring(name)}"
            for name, what in sorted(needs.items())
            if not self.columns.ignores(name)
        }

    def _without_dropped(self, fields: dict[str, Any]) -> dict[str, Any]:
        kept = ("role", "content", "from", "value")  # a column may have one of these names too
        return {key: value for key, value in fields.items() if key in kept or not self.columns.drops(key)}


def answer_gap(record_format: RecordFormat, config: DataConfig) -> str:
    """Return the text between a prompt and its answer when there is no template: a blank line for Alpaca."""
    is_named = config.field or config.prompt_field or config.completion_field
    return _GAP if plain_name(record_format.fields[0]) == "instruction" and not is_named else ""


def as_messages(half: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": half}] if isinstance(half, str) else half


def _lines(value: Any, name: str) -> str:
    """Return a text, or a list of texts with one on each line."""
    if isinstance(value, list):
        return "\n".join(as_text(item, name) for item in value)
    return as_text(value, name)


def _holds(whole: str, text: str) -> bool:
    """Return True if `whole` repeats the text. A word or two can occur in it by chance."""
    text = text.strip()
    return text in whole if len(text.split()) > 2 or len(text) >= 20 else text in whole.split(_GAP)


def _is_empty(message: Message) -> bool:
    return not (message.get("content", "").strip() or message.keys() & {"tool_calls", "reasoning_content"})
