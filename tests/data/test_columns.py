"""A column is used, known to be irrelevant, or refused; and the keys that say which."""

import csv
import json
import re
import shlex

import pytest

from launcher import Trainer, load_config
from launcher.common.errors import UsageError
from launcher.config.data import MixPart
from tests.data.layouts import BAD, CHAT, PASSAGE, A, Q, answer, documents, named, turn, user
from tests.data.support import open_data, write_jsonl

ROW = {"prompt": Q, "completion": A}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **keys):
        return documents(write_jsonl(tmp_path / "a.jsonl", rows), **keys)

    return read


def test_a_context_comes_before_the_prompt_once(read):
    dolly = {"instruction": Q, "context": PASSAGE, "response": A, "category": "closed_qa"}
    assert read(dolly) == read(dolly | {"instruction": f"{PASSAGE}\n\n{Q}"}) == [turn(f"{PASSAGE}\n\n{Q}")]
    assert read(dolly, chat=False, **named("instruction", "response")) == [f"{PASSAGE}\n\n{Q}[[{A}$]]"]
    assert read(dolly, ignore_columns=["context"]) == [turn()]
    assert read(dolly, ignore_columns=["*"]) == read(dolly)
    with pytest.raises(UsageError, match=r"data\.columns\.context=context"):
        read({"messages": CHAT, "context": PASSAGE})
    assert read({"messages": CHAT, "context": PASSAGE}, columns={"context": "context"}) == read(dolly)


@pytest.mark.parametrize(
    ("good", "bad"),
    [(1, 0), (1.0, 0.0), ("1", "0"), ("TRUE", "False"), ("yes", "no"), (1, -1), ("good", "bad")],
)
def test_a_bad_answer_is_skipped_however_its_label_is_spelt(read, caplog, good, bad):
    caplog.set_level("INFO", "launcher")
    assert read(ROW | {"completion": BAD, "Label": bad}, ROW | {"Label": good}) == [turn()]
    assert "1 example skipped: its Label is false" in caplog.text


@pytest.mark.parametrize("name", ["labels", "is_correct", "desirable", "reward", "score", "thumbs_up"])
def test_a_label_of_another_name_must_be_named(read, name):
    rows = ROW | {"completion": BAD, name: 0}, ROW | {name: 1}
    with pytest.raises(UsageError, match=f"line 1: .* the column '{name}'"):
        read(*rows)
    assert read(*rows, columns={name: "label"}) == [turn()]


def test_a_column_that_the_user_names_has_no_other_meaning(read):
    rows = [{"claim": Q, "label": verdict} for verdict in ("true", "false")]
    assert read(*rows, **named("claim", "label")) == [turn(reply="true"), turn(reply="false")]
    for name in ("history", "system", "context", "tools", "weight", "images"):
        assert read({name: Q, "completion": A}, prompt_field=name) == [turn()]
    assert read({"instruction": Q, "input": A}, **named("instruction", "input")) == [turn()]
    assert read(ROW | {"label": "no"}, columns={"label": "input"}) == [turn(f"{Q}\n\nno")]


def test_a_class_is_not_taken_for_a_bad_answer(read):
    assert read(ROW | {"completion": "no", "label": "no"}) == [turn(reply="no")]
    row, keys = {"text": Q, "label": 0, "label_text": "negative"}, named("text", "label_text")
    with pytest.raises(UsageError, match=r"may be a class .*data\.columns\.label=label"):
        read(row, **keys)
    assert read(row, ignore_columns=["label"], **keys) == [turn(reply="negative")]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target_language", "French"),
        ("response_format", {"type": "json_object"}),
        ("meta_instruction", "Be brief."),
        ("knowledge", PASSAGE),
        ("patient_info", "Aged 60"),
        ("task", "Translate into French."),
        ("source", f"{PASSAGE} " * 6),
    ],
)
def test_a_column_that_only_looks_like_metadata_is_refused(read, name, value):
    with pytest.raises(UsageError, match=f"the column '{name}'"):
        read(ROW | {name: value})
    assert read(ROW | {"task": "translation", "source": PASSAGE, "language": "French"}) == [turn()]


def test_the_header_of_pairs_is_found_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text(f"Our pairs\n\nprompt, chosen, rejected\n{Q}, {A}, {BAD}\n")
    assert documents(tmp_path / "a.csv", dpo=True) == [turn(), turn(reply=BAD)]


IMAGE_PART = [{"type": "image", "image": "b.png", "text": ""}, {"type": "text", "image": "", "text": Q}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "images": ["a.png"]},
        {"messages": CHAT, "image_url": "a.png"},
        {"messages": [user(IMAGE_PART), answer()]},
        {"messages": [user([{"type": "input_audio", "input_audio": {"data": "AA"}}]), answer()]},
        {"messages": [user(images=["a.png"]), answer()]},
    ],
)
def test_examples_that_need_an_image_are_refused_or_skipped(read, row):
    text_only = {"messages": [user(IMAGE_PART[1:]), answer()], "images": []}
    with pytest.raises(UsageError, match=r"line 2: .*images, audio .* not supported"):
        read(text_only, row)
    assert read(text_only, row, skip_bad_rows=True) == [turn()]


def test_messages_as_json_in_a_cell(tmp_path, read):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROW, [json.dumps([message]) for message in CHAT]])
    assert (
        documents(tmp_path / "a.csv", chat="auto")
        == read({"chat": json.dumps(CHAT)}, field="chat")
        == [turn()]
    )
    for text in ('{"role": "admin", "content": "x"}', "[1, 2]", json.dumps([user("Hi."), answer()])):
        assert read(ROW | {"completion": text}) == [turn(reply=text)]
    with pytest.raises(UsageError, match="looks like a list of messages"):
        read(ROW | {"prompt": f"[{user()}\n {answer()}]"})  # as numpy prints an array


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (ROW | {"label": 2}, {}, "'label' is 2, which does not say whether"),
        ({"system": "Be brief.", "chat": Q}, {"field": "chat"}, "the column 'system'"),
        (ROW | {"weight": 0.5}, {}, "can weigh only 0 or 1"),
        ({"messages": [{"role": "system", "content": "A"}, *CHAT], "system": "B"}, {}, "differs from its"),
        (ROW | {"reasoning": "Think."}, {"chat": False}, "only by a chat template"),
        (ROW | {"reasoning": "Think."}, {}, "no form for reasoning .*such as chatml"),
        ({"messages": CHAT * 2, "reasoning": "Think."}, {}, "unclear which answer"),
        ({"text": Q, "note": PASSAGE}, {"columns": {"note": "context"}}, "has no place in an example"),
        (ROW, {"columns": {"pasage": "context"}}, "'pasage', which is no column"),
        (ROW, {"columns": {"a": "context"}, "ignore_columns": ["a"]}, "has two meanings"),
    ],
)
def test_refusals(read, row, keys, message):
    with pytest.raises(UsageError, match=message):
        read(row, **keys)


def test_the_proposed_key_works_and_the_cache_does_not_hide_the_refusal(read):
    row = ROW | {"hint": "It is green.", "Größe (cm)": 9, "known": "yes"}
    with pytest.raises(UsageError) as refusal:
        read(row, ignore_columns=["known"], skip_bad_rows=True)
    overrides = shlex.split(re.search(r"'data\.ignore_columns=.*?'", str(refusal.value))[0])
    assert read(row, ignore_columns=load_config(overrides).data.ignore_columns) == [turn()]
    with pytest.raises(UsageError, match="'hint'"):
        read(row)


def test_each_part_of_a_mix_can_have_its_own_columns(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [ROW | {"passage": PASSAGE}])
    second = write_jsonl(tmp_path / "b.jsonl", [ROW | {"passage": BAD}])
    mix = [
        MixPart(str(first), columns={"passage": "context"}),
        MixPart(str(second), ignore_columns=["passage"]),
    ]
    sizes = open_data(mix=mix, seq_len=64).sizes
    assert sizes[0].tokens - sizes[1].tokens == len(PASSAGE) + 2


@pytest.mark.parametrize("place", ["a.jsonl", "z.jsonl"])
def test_a_stream_is_refused_before_its_first_batch(tmp_path, place):
    write_jsonl(tmp_path / "a.jsonl", [ROW] * 300)
    with (tmp_path / place).open("a") as file:
        file.write(json.dumps(ROW | {"hint": "It is green."}))
    keys = {"streaming": True, "stream_block": 256, "stream_lanes": 1, "seq_len": 64}
    open_data(tmp_path, ignore_columns=["hint"], **keys).close()
    with pytest.raises(UsageError, match=rf"{place}, line \d+: .*'hint'"):
        open_data(tmp_path, **keys)


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_the_key_can_be_added_on_a_resume(tmp_path, streaming):
    rows = [{"prompt": f"{number}?", "completion": f"{number}!", "hint": "none"} for number in range(40)]
    data = f"data=files data.path={write_jsonl(tmp_path / 'a.jsonl', rows)} data.streaming={streaming}"
    common = f"{data} train.steps=2 train.seq_len=16 train.global_batch=2 data.eval_fraction=0".split()

    def run(name, *overrides):
        Trainer(load_config([*common, f"run.dir={tmp_path / name}", *overrides])).run()
        records = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [record["loss"] for record in records if "loss" in record][-1]

    run("parts", "data.ignore_columns=['*']", "train.stop_at=1")
    with pytest.raises(UsageError, match=r"data\.ignore_columns=\[hint\]"):
        run("parts", "data.ignore_columns=[]")
    assert run("parts", "data.ignore_columns=[hint]") == run("whole", "data.ignore_columns=[hint]")
