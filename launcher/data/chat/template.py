"""Rendering a chat template, probing how it marks turns, and stopping one that runs without end.

A template is a program, and may be a stranger's. transformers hands it only plain data, so our limits are
written into the template, in Jinja.
"""

import inspect
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.data.chat.messages import Message
from launcher.data.read.records import size_of

CHATML = "chatml"

# Some templates print today's date, which would make a run's tokens depend on the day.
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TODAY = datetime(2024, 7, 26)
_MARKUP = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"

_ASKED, _ANSWERED, _NEXT = "1618033988", "2718281828", "3141592653"  # no filter changes digits
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _ANSWERED}
_TOOL = "look_it_up"
_FUNCTION = {"name": _TOOL, "arguments": {"at": _ANSWERED}}
_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION, **_FUNCTION}],
}
_RESULT = {"role": "tool", "name": _TOOL, "tool_call_id": "call00001", "content": _NEXT}

MAX_STEPS = 100_000  # iterations of loops and calls of macros, for a short conversation
MAX_CHARACTERS = 1 << 24  # of its text or of one of its variables, for a short conversation
ADDED_LINES = 1  # before the template's first

_TOO_MANY_STEPS, _TOO_LONG = "meshlaunch: too many steps", "meshlaunch: too long"
_PROLOGUE = "{% set _usage = namespace(steps=0) %}\n"
_COUNT_STEP = (
    "{% set _usage.steps = _usage.steps + 1 %}{% if _usage.steps > _max_steps %}"
    f"{{{{ raise_exception('{_TOO_MANY_STEPS}') }}}}"
)
_CHECK_LENGTH = (
    f"{{% if NAME is sequence and NAME | length > _max_length %}}{{{{ raise_exception('{_TOO_LONG}') }}}}"
)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TAG = re.compile(
    rf"""\{{\#.*?\#\}}
    | \{{%[-+]?\s*raw\s*[-+]?%\}}.*?endraw\s*[-+]?%\}}
    | \{{\{{(?:{_STRING}|(?!\}}\}}).)*+\}}\}}
    | (?P<opening>\{{%[-+]?\s*(?P<name>\w+)(?:\s+(?P<target>[\w.]+)\s*=)?(?:{_STRING}|(?![-+]?%\}}).)*+)
      (?P<closing>[-+]?%\}})""",
    re.DOTALL | re.VERBOSE,
)


class Refused(ValueError):
    """The template raised an error for a conversation."""


def read_template(name: str) -> str:
    """Return the Jinja source that data.chat_template names."""
    if name == CHATML:
        return files(__package__).joinpath("chatml.jinja").read_text("utf-8")
    try:
        return Path(name).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot read data.chat_template={name[:80]}: {getattr(error, 'strerror', error)}. "
            f"Name a Jinja file in UTF-8, or {CHATML}."
        ) from None


def is_free_argument(tokenizer: Any, name: str) -> bool:
    """Return True if transformers would pass this argument to the template, and not take it as its own."""
    own = inspect.signature(tokenizer.apply_chat_template).parameters
    return name == "documents" or name not in (*own, "messages")


@dataclass(frozen=True)
class Endings:
    """The markers with which a template ends a turn. Each is "" where there is none."""

    last: str  # of an answer that ends the conversation
    earlier: str  # of an answer that more messages follow
    call: str  # of a turn that calls tools


class ChatTemplate:
    """A chat template with one set of arguments. `tokenizer` is a tokenizer of transformers."""

    def __init__(self, tokenizer: Any, source: str, args: dict[str, Any]) -> None:
        self.source = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call["format"])), source)
        self._tokenizer, self._args = tokenizer, args
        for name in args:
            if not is_free_argument(tokenizer, name):
                raise ValueError(f"{name!r} cannot be an argument of the chat template")

    def reads(self, name: str) -> bool:
        """Return True if the template's code has this name. A word in a comment does not count."""
        return name in self._names

    @cached_property
    def _names(self) -> set[str]:
        from jinja2 import Environment, TemplateSyntaxError

        try:
            tokens = list(Environment().lex(self.source))
        except TemplateSyntaxError:  # rendering reports it
            return set(re.findall(r"\w+", self.source))
        return {text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string")}

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        *,
        prompt: bool = False,
        source: str | None = None,
    ) -> str:
        """Render messages. `prompt` adds the generation prompt, and `source` replaces the template."""
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        return self.apply(messages, tools, prompt, source)

    def accepted_form(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], str]:
        """Return the messages in a form that the template accepts, and their rendered text."""
        try:
            return messages, self.render(messages, tools)
        except Refused:
            # Some templates need a content beside a tool call, and some join the arguments as text.
            filled = [{"content": "", **message} for message in messages]
            for form in (filled, *(list(map(_with_json_arguments, each)) for each in (messages, filled))):
                with suppress(Refused):
                    return form, self.render(form, tools)
            raise

    @cached_property
    def eos(self) -> str:
        return self._tokenizer.eos_token or ""

    @cached_property
    def tokens(self) -> set[str]:
        """The special and added tokens that the template may write."""
        named = [name for name in self._tokenizer.special_tokens_map.values() if isinstance(name, str)]
        added = self._tokenizer.get_added_vocab()
        return {text for text in added if text.strip() and text in self.source} | set(named)

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """A pattern that matches special tokens and markup such as <think> or [INST]."""
        known = sorted(self.tokens, key=lambda text: (-len(text), text))
        return re.compile("|".join([*map(re.escape, known), _MARKUP]))

    def pieces(self, text: str) -> list[str]:
        """Split a text into markers, words and single characters, for comparing it with another."""
        return re.findall(rf"{self.marker.pattern}|\w+|.", text, re.DOTALL)

    @cached_property
    def generation_prompt(self) -> str:
        """The text that follows a user's message when the model is asked to answer."""
        return self._probe([_QUESTION], prompt=True).rpartition(_ASKED)[2]

    @cached_property
    def endings(self) -> Endings:
        alone = self._closing(self._probe([_QUESTION, _ANSWER]))
        followed = self._probe([_QUESTION, _ANSWER, {"role": "user", "content": _NEXT}], prompt=True)
        between = self._markers_after_answer(followed.partition(_NEXT)[0])
        shared = shared_start(alone, between)
        if shared:
            last = earlier = self._stop_among(shared)
        elif alone:  # as in gpt-oss, whose <|return|> becomes <|end|> once the chat goes on
            last, earlier = self._stop_among(alone), next(iter(between), "")
        else:
            last = earlier = self._opener_as_stop(between)
        return Endings(last, earlier, self._call_ending(has_closer=bool(alone)))

    @cached_property
    def thought_marker(self) -> str:
        """The marker that opens the model's reasoning, such as <think>, or ""."""
        for turn in (_ANSWER, _CALL):  # some show it only before a tool call
            with suppress(Refused):
                text = self._probe([_QUESTION, {**turn, "reasoning_content": _NEXT}])
                before, found, _ = text.rpartition(_ASKED)[2].partition(_NEXT)
                if found:
                    return ["", *self.marker.findall(before)][-1]
        return ""

    @cached_property
    def writes_calls(self) -> bool:
        return _TOOL in self._call_probes[0] or _ANSWERED in self._call_probes[1]

    def _call_ending(self, has_closer: bool) -> str:
        if not self.writes_calls:
            return ""
        alone, followed = self._call_probes
        closing, between = self._closing(alone), self._markers_after_answer(followed.partition(_NEXT)[0])
        shared = shared_start(closing, between)
        if not has_closer:
            return self._opener_as_stop(between[len(shared) :])
        return self._stop_among(shared or closing)

    @cached_property
    def _call_probes(self) -> list[str]:
        """Two rendered conversations: one that ends with a tool call, and one in which it is answered."""
        texts = ["", ""]
        for number, messages in enumerate([[_QUESTION, _CALL], [_QUESTION, _CALL, _RESULT]]):
            with suppress(Refused):
                texts[number] = self._probe(messages)
        return texts

    def _closing(self, text: str) -> list[str]:
        """Return the markers after the last answer, without a generation prompt that is added unasked."""
        markers, prompt = self._markers_after_answer(text), self.marker.findall(self.generation_prompt)
        if len(prompt) > 1 and markers[-len(prompt) :] == prompt:
            return markers[: 1 - len(prompt)]  # the prompt's first marker closes the turn before it
        return markers

    def _markers_after_answer(self, text: str) -> list[str]:
        if _ANSWERED not in text:
            return []
        return self.marker.findall(text.rpartition(_ANSWERED)[2])

    def _stop_among(self, markers: list[str]) -> str:
        tokens = [marker for marker in markers if marker in self.tokens]
        return (tokens or markers or [""])[-1]

    def _opener_as_stop(self, markers: list[str]) -> str:
        """Return the token that opens the next turn, for a template that closes none, as GLM's."""
        if markers and markers[0] in self.tokens and markers[0] not in self.generation_prompt:
            return markers[0]
        return ""

    def _probe(self, messages: list[Any], prompt: bool = False) -> str:
        try:
            messages, _ = self.accepted_form(messages, None)
        except Refused:  # some insist on a system message
            messages, _ = self.accepted_form([{"role": "system", "content": "Help."}, *messages], None)
        return self.render(messages, prompt=prompt)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template needs content as a list of parts, as those of some multimodal models do."""

        def shows(message: Message) -> bool:
            with suppress(Refused):
                return _ASKED in self.apply([message], None, prompt=True)
            return False

        return not shows(_QUESTION) and shows(_in_parts(_QUESTION))

    def apply(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        prompt: bool = False,
        source: str | None = None,
    ) -> str:
        """Render the messages exactly as they are, without turning their content into parts."""
        from jinja2 import TemplateSyntaxError

        limits = limits_for(list(messages), tools, self._args)
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools,
                chat_template=with_checks(source or self.source),
                add_generation_prompt=prompt,
                tokenize=False,
                **self._args | limits,
            )
            check_length(text, limits)
            return text
        except TemplateSyntaxError as error:
            line = error.lineno - ADDED_LINES
            raise UsageError(
                f"The chat template is not valid Jinja: {error.message} (line {line}) "
                "Fix it, or name another with data.chat_template."
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            refuse_if_over_limit(error)
            raise Refused(f"the chat template refuses it ({error})") from None


def shared_start(first: list[str], second: list[str]) -> list[str]:
    """Return the items that both lists begin with."""
    return list(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def _in_parts(message: Message) -> Message:
    if "content" not in message:
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        function = call.get("function", {})
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        calls.append({**call, "function": {**function, "arguments": arguments}})
    if not calls:
        return message
    return {**message, "tool_calls": calls}


@lru_cache(maxsize=64)
def with_checks(source: str) -> str:
    """Return a template that writes the same text, but raises once it exceeds the limits of `limits_for`."""

    def add_check(tag: re.Match[str]) -> str:
        if tag["name"] in ("for", "macro", "call", "block"):
            check = _COUNT_STEP
        elif tag["name"] == "set" and tag["target"]:
            check = _CHECK_LENGTH.replace("NAME", tag["target"])
        else:
            return tag[0]
        # The last tag takes over the original's control of white space.
        return f"{tag['opening']} %}}{check}{{% endif {tag['closing']}"

    return _PROLOGUE + _TAG.sub(add_check, source)


def limits_for(messages: list[Any], *other_inputs: Any) -> dict[str, int]:
    """Return the limits for a template from `with_checks`. They grow with the size of the conversation."""
    size = size_of([messages, *other_inputs])
    return {
        "_max_steps": MAX_STEPS + 4 * (len(messages) ** 2 + size),
        "_max_length": MAX_CHARACTERS + 8 * size,
    }


def check_length(text: str, limits: dict[str, int]) -> None:
    if len(text) > limits["_max_length"]:
        raise ValueError(_TOO_LONG)


def refuse_if_over_limit(error: Exception) -> None:
    """Raise a UsageError if `error` comes from one of the limits."""
    excess = {
        _TOO_MANY_STEPS: f"runs more than {MAX_STEPS:,} loop iterations and macro calls",
        _TOO_LONG: f"makes a text of more than {MAX_CHARACTERS:,} characters",
    }
    if str(error) in excess:
        raise UsageError(
            f"The chat template {excess[str(error)]} for one conversation, which is the limit. "
            "Fix it, or name another with data.chat_template."
        ) from None
