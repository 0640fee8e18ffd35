"""Changing any meaningful field of an example changes its tokens or labels, or the example is refused.

Examples are generated from a layout, a seeded choice of further columns, message keys and content parts, a
way to store them, and a tokenizer. The generator alone says which fields are meaningful.
"""

import copy
import json
import random
from collections import Counter
from importlib.resources import files

import pytest

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.chat.template import read_template
from launcher.data.loader import make_encoder
from launcher.data.read.fields import detect_format, detect_pairs
from launcher.data.read.records import Record, RecordOrigin
from launcher.data.tokenize.tokenizer import ByteTokenizer, Changes, load_tokenizer
from tests.data import oracle

TEMPLATES = ["qwen3", "llama3_1", "gptoss", "phi3", "deepseekv3"]
WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "inlet", "jetty"]
TEXT_COLUMNS = "system system_prompt context input reasoning thinking passage hint rationale options image"
VERDICTS = [(True, False), (1, 0), ("yes", "no"), ("1.0", "0.0")]


class Field:
    """A meaningful value, and another that means something else."""

    def __init__(self, value, other):
        self.value, self.other = value, other


class Generator:
    def __init__(self, seed):
        self.rng, self.fields = random.Random(seed), []

    def field(self, value, other):
        self.fields.append(Field(value, other))
        return self.fields[-1]

    def text(self):
        return self.field(
            *(" ".join(self.rng.choices(WORDS, k=4)) + f" {self.rng.random():.6}" for _ in "ab")
        )

    def maybe(self, chance):
        return self.rng.random() < chance

    def content(self, is_answer):
        if not self.maybe(0.25):
            return self.text()
        parts = [{"type": "text", "text": self.text()}]
        if self.maybe(0.1):
            parts.append({"type": "image", "image": self.text(), "text": ""})
        if self.maybe(0.1):
            parts[0]["train"] = self.field(True, False)
        if is_answer and self.maybe(0.3):
            parts.insert(0, {"type": "thinking", "thinking": self.text()})
        return parts

    def message(self, role, is_learnt=False):
        message = {"role": role, "content": self.content(is_learnt), "id": "m1"}
        if is_learnt and self.maybe(0.3):
            message[self.rng.choice(["reasoning_content", "thinking", "reasoning"])] = self.text()
        if is_learnt and self.maybe(0.3):
            message[self.rng.choice(["weight", "loss", "train", "loss_mask"])] = self.field(1, 0)
        if self.maybe(0.03):
            message[self.rng.choice(["attachment", "quote", "images"])] = self.text()
        return message

    def chat(self):
        messages = [self.message("system")] if self.maybe(0.3) else []
        for _ in range(self.rng.randint(1, 2)):
            messages.append(self.message("user"))
            if self.maybe(0.25):
                function = {"name": self.field("dig", "fill"), "arguments": {"depth": self.field(1, 1.5)}}
                calling = (
                    self.message("assistant", is_learnt=True) if self.maybe(0.5) else {"role": "assistant"}
                )
                messages += [calling | {"tool_calls": [{"type": "function", "function": function}]}]
                messages += [self.message("tool")]
            messages.append(self.message("assistant", is_learnt=True))
        return messages

    def half(self, role):
        return [self.message(role, is_learnt=role == "assistant")] if self.maybe(0.4) else self.text()

    def example(self, layout):
        """Return a row of this layout, and the keys that name its fields."""
        if layout == "text":
            return {"text": self.text(), **self.some({"answer": self.text, "summary": self.text})}, {}
        if layout == "ids":
            masks = [
                "labels",
                "attention_mask",
                "completion_mask",
                "loss_mask",
                "position_ids",
                "loss_weights",
            ]
            makers = dict.fromkeys(masks, lambda: self.field([1, 1, 1], [1, 1, 0]))
            makers["position_ids"] = lambda: self.field([0, 1, 2], [0, 1, 0])
            return {"input_ids": self.field([5, 6, 7], [5, 8, 7]), **self.some(makers)}, {}
        row, keys = self.main_fields(layout), {}
        if layout == "named":
            keys = {"prompt_field": "question", "completion_field": "label"}
        return self.further_columns() | row, keys

    def main_fields(self, layout):
        if layout in ("messages", "conversations"):
            return {layout: self.chat()}
        if layout == "whole pairs":
            question = self.message("user")
            return {side: [question, self.message("assistant", True)] for side in ("chosen", "rejected")}
        prompt, *answers = {
            "completion": ["prompt", "completion"],
            "alpaca": ["instruction", "output"],
            "named": ["question", "label"],
            "pairs": ["prompt", "chosen", "rejected"],
        }[layout]
        return {prompt: self.half("user"), **{name: self.half("assistant") for name in answers}}

    def further_columns(self):
        makers = dict.fromkeys(TEXT_COLUMNS.split(), self.text)
        makers |= dict.fromkeys(
            ["kto_tag", "is_good", "reward"], lambda: self.field(*self.rng.choice(VERDICTS))
        )
        makers["weight"] = lambda: self.field(1, 0)
        makers["history"] = lambda: [[self.text(), self.text()]]
        makers["documents"] = lambda: [{"title": "A", "text": self.text()}]
        makers["chat_template_kwargs"] = lambda: {"persona": self.text()}
        makers["tools"] = lambda: [
            {"type": "function", "function": {**oracle.TOOLS[0]["function"], "description": self.text()}}
        ]
        return self.some(makers)

    def some(self, makers):
        return {name: makers[name]() for name in self.rng.sample(list(makers), self.rng.choice([0, 1, 1]))}


def filled(value, changed):
    """Return the row with each field's value, or its other value if it is the one that is `changed`."""
    if isinstance(value, Field):
        return copy.copy(value.other if value is changed else value.value)
    if isinstance(value, dict):
        return {key: filled(item, changed) for key, item in value.items()}
    return [filled(item, changed) for item in value] if isinstance(value, list) else value


def as_cells(row):
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}


def outcome(row, config, tokenizer, is_pair):
    """Return the tokens, labels and document bounds of a row, or None if it is refused."""
    record = Record(row, RecordOrigin("generated"), 1)
    try:
        record_format = (detect_pairs if is_pair else detect_format)(record, config)
        own = None if record_format.kind == "ids" else tokenizer
        documents = make_encoder(record_format, own, config, 1 << 14).encode([record]).documents
    except UsageError:
        return None
    return documents.tokens.tolist(), documents.targets.tolist(), documents.starts.tolist()


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    sources = [(files("trl") / f"chat_templates/{name}.jinja").read_text() for name in TEMPLATES]
    sources.append(read_template("chatml"))
    oracle.tokenizer_for(folder, *sources).save_pretrained(folder)
    templated = [load_tokenizer(str(folder), changes=Changes(source)) for source in sources]
    return dict(zip(["bytes", *TEMPLATES, "chatml"], [ByteTokenizer(), *templated], strict=True))


LAYOUTS = [
    "text",
    "ids",
    "messages",
    "conversations",
    "completion",
    "alpaca",
    "named",
    "pairs",
    "whole pairs",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_meaningful_field_counts_and_metadata_does_not(tokenizers, layout):
    counts = Counter()
    for seed in range(200):
        generator = Generator(f"{layout} {seed}")
        example, keys = generator.example(layout)
        name = generator.rng.choice(list(tokenizers))
        store = as_cells if generator.maybe(0.3) else dict
        reading = DataConfig(chat=generator.rng.choice(["auto", "auto", False]), **keys), tokenizers[name]
        row = store(filled(example, None))
        original = outcome(row, *reading, "pairs" in layout)
        described = row | {"id": seed, "source": "a test", "token_count": 9}
        assert outcome(described, *reading, "pairs" in layout) == original, f"{name}: {row}"
        counts["refused" if original is None else "read"] += 1
        for field in generator.fields if original else ():
            changed = outcome(store(filled(example, field)), *reading, "pairs" in layout)
            assert changed != original, f"{name} ignores {field.value!r} in {row}"
    assert counts["read"] >= 10, counts  # refusing everything would pass too
