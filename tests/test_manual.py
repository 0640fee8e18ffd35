"""The keys, presets and messages that the manual names are real."""

import ast
import inspect
import re
from dataclasses import fields
from importlib.resources import files

import pytest

from launcher.config.hydra.layers import Composer
from launcher.config.parse import literal_values, schema_keys
from launcher.config.reference import all_keys, groups
from tests.support import ROOT

FILES = {
    "train.log",
    "train.jsonl",
    "train.csv",
    "train.parquet",
    "model.py",
    "train.py",
    "sweep.json",
    "model.stream",
    "model.NAME",
    "rollout.columns",
}
OTHER_PAGES = {"coming-from.md", "keys.md", "architecture.md"}


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def column(title):
    cells = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", read("coming-from.md")):
        head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if title in head:
            cells += [row[head.index(title)] for row in rows]
    return " ".join(cells)


def coming_from():
    return column("meshlaunch") + re.sub(r"(?m)^\|.*", "", read("coming-from.md"))


def meanings():
    return " ".join([*(key.meaning for key in all_keys().values()), *(g.summary for g in groups().values())])


def manual():
    return " ".join(read(page.name) for page in (ROOT / "docs").glob("*.md") if page.name not in OTHER_PAGES)


@pytest.mark.parametrize("text", [coming_from, meanings, manual])
def test_our_keys_and_presets_exist(text):
    keys, options, checked = schema_keys(), Composer().options, 0
    for word in " ".join(quoted(text())).split():
        name, _, value = word.strip("'\"~").partition("=")
        if (
            name in options and value.isidentifier() and value.islower() and value != "nightly"
        ):  # a user's own
            assert value in options[name], word
        elif re.fullmatch(r"\w+(\.\w+)+", name) and name.split(".")[0] in groups() and name not in FILES:
            key = ".".join(name.split(".")[:2])  # a mapping's own keys are the user's
            assert key in keys, word
            if value.isalpha() and value.islower() and literal_values(key):
                assert value in [*literal_values(key), "null"], word
            checked += 1
    assert checked > 10


def test_the_words_of_transformers_and_accelerate_are_theirs():
    from transformers import TrainingArguments

    assert set(quoted(column("`TrainingArguments`"))) <= {field.name for field in fields(TrainingArguments)}
    parser = (files("accelerate") / "commands/launch.py").read_text(encoding="utf-8")
    flags = [word for word in quoted(column("Accelerate")) if word.startswith("--")]
    assert flags and not [flag for flag in flags if f'"{flag}"' not in parser]


def test_the_words_of_trl_are_its_own():
    import trl

    theirs = {field.name for kind in (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig) for field in fields(kind)}
    theirs |= set(inspect.signature(trl.GRPOTrainer).parameters)
    assert quoted(column("trl")) and set(quoted(column("trl"))) <= theirs


def test_the_messages_of_troubleshooting_are_in_the_code():
    texts = [
        node.value
        for path in ROOT.glob("launcher/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    blocks = re.findall(r"```text\n(.*?)```", read("troubleshooting.md"), re.DOTALL)
    pieces = [piece.strip() for line in "".join(blocks).splitlines() for piece in line.split("...")]
    assert pieces and not [piece for piece in pieces if not any(piece in text for text in texts)]
