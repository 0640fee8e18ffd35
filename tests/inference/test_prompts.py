"""`generate --prompts`, against transformers' generate."""

import csv
import io
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import launcher
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.hydra.compose import load_stored_config
from launcher.data.chat.template import read_template
from launcher.data.tokenize.hf_tokenizer import Changes
from launcher.data.tokenize.tokenizer import load_tokenizer
from launcher.generation import predictor
from launcher.generation.files import Answers, output_format, read_prompts
from launcher.generation.model import LoadedModel
from tests.forked import run_forked
from tests.ranks import on_ranks
from tests.train.runs import train

PROMPTS = ["mesh ra", "s", "ring step loss token row sh", "token tok", "row row row row lo", "ré", "mesh ra"]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    return tmp_path / "prompts.txt"


def _answer_each(world, run_dir, file, cases):
    return [
        list(LoadedModel(load_stored_config(run_dir, words), world).answer_file(str(file), **sampling))
        for words, sampling in cases
    ]


def test_greedy_answers_are_those_of_transformers(corpus, file, tmp_path):
    """With large random weights, so that every earlier token has a say."""
    run_dir = tmp_path / "run"
    train(corpus, f"run.dir={run_dir} model.init_std=0.3 train.steps=1 train.seq_len=96")
    export = launcher.export(run_dir, tmp_path / "export")
    model, expected = AutoModelForCausalLM.from_pretrained(export), []
    for prompt in PROMPTS:
        tokens = list(prompt.encode())
        written = model.generate(torch.tensor([tokens]), max_new_tokens=66)[0, len(tokens) :].tolist()
        reason = "stop" if written[-1] == 256 else "length"
        text = bytes(token for token in written if token < 256).decode(errors="replace")
        expected.append({"prompt": prompt, "generated": text, "finish_reason": reason})
    assert len({row["generated"] for row in expected}) > 3
    assert launcher.generate_file(run_dir, file, max_tokens=66, temperature=0) == expected


def test_sampled_answers_depend_on_neither_the_batch_nor_the_ranks(trained, file):
    run_dir, sampling = trained[0], {"max_tokens": 100, "temperature": 0.7, "seed": 3}
    alone = launcher.generate_file(run_dir, file, ["eval.batch=1"], **sampling)
    assert {row["finish_reason"] for row in alone} == {"stop", "length"}
    assert (
        alone[0]["generated"] == launcher.generate(run_dir, PROMPTS[0], **sampling) != alone[-1]["generated"]
    )
    assert any(len(row["prompt"] + row["generated"]) > 97 for row in alone)  # past the context
    cases = [([f"eval.batch={batch}"], sampling) for batch in (2, 16)]  # with 16, two ranks have no prompt
    assert on_ranks(3, _answer_each, run_dir, file, cases) == [[alone, alone]] * 3


@pytest.mark.gpu
def test_answers_on_gpus(trained, file):
    sampling = {"max_tokens": 6, "temperature": 0}
    ((found,), _) = on_ranks(2, _answer_each, trained[0], file, [(["eval.batch=4"], sampling)], device="cuda")
    assert found == launcher.generate_file(trained[0], file, ["run.device=cpu"], **sampling)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASKED},
        {"messages": [*ASKED, {"role": "assistant", "content": "Because."}], "prompt": "unread"},
        {"conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Why?"}]},
        {"prompt": ASKED, "label": False},
        {"Question": "Why?", "system": "Be brief.", "answer": "Because."},
    ],
)
@pytest.mark.parametrize("template", [None, "chatml"])
def test_each_kind_of_chat_has_the_tokens_of_transformers(row, template, tmp_path):
    tokenizer = load_tokenizer("bytes", changes=Changes(template and read_template(template)))
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (prompt,) = read_prompts(str(tmp_path / "rows.jsonl"), DataConfig(), tokenizer, chat=True)
    assert prompt.tokens == theirs.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert prompt.fields == row


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("lines.txt", "\ufeffa b\r\n\r\nc\r\n", ["a b", "c"]),
        ("table.csv", 'id;prompt\n1;"a\nb"\n2;NA\n', ["a\nb", "NA"]),
        ("padded.csv", 'id, prompt\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("column.csv", "question\na, b\nc\n", ["a, b", "c"]),
        ("array.json", '["a", {"text": 7}]', ["a", "7"]),
        ("alpaca.jsonl", '{"instruction": "a", "input": "b", "output": "c"}', ["a\n\nb\n\n"]),
    ],
)
def test_plain_prompts(name, content, texts, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    prompts = read_prompts(str(tmp_path / name), DataConfig(), load_tokenizer("bytes"), chat=False)
    assert [bytes(prompt.tokens).decode() for prompt in prompts] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no prompt"),
        ('{"prompt": "a"}\n{"prompt": " "}', "line 2: 'prompt' is empty"),
        ('{"prompt": "a"}\n{"prompt": null}', "line 2: 'prompt' is null"),
        ('{"prompt": "a"}\n{"prompt"', "line 2: this is not JSON"),
        ('{"query": "a"}', "the fields are 'query'. Name yours with data.prompt_field"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no message to answer"),
    ],
)
def test_a_bad_file_is_refused(trained, content, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        launcher.generate_file(trained[0], tmp_path / "rows.jsonl")


def test_the_command(trained, file, tmp_path):
    run_dir, out = shutil.copytree(trained[0], tmp_path / "run"), tmp_path / "answers.csv"
    with (run_dir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 50, "eval_loss": 0.1}\n')
    best = run_dir / "checkpoints/step_00000050"
    expected = launcher.generate_file(best, file, max_tokens=9)
    assert expected != launcher.generate_file(run_dir, file, max_tokens=9)

    words = ("generate", run_dir, "--prompts", file, "--max-tokens", 9, "--best")
    assert list(map(json.loads, run_forked(*words).splitlines())) == expected
    run_forked(*words, "--out", out, "run.nproc=2", "run.device=cpu")
    assert "exists; remove it" in run_forked(*words, "--out", out, status=2)
    with out.open(encoding="utf-8-sig", newline="") as table:
        assert [row["generated"] for row in csv.DictReader(table)] == [row["generated"] for row in expected]
    assert "not both" in run_forked(*words, "a prompt", status=2)
    assert json.loads(run_forked("eval", run_dir, "--best")) == pytest.approx(launcher.evaluate(best))


def test_the_output_has_the_format_of_its_name():
    records = [
        {"prompt": '=1+1, "é"\nb', "n": -3, "generated": "@x"},
        {"prompt": "a\tb", "tools": [{"k": None}], "generated": ""},
    ]

    def written(name):
        return "".join(output_format(name)(Answers(["prompt", "n", "tools", "generated"], iter(records))))

    table = [["prompt", "n", "tools", "generated"], ['\'=1+1, "é"\nb', "-3", "", "'@x"]]
    table.append(["a\tb", "", '[{"k": null}]', ""])
    for name, delimiter in (("a.CSV", ","), ("a.tsv", "\t")):
        assert (
            list(csv.reader(io.StringIO(written(name).removeprefix("\ufeff")), delimiter=delimiter)) == table
        )
    assert json.loads(written("a.json")) == records
    for name in (None, "a", "s3://bucket/a.jsonl"):
        assert list(map(json.loads, written(name).splitlines())) == records
    for name in ("a.txt", "a.parquet", "a.xlsx", "a.csv.gz"):
        with pytest.raises(UsageError, match=r"end its name in one of \.jsonl"):
            output_format(name)


def test_a_single_long_prompt_is_cut_with_a_notice_or_read_whole(trained, caplog):
    prompt, greedy = "pear " * 40, {"max_tokens": 1, "temperature": 0}
    launcher.generate(trained[0], prompt, **greedy)
    assert "only the last 96 tokens" in caplog.text and "eval.max_length=200" in caplog.text
    caplog.clear()
    logits = AutoModelForCausalLM.from_pretrained(trained[1])(torch.tensor([list(prompt.encode())])).logits
    assert launcher.generate(trained[0], prompt, ["eval.max_length=200"], **greedy) == chr(
        logits[0, -1].argmax()
    )
    assert "only the last" not in caplog.text


def test_a_log_is_told_of_progress_only_when_it_takes_long(monkeypatch, capsys):
    def double():
        asked = predictor.Predictor(SimpleNamespace(network=None), 8, torch.device("cpu"))
        return asked.map(lambda batch: [2 * n for n in batch], [1, 3, 2], 2, int), capsys.readouterr().err

    assert double() == ([2, 6, 4], "")
    monkeypatch.setattr(predictor, "_SECONDS_BETWEEN_LINES", 0)
    assert double() == ([2, 6, 4], "Answered 1 of 2 batches.\nAnswered 2 of 2 batches.\n")
