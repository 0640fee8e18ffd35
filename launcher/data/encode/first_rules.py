"""Tokens and labels by version 1 of the data rules, faults and all, so that its runs keep their batches.

No change here may alter a token. docs/data.md lists what version 2 corrects.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from launcher.data.encode.chat import Conversation, Message, Transcript
from launcher.data.encode.documents import Ids
from launcher.data.encode.encoder import Encoded, Encoder
from launcher.data.encode.examples import Labelled, aligned, unpadded
from launcher.data.encode.fields import Skip, as_integers, as_list, as_text, main_fields, optional, sample
from launcher.data.encode.hf_tokenizer import HfTokenizer
from launcher.data.encode.tally import Tally
from launcher.data.read.records import BadRecord, Record
from launcher.data.rows import IGNORE

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
}
_PROBE = "\ue000probe\ue001"  # from Unicode's private use area, so no real text shares an end with it


class FirstEncoder(Encoder):
    @property
    def identity(self) -> list[Any]:
        return self._first_identity

    def _lacks_labels(self, labels: Ids) -> bool:
        return False

    def _tokenised(self, records: Sequence[Record], tally: Tally) -> Iterator[Encoded]:
        examples = self._examples(records, tally)
        texts = [text for _, example in examples if isinstance(example, list) for text in example]
        transcripts = [example for _, example in examples if isinstance(example, Transcript)]
        if self._tokenizer:
            ids, chats = iter(self._tokenizer.encode(texts)), self._tokenizer.encode_transcripts(transcripts)
        for record, example in examples:
            if isinstance(example, Labelled):
                yield record, example.ids, example.labels
            elif isinstance(example, Transcript):
                tokens, supervised = next(chats)
                yield record, tokens, np.where(supervised, tokens, IGNORE)
            else:
                yield self._framed(record, [next(ids) for _ in example])

    def _framed(self, record: Record, parts: list[Ids]) -> Encoded:
        bos, eos = [], []
        if record.opens:
            bos = self._tokenizer.bos_ids
        if record.closes and (eos_id := self._tokenizer.eos_id) not in (None, *parts[-1][-1:].tolist()):
            eos = [eos_id]
        ids = np.concatenate([bos, *parts, eos], dtype=np.int32, casting="unsafe")
        labels = ids.copy()
        labels[: len(bos) + len(parts[0])] = IGNORE
        return record, ids, labels

    def _example(self, record: Record, tally: Tally) -> list[str] | Transcript | Labelled:
        kind, names = self.format.kind, self.format.fields
        values = main_fields(record, self.format)
        if kind == "ids":
            ids = as_integers(values[0], names[0])
            mask = aligned(optional(record.value, "attention_mask"), "attention_mask", ids, np.ones_like(ids))
            return unpadded(ids, aligned(optional(record.value, "labels"), "labels", ids, ids), mask)
        if kind == "messages":
            return self._transcript([], list(map(_message, as_list(values[0], "messages"))), record.value)
        if kind == "pair" and (self.chat or isinstance(values[1], list)):
            prompt, completion = map(_turns, values, names, ("user", "assistant"))
            return self._transcript(prompt, completion, record.value)
        return list(map(as_text, values, names))

    def _transcript(self, context: list[Message], messages: list[Message], row: dict[str, Any]) -> Transcript:
        turns = [
            turn for turn, message in enumerate(messages, len(context)) if message["role"] == "assistant"
        ]
        if not turns:
            raise Skip("no assistant turn")
        tools = optional(row, "tools")
        chat = Conversation(context + messages, turns, as_list(tools, "tools") if tools else None)
        if not isinstance(self._tokenizer, HfTokenizer):
            return self._tokenizer.transcribe(chat)
        template = self._tokenizer.template_for(chat)
        return _by_probes(
            lambda messages: template.apply(messages, chat.tools), chat, self._tokenizer.added_pattern
        )


def _by_probes(
    render: Callable[[list[Message]], str], chat: Conversation, added: re.Pattern[str]
) -> Transcript:
    """A turn is whatever changes when its message is swapped for a probe, and the next added token."""
    text, spans = render(chat.messages), []
    for turn in chat.turns:
        messages = list(chat.messages)
        messages[turn] = {"role": "assistant", "content": _PROBE}
        before, found, after = render(messages).partition(_PROBE)
        if not found:
            raise ValueError("the chat template leaves out an assistant turn")
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        if ending := added.match(text, end):
            end = ending.end()
        spans.append((start, end))
    return Transcript(text, spans)


def _shared(text: str, prefix: str) -> int:
    if text.startswith(prefix):  # the usual case, and far quicker
        return len(prefix)
    return len(commonprefix([text, prefix]))  # noqa: RUF071


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return list(map(_message, value))
    return [{"role": role, "content": as_text(value, name)}]


def _message(item: Any) -> Message:
    message = {}
    if isinstance(item, dict):
        message = {key.lower(): value for key, value in item.items() if value is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if not isinstance(role, str) or content is None or role.strip().lower() not in _ROLES:
        raise BadRecord(f"the message {sample(item)} needs a known 'role' and a 'content'")
    text = ""
    for part in content if isinstance(content, list) else [content]:
        text += as_text(part.get("text", part) if isinstance(part, dict) else part, "content")
    return {**message, "role": _ROLES[role.strip().lower()], "content": text}
