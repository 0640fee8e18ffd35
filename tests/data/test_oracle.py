"""Our tokens and masks against transformers' for every template of which trl has a training variant.

docs/chats.md gives the reason for each difference that is allowed here.
"""

import copy
import re

import pytest

from launcher.config.data import DataConfig
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.tally import Tally
from launcher.data.encode.tokenizer import Changes, load_tokenizer
from launcher.data.read.records import Record, RecordFormat, RecordOrigin
from launcher.data.rows import IGNORE
from launcher.errors import UsageError
from tests.data import oracle

REASONED = {name for name, row in oracle.CHATS.items() if re.search("reasoning_content|<think>", str(row))}


def ours(folder, template, tokenizer):
    """By conversation: the marked text, or the refusal, and the notes."""
    loaded = load_tokenizer(str(folder), changes=Changes(template))
    encoder, found = Encoder(RecordFormat("messages", ["messages"]), loaded, DataConfig(), 4096), {}
    for name, row in oracle.CHATS.items():
        tally = Tally()
        try:
            documents = encoder.encode([Record(copy.deepcopy(row), RecordOrigin("chats"), 1)], tally)
            text = oracle.marked(tokenizer, documents.tokens.tolist(), documents.labels != IGNORE)
        except UsageError as error:
            text = str(error)
        found[name] = text, tally.summary()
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
        if chat == "inline reasoning" and "Six sevens" not in got:
            assert "reasoning that the chat template leaves out" in notes
            return [text[text.rindex("42") :] for text in both]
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
        if "tool_calls" in str(row) and "Hull" not in want and chat != "words beside a call":
            assert "would teach an empty answer" in marks[chat][0]
            assert "would teach an empty answer" in published[chat][0]
            continue
        got, notes = published[chat]
        case = f"{pair.name}, {chat}"
        if chat in oracle.UNUSUAL:
            for text in (got, marks[chat][0]):
                yield case, learnt_words(text, row), learnt_words(want, row)
            continue
        yield f"{case}, with marks", marks[chat][0], want
        yield case, *allowed(pair.name, chat, through_the_stop(got), through_the_stop(want), notes)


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
def test_every_template(tmp_path):
    pairs = oracle.pairs()
    assert len(pairs) > 90
    assert check(pairs, tmp_path) > 3000
