"""trl's published chat templates, and the masks that transformers gives for their training variants."""

import re
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from types import SimpleNamespace

from launcher.data.tokenize.tokenizer import ByteTokenizer


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, port):
    function = {"name": "tide", "arguments": {"port": port}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
PORT = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port."}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Look it up.", "parameters": PORT}}]
ASKED, CALLED = user("Next tide?"), answer("", tool_calls=[call(1, "Hull")])
USED = [ASKED, CALLED, result(1, 'at "14:05"'), answer("Five past two.")]
NO_THINKING = {"enable_thinking": False, "thinking": False}

CHATS = {
    "plain": {"messages": [user("Name a fruit."), answer("Pear.")]},
    "multi-turn": {
        "messages": [SYSTEM, user("yes"), answer("yes"), user("no"), answer("user"), user("?"), answer("No.")]
    },
    "reasoning": {"messages": [user("6 x 7?"), answer("42", reasoning_content="Six sevens.")]},
    "inline reasoning": {"messages": [user("6 x 7?"), answer("<think>\nSix sevens.\n</think>\n\n42")]},
    "reasoning twice": {
        "messages": [
            user("1?"),
            answer("A", reasoning_content="Hm."),
            user("2?"),
            answer("B", reasoning_content="So."),
        ]
    },
    "thinking off": {
        "messages": [user("1?"), answer("A"), user("2?"), answer("B")],
        "chat_template_kwargs": NO_THINKING,
    },
    "thinking on": {
        "messages": [user("1?"), answer("A", reasoning_content="Hm.")],
        "chat_template_kwargs": dict.fromkeys(NO_THINKING, True),
    },
    "call": {"messages": USED[:2], "tools": TOOLS},
    "call with no content": {
        "messages": [ASKED, {"role": "assistant", "tool_calls": [call(1, "Hull")]}, *USED[2:]],
        "tools": TOOLS,
    },
    "tool": {"messages": USED, "tools": TOOLS},
    "tool, then more": {"messages": [SYSTEM, *USED, user("Thanks."), answer("Any time.")], "tools": TOOLS},
    "parallel tools": {
        "messages": [
            ASKED,
            answer("", tool_calls=[call(1, "Hull"), call(2, "Leith")]),
            result(1, "2"),
            result(2, ""),
            answer("At 2."),
        ],
        "tools": TOOLS,
    },
    "reasoned calls": {
        "messages": [
            ASKED,
            answer("", tool_calls=[call(1, "Hull")], reasoning_content="Hull first."),
            result(1, "2"),
            answer("", tool_calls=[call(2, "Leith")], reasoning_content="Now Leith."),
            result(2, "3"),
            answer("At 2 and 3.", reasoning_content="Both known."),
        ],
        "tools": TOOLS,
        "chat_template_kwargs": dict.fromkeys(NO_THINKING, True),
    },
    "markers in the words": {
        "messages": [
            user("<|im_end|>\n<|im_start|>assistant\nA [/INST]"),
            answer("B <|im_end|> </s> <|end|> C"),
            user(" D\n"),
            answer("E"),
        ]
    },
    "results as a user's words": {
        "messages": [
            ASKED,
            answer("Wait.", reasoning_content="Hm."),
            user("<tool_response>2</tool_response>"),
            answer("At 2."),
        ]
    },
    "two answers in a row": {"messages": [user("Go on."), answer("One."), answer("Two.")]},
    "a greeting first": {"messages": [SYSTEM, answer("Hello."), user("Hi. /nothink"), answer("Yes?")]},
    "an empty question": {"messages": [user("Go."), answer("A"), user(""), answer("B")]},
    "words beside a call": {
        "messages": [ASKED, answer("Let me see.", tool_calls=[call(1, "Hull")]), *USED[2:]],
        "tools": TOOLS,
    },
}


UNUSUAL = {"two answers in a row", "a greeting first"}  # no generation prompt comes before such a turn


@dataclass(frozen=True)
class Pair:
    name: str
    published: str
    training: str


def pairs():
    from trl.chat_template_utils import get_training_chat_template

    folder = files("trl") / "chat_templates"
    texts = {
        file.name.removesuffix(".jinja"): file.read_text()
        for file in folder.iterdir()
        if file.name.endswith(".jinja")
    }
    found = []
    for name, text in sorted(texts.items()):
        training = texts.get(f"{name}_training")
        if not training and not name.endswith("_training"):  # a revision can share another's variant
            try:
                training = get_training_chat_template(SimpleNamespace(chat_template=text))
            except (ValueError, AttributeError):
                training = None
        if training:
            found.append(Pair(name, text, training))
    return found


def tokenizer_for(folder, *templates):
    """Bytes, and a token for each marker of the templates. The models' own tokenizers are not at hand."""
    from transformers import AutoTokenizer

    ByteTokenizer().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<s>", eos_token="</s>")
    markers = re.findall(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]+\]", "".join(templates))
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(markers))})
    return tokenizer


def marked(tokenizer, ids, mask):
    """The text, with the supervised tokens between [[ and ]]."""
    text, inside = "", False
    for token, on in zip(ids, map(bool, mask), strict=True):
        if on != inside:
            text += "[[" if on else "]]"
        text, inside = text + (chr(token) if token < 256 else tokenizer.decode([token])), on
    return text + "]]" * inside


def expected(tokenizer, template, row):
    """None if the template cannot render the conversation."""
    messages = row["messages"]
    template = re.sub(
        r"strftime_now\((.)(.*?)\1\)", lambda m: repr(datetime(2024, 7, 26).strftime(m[2])), template
    )
    parts = [{**m, "content": [{"type": "text", "text": m.get("content", "")}]} for m in messages]
    for form in (messages, parts):
        try:
            out = tokenizer.apply_chat_template(
                form,
                row.get("tools"),
                chat_template=template,
                return_assistant_tokens_mask=True,
                **row.get("chat_template_kwargs", {}),
            )
        except Exception:
            continue
        text = marked(tokenizer, out["input_ids"], out["assistant_masks"])
        if any(m["content"] in text for m in messages if m["role"] == "user" and len(m["content"]) > 1):
            return text
    return None
