"""Separating a prompt from answers that repeat it, or that only imply it."""

import os
import re
from typing import Any

from launcher.data.chat.messages import Message
from launcher.data.read.fields import sample
from launcher.data.read.records import BadRecord

_SPEAKER = "\n\nAssistant:"  # of hh-rlhf and the datasets made from it
_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)
_AFTER_UNSPACED = re.compile(r".*[^\x00-\u2e7f]", re.DOTALL)  # in a script that has no spaces

Messages = list[Message]


def split_conversations(prompt: Messages, answers: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Separate the prompt from answers that may be whole conversations which begin with it.

    `prompt` is empty if the example has none. Raises BadRecord if the example holds prompts that differ.
    """
    wholes = [answer for answer in answers if _is_whole(answer, prompt)]
    if not wholes:
        return prompt, answers
    length = _prompt_length(wholes, prompt)
    own = wholes[0][:length]
    rests = [answer[length:] if answer in wholes else answer for answer in answers]
    if len(wholes) == 2 and any(rest and rest[0]["role"] != "assistant" for rest in rests):
        first, second = (_described(answer[length:]) for answer in (wholes[0], wholes[-1]))
        raise BadRecord(f"its answers follow different prompts: one has {first}, and the other {second}")
    if not own:
        return prompt, answers
    if not prompt or _find(prompt, own) is not None or _is_quoted(prompt, own):
        return own, rests
    if _keys(prompt[-length:]) == _keys(own):  # the answers repeat only its end
        return prompt, rests
    if prompt[-1]["role"] != "user":  # a system message or earlier turns, which the answers go on from
        return prompt + own, rests
    raise BadRecord(
        f"its prompt has {_described(prompt[-1:])}, and its answer is a conversation with another prompt, "
        f"{_described(own[-1:])}"
    )


def split_texts(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """Return what two texts begin with, and the rest of each. The cut is never inside a word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
    if _SPEAKER in shared:
        cut = shared.rindex(_SPEAKER) + len(_SPEAKER)
    else:
        if shared in (chosen, rejected):  # each text must keep an answer
            shared = shared[:-1]
        matches = _TO_LAST_WORD.match(shared), _AFTER_UNSPACED.match(shared)
        cut = max((match.end() for match in matches if match), default=0)
    return shared[:cut], [chosen[cut:], rejected[cut:]]


def is_transcript_of(prompt: str, answers: list[str]) -> bool:
    """Return True if both answers are whole dialogues in hh-rlhf's form, in which the prompt occurs."""
    shared = split_texts(*answers)[0]
    return shared.endswith(_SPEAKER) and prompt.strip() in shared and not shared.startswith(prompt)


def without_prompt(prompt: str, answers: list[str]) -> list[str]:
    """Remove the prompt from answers that all begin with it. One answer alone may just be quoting it."""
    for start in (prompt, prompt.strip()):
        if not start.strip() or not all(answer.startswith(start) for answer in answers):
            continue
        rests = [answer.removeprefix(start) for answer in answers]
        is_inside_word = any(re.fullmatch(r"\w\w", start[-1] + rest[:1], re.ASCII) for rest in rests)
        if all(map(str.strip, rests)) and not is_inside_word:
            return rests
    return answers


def _is_whole(answer: Messages, prompt: Messages) -> bool:
    """Return True if an answer is a whole conversation, with its own prompt."""
    if not answer:
        return False
    if answer[0]["role"] != "assistant":
        return True
    # It may open with a greeting, or be a reply that goes on for several turns.
    has_question = any(message["role"] == "user" for message in answer)
    return has_question and (not prompt or _find(prompt, answer) is not None)


def _prompt_length(wholes: list[Messages], prompt: Messages) -> int:
    """Return how many messages the conversations have before their answers."""
    first, last = wholes[0], wholes[-1]
    if len(wholes) == 2:
        shared = 0
        while shared < min(len(first), len(last)) and _key(first[shared]) == _key(last[shared]):
            shared += 1
        ended = shared in (len(first), len(last))
        return shared - 1 if ended and shared and first[shared - 1]["role"] == "assistant" else shared
    end = _find(prompt, first) if prompt else None
    if end is not None and end < len(first) and first[end]["role"] == "assistant":
        return end
    supplied = [number for number, message in enumerate(first, 1) if message["role"] != "assistant"]
    return max(supplied, default=0)


def _find(part: Messages, whole: Messages) -> int | None:
    """Return where `part` ends in `whole`, if it occurs there."""
    wanted, keys = _keys(part), _keys(whole)
    ends = range(len(keys), len(wanted) - 1, -1)
    return next((end for end in ends if keys[end - len(wanted) : end] == wanted), None)


def _is_quoted(prompt: Messages, own: Messages) -> bool:
    """Return True if the prompt is one question that a message holds, perhaps with more words around it."""
    return len(prompt) == 1 and any(_words(prompt[0]) in _words(message) for message in own)


def _words(message: Message) -> str:
    return " ".join(message.get("content", "").split())


def _key(message: Message) -> tuple[Any, ...]:
    """Return what two messages must share to be the same. White space around a question may differ."""
    content = message.get("content", "") if message["role"] == "assistant" else _words(message)
    return message["role"], content.strip(), message.get("tool_calls"), message.get("reasoning_content")


def _keys(messages: Messages) -> list[tuple[Any, ...]]:
    return list(map(_key, messages))


def _described(messages: Messages) -> str:
    if not messages:
        return "no message"
    return f"the {messages[0]['role']} message {sample(messages[0].get('content', ''))}"
