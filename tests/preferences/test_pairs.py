"""From a file of preferences to rows, and what is refused."""

import json
from dataclasses import replace

import pytest

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.data.preview import as_text, inspect_sequences
from launcher.modeling.build import build_spec
from launcher.train.model import check_techniques
from tests.preferences.support import as_messages, pairs, turn, write

ROW = {"prompt": "2+2", "chosen": "=4", "rejected": "=five"}


def rows_of(tmp_path, records, words="", count=1, objective="dpo"):
    file = write(tmp_path / "pairs.jsonl", records)
    common = f"objective={objective} data=files data.path={file} data.eval_fraction=0 data.shuffle=false"
    return inspect_sequences(load_config(f"{common} {words}".split()), 1, count, None)


def shown(row):
    """Each document's bytes, and those of them that carry the loss."""

    def text(ids):
        return "".join("$" if token == 256 else chr(token) for token in ids)

    return [(text(one.tokens), text(one.labels[one.labels >= 0])) for one in row.documents]


def test_a_pair_is_two_documents_of_one_row(tmp_path):
    rows, tokenizer = rows_of(tmp_path, [ROW, ROW], "data.packing=none", count=2)
    assert shown(rows[1]) == [("2+2=4$", "=4$"), ("2+2=five$", "=five$")]
    assert [(one.location.number, one.location.continues) for one in rows[1].documents] == [(2, False)] * 2
    assert "2+2[[=five" in as_text(rows, tokenizer)


@pytest.mark.parametrize("words", ["", "data.streaming=true data.stream_block=90", "data.eval_fraction=0.3"])
def test_packing_never_parts_a_pair(tmp_path, words):
    records = pairs(40)
    wanted = {tuple(f"{r['prompt']}{r[name]}$" for name in ("chosen", "rejected")) for r in records}
    rows, _ = rows_of(tmp_path, records, f"train.seq_len=128 {words}", count=30)
    assert max(len(row.documents) for row in rows) > 2
    for row in rows:
        texts = [text for text, _ in shown(row)]
        assert set(zip(texts[::2], texts[1::2], strict=True)) <= wanted


def test_every_form_of_a_conversation_gives_the_same_row(tmp_path):
    chat = as_messages(ROW)
    whole = {name: chat["prompt"] + chat[name] for name in ("chosen", "rejected")}
    single = {name: chat[name][0] for name in ("chosen", "rejected")}
    forms = [chat, whole, ROW | whole, chat | whole, chat | single, chat | {"prompt": "2+2"}, ROW]
    rows, _ = rows_of(tmp_path, forms, "data.packing=none data.chat=true", count=len(forms))
    wanted = [("user: 2+2\nassistant: =4$", "=4$"), ("user: 2+2\nassistant: =five$", "=five$")]
    assert list(map(shown, rows)) == [wanted] * len(forms)


def test_earlier_answers_are_a_part_of_the_prompt(tmp_path):
    before = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    record = {"chosen": [*before, turn("assistant", "d")], "rejected": [*before, turn("assistant", "e")]}
    (row,), _ = rows_of(tmp_path, [record])
    assert [labels for _, labels in shown(row)] == ["d$", "e$"]


@pytest.mark.parametrize("overlong", ["split", "drop", "truncate"])
def test_a_pair_is_kept_or_skipped_whole(tmp_path, caplog, overlong):
    records = [ROW | {"rejected": "x" * 40}, ROW | {"rejected": " "}, ROW | {"prompt": "p" * 9}, ROW]
    rows, _ = rows_of(tmp_path, records, f"train.seq_len=16 data.packing=none data.overlong={overlong}", 2)
    assert shown(rows[1]) == [("2+2=4$", "=4$"), ("2+2=five$", "=five$")]
    assert "1 example skipped: empty" in caplog.text
    if overlong == "truncate":
        assert shown(rows[0]) == [("2+2=4$", "=4$"), ("2+2xxxxxxx", "xxxxxxx")]
        assert "1 example truncated" in caplog.text and "1 example skipped: cut off" in caplog.text
    else:
        assert shown(rows[0]) == shown(rows[1]) and "2 examples skipped" in caplog.text


@pytest.mark.parametrize("record", [ROW, ROW | {"text": "2+2 is four"}])
def test_preferences_under_lm_name_the_recipe(tmp_path, record):
    with pytest.raises(UsageError, match="objective=dpo"):
        rows_of(tmp_path, [record], objective="lm")


KIND, ASKED = turn("system", "Be kind."), turn("user", "2+2")
GOOD, WRONG = turn("assistant", "=4"), turn("assistant", "=five")


@pytest.mark.parametrize(
    ("record", "before"),
    [
        (
            {"prompt": [ASKED], "chosen": [KIND, ASKED, GOOD], "rejected": [KIND, ASKED, WRONG]},
            "system: Be kind.\n",
        ),
        (
            {"prompt": [KIND, ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, WRONG]},
            "system: Be kind.\n",
        ),
        ({"prompt": "2+2", "chosen": [ASKED, GOOD], "rejected": [turn("user", "2+2 "), WRONG]}, ""),
        ({"prompt": "2+2", "chosen": [ASKED, GOOD], "rejected": "=five"}, ""),
        ({"prompt": "2+2", "chosen": [GOOD], "rejected": [ASKED, WRONG]}, ""),
        ({"prompt": "2+2", "chosen": "2+2 =4", "rejected": "2+2 =five"}, ""),
        ({"prompt": "2+2", "chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, WRONG])}, ""),
    ],
)
def test_a_prompt_that_the_answers_repeat_is_asked_once(tmp_path, record, before):
    (row,), _ = rows_of(tmp_path, [record], "data.packing=none data.chat=true")
    assert shown(row) == [(f"{before}user: 2+2\nassistant: {text}", text) for text in ("=4$", "=five$")]


def test_one_answer_may_quote_the_prompt(tmp_path):
    (row,), _ = rows_of(tmp_path, [ROW | {"rejected": "2+2 is hard"}], "data.packing=none")
    assert shown(row)[1] == ("2+22+2 is hard$", "2+2 is hard$")


HH = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Name a fruit.\n\nAssistant:"


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "more"),
    [
        (HH, " Pear.", " Granite.", {}),
        (HH, " A pear.", " A pebble.", {"prompt": "Name a fruit."}),
        ("The sky is", " blue.", " black.", {}),
        ("The sky is", " blue", " blue and vast.", {}),
    ],
)
@pytest.mark.parametrize("words", ["", "data.chat=true"])
def test_an_implied_prompt_is_what_both_texts_begin_with(tmp_path, prompt, chosen, rejected, more, words):
    record = {"chosen": prompt + chosen, "rejected": prompt + rejected, **more}
    (row,), _ = rows_of(tmp_path, [record], f"data.packing=none train.seq_len=256 {words}")
    assert shown(row) == [(f"{prompt}{text}$", f"{text}$") for text in (chosen, rejected)]


def test_pairs_with_the_same_tokens_on_both_sides_are_skipped_and_counted(tmp_path, caplog):
    late = {"chosen": "x" * 40 + "4", "rejected": "x" * 40 + "5"}
    same = {"chosen": [ASKED, GOOD], "rejected": "=4"}
    records = [ROW | {"rejected": "=4"}, ROW | late, ROW | same, ROW]
    rows, _ = rows_of(tmp_path, records, "data.packing=none train.seq_len=64", count=2)
    assert [one.location.number for row in rows for one in row.documents] == [4] * 4
    assert "2 examples skipped: both answers are the same" in caplog.text
    assert "1 example skipped: its answers differ only beyond train.seq_len" in caplog.text


@pytest.mark.parametrize(
    ("record", "words", "message"),
    [
        ({"text": "a"}, "", "objective=dpo reads 'prompt', 'chosen' and 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, "", "line 1: it has no 'prompt'"),
        ({"chosen": [KIND, ASKED, GOOD], "rejected": [ASKED, WRONG]}, "", "follow different prompts"),
        (ROW | {"chosen": [ASKED, GOOD], "rejected": [turn("user", "3+3"), WRONG]}, "", "different prompts"),
        ({"prompt": "3+3", "chosen": [ASKED, GOOD], "rejected": [ASKED, WRONG]}, "", r"columns=\[prompt\]"),
        ({"problem": "2+2", "chosen": "It is 4", "rejected": "It is 5"}, "", "the column 'problem'"),
        (ROW | {"label": 0}, "", "the column 'label'"),
        (ROW | {"rejected": 1.5}, "", "line 1: 'rejected' is 1.5, not text"),
        (ROW, "data.packing=concat", "data.packing=fit or none"),
        (ROW, "data.completion_field=chosen", "data.completion_field to null"),
        (ROW, "objective.z_loss=0.1", "for objective=lm"),
        (ROW, "objective.gamma=1", "for objective.loss=simpo"),
    ],
)
def test_refusals(tmp_path, record, words, message):
    with pytest.raises(UsageError, match=message):
        rows_of(tmp_path, [record], words)


def test_what_cannot_take_dpo_says_so():
    with pytest.raises(UsageError, match=r"objective\.beta is for objective=dpo"):
        load_config(["objective.beta=0.5"])
    config = load_config(["objective=dpo", "data.packing=none"])
    spec = replace(build_spec(config, 257), no_packing_reason="It has attention of its own")
    with pytest.raises(UsageError, match="two answers in a sequence"):
        check_techniques(spec, config, config.mesh.fit(1))
