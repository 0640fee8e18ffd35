"""Our tokens and masks against transformers' for every template of which trl has a training variant.

docs/chats.md gives the reason for each difference that is allowed here.
"""

import copy
import re

import pytest

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.read.records import Record, RecordFormat, RecordOrigin
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.encoder import Encoder
from launcher.data.tokenize.tokenizer import Changes, load_tokenizer
from tests.data import oracle

SUPPLIED = ["Look it up", "14:05"]
ANSWERED = [
    "Six sevens",
    "Hm.",
    "So.",
    "Hull first",
    "Now Leith",
    "Both known",
    "Hull",
    "Leith",
    "Let me see",
]
REASONED = {name for name, row in oracle.CHATS.items() if re.search("reasoning_content|<think>", str(row))}


def ours(folder, template, tokenizer):
    """By conversation: the marked text, or the refusal, and the notes."""
    loaded = load_tokenizer(str(folder), changes=Changes(template))
    encoder, found = Encoder(RecordFormat("messages", ["messages"]), loaded, DataConfig(), 4096), {}
    for name, row in oracle.CHATS.items():
        try:
            documents, _, stats = encoder.encode([Record(copy.deepcopy(row), RecordOrigin("chats"), 1)])
        except UsageError as error:
            found[name] = str(error), ""
            continue
        text = oracle.marked(tokenizer, documents.tokens.tolist(), documents.labels != IGNORE)
        found[name] = text, stats.summary()
    return found


def through_the_stop(text):
    """trl marks the white space after a stop token."""
    return re.sub(r"(>)(\s+)\]\]", r"\1]]\2", text)


def without_thoughts(text):
    return re.sub(r"(?s)<think>.*?</think>\s*", lambda match: "[[" * ("[[" in match[0]), text)


def allowed(template, chat, got, want, notes):
    """The published template's result and trl's, less a difference that has a reason."""
    both = got, want
    if template.startswith("deepseek"):
        if template in ("deepseekv3_v5", "deepseekv3_v6") and "as the generation prompt does" in notes:
            both = [text.replace("<think>", "</think>") for text in both]
        return [text.replace("[[</think>", "</think>[[") for text in both]
    if template.startswith("qwen3") and got.count("<think>") < want.count("<think>"):
        return [without_thoughts(text) for text in both]  # trl's variant writes a thought in every turn
    if (
        template.startswith(("laguna", "qwen3_5_nothink")) and chat in REASONED
    ):  # reasoning, with thinking off
        return [without_thoughts(text).replace("[[\n", "[[") for text in both]
    if template.startswith("olmo3_instruct"):
        return got.replace("</s>]]", "<|im_end|>]]\n"), want
    if template == "diffusion_gemma":  # after a tool's result its generation prompt has no header
        return got, want.replace("]]<|turn>model\n[[", "<|turn>model\n").replace(
            "<tool_response|><|turn>model\n[[", "<tool_response|>[[<|turn>model\n"
        )
    return both


def differences(pair, folder):
    tokenizer = oracle.tokenizer_for(folder, pair.published, pair.training)
    tokenizer.save_pretrained(folder)
    marks, published = (ours(folder, template, tokenizer) for template in (pair.training, pair.published))
    for chat, row in oracle.CHATS.items():
        if (want := oracle.expected(tokenizer, pair.training, row)) is None:
            continue
        got, notes = published[chat]
        case = f"{pair.name}, {chat}"
        if loses_words(tokenizer, pair.training, row):
            yield f"{case}, with marks", is_refused_or_whole(marks[chat][0], row), "yes"
            if loses_words(tokenizer, pair.published, row):
                yield case, is_refused_or_whole(got, row), "yes"
            continue
        if loses_words(tokenizer, pair.published, row):
            yield f"{case}, with marks", marks[chat][0], want
            yield case, is_refused_or_whole(got, row), "yes"
            continue
        if chat in oracle.UNUSUAL:
            for text in (got, marks[chat][0]):
                yield case, learnt_words(text, row), learnt_words(want, row)
            continue
        yield f"{case}, with marks", marks[chat][0], want
        yield case, *allowed(pair.name, chat, through_the_stop(got), through_the_stop(want), notes)


def loses_words(tokenizer, template, row):
    """Return True if transformers' own text of the conversation lacks a part of it."""
    text = oracle.expected(tokenizer, template, row) or str(row)
    return any(words in str(row) and words not in text for words in (*SUPPLIED, *ANSWERED))


def is_refused_or_whole(text, row):
    learnt = "".join(re.findall(r"(?s)\[\[.*?\]\]", text))
    is_whole = all(words in learnt for words in ANSWERED if words in str(row))
    return "yes" if is_whole or re.search("the chat template (cannot write|refuses)", text) else text


def learnt_words(text, row):
    learnt = "".join(re.findall(r"(?s)\[\[.*?\]\]", text))
    return [message["content"] for message in row["messages"] if message["content"] in learnt]


def check(pairs, folder):
    results = [result for pair in pairs for result in differences(pair, folder / pair.name)]
    wrong = [
        f"{case}\n  ours {got[-300:]!r}\n  trl  {want[-300:]!r}" for case, got, want in results if got != want
    ]
    assert not wrong, "\n".join(wrong)
    return len(results)


def test_the_templates_that_are_hardest_to_mask(tmp_path):
    names = {"qwen3", "qwen3_6", "gptoss", "gemma4_v10", "glm4moe", "cohere2", "llama3_1", "mistral", "phi3"}
    pairs = [pair for pair in oracle.pairs() if pair.name in names]
    assert len(pairs) == len(names)
    assert check(pairs, tmp_path) > 250


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_template(tmp_path):
    pairs = oracle.pairs()
    assert len(pairs) > 90
    assert check(pairs, tmp_path) > 3000
