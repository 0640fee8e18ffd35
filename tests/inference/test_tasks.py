"""`eval.tasks`, against lm-eval's own backend for transformers."""

import json
import os
import random
import shutil
import signal
import sys
from functools import partial
from unittest import mock

import lm_eval
import numpy as np
import pytest
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import launcher
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_stored_config
from launcher.generation.model import context_length
from launcher.generation.predictor import Predictor
from launcher.storage.results import read_task_records
from launcher.storage.rundir import RunDirectory, read_records
from launcher.train.commands import evaluate
from launcher.train.run import run
from tests.forked import run_forked
from tests.ranks import on_ranks
from tests.support import ROOT, training_rows
from tests.train.runs import attempt, config_of

WORDS = ["mesh", "rank", "shard", "ring", "step", "loss", "token", "row"]
CODE = """
import random, zlib, numpy, torch
def checksum(row, results):
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    return {"checksum": zlib.crc32(results[0].encode()) % 1000, "length": len(results[0])}
"""
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "letter": {
        "output_type": "multiple_choice",
        "doc_to_choice": list("aehiot"),
        "doc_to_target": "label",
        "target_delimiter": "",
    },
    "ending": {"output_type": "loglikelihood", "doc_to_target": "ending", "target_delimiter": ""},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "ending",
        "generation_kwargs": {"until": ["ss", " ri"], "max_gen_toks": 20},
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True}
            for name in ("checksum", "length")
        ],
    },
}


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("tasks"), random.Random(0), []
    for number in range(12):
        *words, last = rng.choices(WORDS, k=rng.randint(1, 4))
        rows.append(
            {
                "question": " ".join([*words, last[:-1]]),
                "ending": last[-1] + "x" * (number % 3 == 0),
                "choices": rng.sample(WORDS, 3),
                "label": number % 3,
                "long": " ".join(rng.choices(WORDS, k=5 * number + 1)),
            }
        )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "code.py").write_text(CODE)
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "fewshot_split": "test"}
    for name, task in TASKS.items():
        text = yaml.safe_dump({"task": name, "doc_to_text": "question", **common, **task})
        if name == "written":
            text += "process_results: !function code.checksum\n"
        (folder / f"{name}.yaml").write_text(text)
    return folder


def key(folder, *names):
    return f"eval.tasks=[{','.join(f'{folder}/{name}.yaml' for name in names)}]"


def by_lm_eval(export, folder, names, **options):
    found = lm_eval.simple_evaluate(
        model=HFLM(str(export), device="cpu"),
        tasks=[f"{folder}/{name}.yaml" for name in names],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    return {
        f"task/{task}/{metric.removesuffix(',none')}": value
        for task, values in found["results"].items()
        for metric, value in values.items()
        if metric.endswith(",none") and "_stderr" not in metric
    }


def of_tasks(scores):
    return {
        name: value for name, value in scores.items() if name.startswith("task/") and "_stderr" not in name
    }


@pytest.fixture
def run_dir(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


@pytest.fixture(autouse=True)
def no_survey(monkeypatch):
    """lm-eval would ask pip what is installed."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


def _evaluate_each(world, run_dir, commands):
    return [attempt(evaluate, load_stored_config(run_dir, words)).value for words in commands]


def test_a_run_on_two_ranks_has_the_scores_of_lm_eval_on_its_export(trained, run_dir, folder):
    few = ["choice", "ending", "written"]
    commands = [
        [key(folder, *TASKS), "eval.batch=5"],
        [key(folder, "letter", "choice"), "eval.max_length=3"],
        [key(folder, *few), "eval.fewshot=2", "eval.chat=true", "eval.limit=7"],
    ]
    (plain, refusal, chat), other = on_ranks(2, _evaluate_each, run_dir, commands)
    assert other[::2] == [plain, chat]
    assert "Raise eval.max_length" in str(refusal) and str(other[1]) == str(refusal)

    assert of_tasks(plain) == pytest.approx(by_lm_eval(trained[1], folder, TASKS), rel=1e-4)
    expected = by_lm_eval(trained[1], folder, few, num_fewshot=2, apply_chat_template=True, limit=7)
    assert of_tasks(chat) == pytest.approx(expected, rel=1e-4)
    accuracy = plain["task/ending/acc"]
    assert 0 < accuracy < 1 and 0 < plain["task/written/length"] < 20 and plain["eval_loss"] > 0
    assert plain["task/ending/acc_stderr"] == pytest.approx((accuracy * (1 - accuracy) / 11) ** 0.5)

    first, second = read_task_records(RunDirectory(run_dir))
    assert first.metrics().items() <= plain.items() and second.metrics().items() <= chat.items()
    assert (second.step, second.by, second.settings["chat"]) == (100, "eval", True)
    assert {(score.samples, score.fewshot) for score in second.scores} == {(7, 2)}


def test_a_template_with_no_system_role_leaves_out_the_description(trained, folder, tmp_path):
    export = shutil.copytree(trained[1], tmp_path / "export")
    settings = json.loads((export / "tokenizer_config.json").read_text())
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}"
    (export / "chat_template.jinja").write_text(refusal + settings["chat_template"])
    for name, more in {"plain": {}, "prefixed": {"gen_prefix": "It is"}}.items():
        task = {"include": f"{folder}/choice.yaml", "task": name, "description": "About words.", **more}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task))

    output = run_forked("eval", export, key(tmp_path, "plain", "prefixed"), "eval.chat=true", "eval.limit=4")
    scores = json.loads(output.splitlines()[-1])
    expected = by_lm_eval(export, tmp_path, ["plain", "prefixed"], apply_chat_template=True, limit=4)
    assert expected and of_tasks(scores) == pytest.approx(expected, rel=1e-4)


def test_an_export_needs_no_data(trained, folder):
    output = run_forked("eval", trained[1], key(folder, "rolling"))
    scores = json.loads(output.splitlines()[-1])
    assert scores.pop("step") == 0
    assert scores == pytest.approx(by_lm_eval(trained[1], folder, ["rolling"]), rel=1e-4)


def test_the_generators_are_left_as_they_were(run_dir, folder):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def after(words):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        launcher.evaluate(run_dir, words)
        return draws()

    assert after([key(folder, "written"), "eval.limit=2"]) == after([])


def _train_and_stop(world, corpus, root, tasks):
    def start(line):
        return attempt(run, world.run_on_rank0(partial(config_of, corpus, line))).value

    def terminating(predictor, pairs):
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return likelihoods(predictor, pairs)

    line = f"run.dir={root}/scored {tasks} eval.batch=2 checkpointing.every=3 run.device=cpu"
    likelihoods = Predictor.likelihoods
    with mock.patch.object(Predictor, "likelihoods", terminating):
        stopped = start(line)
    return [stopped, start(line), start(line), start(f"run.dir={root}/plain run.device=cpu")]


@pytest.mark.slow
def test_a_run_scores_its_tasks_once_at_its_end(corpus, folder, tmp_path):
    tasks = key(folder, "ending", "written")
    results, _ = on_ranks(2, _train_and_stop, corpus, tmp_path, tasks)
    assert [(result.status, result.reason) for result in results] == [
        ("stopped", "SIGTERM"),
        *[("completed", None)] * 3,
    ]
    scored = RunDirectory(tmp_path / "scored")
    losses = [[row["loss"] for row in training_rows(tmp_path / name)] for name in ("scored", "plain")]
    assert losses[0] == losses[1]
    (row,) = [row for row in read_records(scored.metrics_file) if "task/ending/acc" in row]
    (record,) = read_task_records(scored)
    assert row == {"step": 6, **record.metrics()}

    with pytest.raises(UsageError, match=r"run\.trust_code=true"):
        launcher.evaluate(scored.path)
    assert of_tasks(launcher.evaluate(scored.path, [tasks])) == pytest.approx(of_tasks(row), rel=1e-4)

    earlier = scored.checkpoint(3)
    assert "eval_loss" not in launcher.evaluate(earlier, [key(folder, "ending"), "data.eval_path=gone.txt"])
    branch = [f"resume={earlier}", f"run.dir={tmp_path}/branch", "eval.tasks=[]", "train.stop_at=4"]
    launcher.Trainer(launcher.load_config(branch)).run()
    assert [record.step for record in read_task_records(scored)] == [6, 6, 3]
    assert [record.step for record in read_task_records(RunDirectory(tmp_path / "branch"))] == [3]


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ("", "checkpointing=none", "scores the last checkpoint"),
        ("", "eval.tasks=[gone.yaml]", "gone.yaml, which is not a file"),
        ("doc_to_text: '{{missing}}'", "", "lm-eval failed.*'missing' is undefined"),
        ("generation_kwargs: {until: [a], num_beams: 4}", "", "num_beams=4"),
        ("", "eval.max_length=20", "leaves none of 20 for the question"),
        ("unsafe_code: true", "", "would run the code"),
        pytest.param("", "eval.tasks=[helaswag]", "did you mean hellaswag", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(corpus, folder, tmp_path, change, words, message):
    (tmp_path / "changed.yaml").write_text(f"include: {folder}/written.yaml\ntask: changed\n{change}")
    config = config_of(corpus, f"run.dir={tmp_path}/run {key(tmp_path, 'changed')} {words}")
    with pytest.raises(UsageError, match=message):
        run(config)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "longest", "limit"),
    [
        ("hf", {"model_type": "llama"}, 500, None),
        ("hf", {"model_type": "gpt2"}, 500, 500),
        ("hf", {"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 500, 500),
        ("hf", {"model_type": "mistral", "sliding_window": 300}, 500, None),
        ("llama", {"model_type": "mistral", "sliding_window": 300}, 300, 300),
    ],
)
def test_a_pretrained_model_reads_as_far_as_it_is_exact(kind, settings, longest, limit, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**settings, "max_position_embeddings": 500}))
    config = launcher.load_config([f"model={kind}", f"model.path={tmp_path}", "train.seq_len=64"])
    assert context_length(config, is_trained=True) == longest
    if limit:
        with pytest.raises(UsageError, match=f"eval.max_length={limit} or less"):
            context_length(config, is_trained=True, wanted=limit + 1)
    else:
        assert context_length(config, is_trained=True, wanted=900) == 900


def test_a_missing_package_is_named(run_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UsageError, match="pip install lm-eval"):
        launcher.evaluate(run_dir, ["eval.tasks=[hellaswag]"])


def test_a_newer_format_is_refused_and_a_damaged_row_passed_over(tmp_path):
    run = RunDirectory(tmp_path)
    run.tasks_file.write_text('{"format_version": 1, "step": 3}\n{"step"')
    assert read_task_records(run) == []
    run.tasks_file.write_text('{"format_version": 2}\n')
    with pytest.raises(UsageError, match="newer format"):
        read_task_records(run)


def test_the_tasks_of_the_manual_read_the_right_numbers(tmp_path, monkeypatch):
    row = json.dumps({"question": "How many?", "answer": "600 * 2 = 1200\n#### 1,200"})
    for name in ("train", "test"):
        (tmp_path / f"{name}.jsonl").write_text(f"{row}\n" * 4)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    class Recital(lm_eval.api.model.LM):
        loglikelihood_rolling = None

        def loglikelihood(self, requests):
            return [(-len(request.args[1]) * np.log(4), False) for request in requests]

        def generate_until(self, requests):
            return ["#### 1200", "It is $1,200.00.", "#### 12", "1200, or 7."]

    files = [str(file) for file in ROOT.glob("docs/examples/gsm8k/*.yaml")]
    found = lm_eval.simple_evaluate(Recital(), tasks=files, task_manager=TaskManager(include_defaults=False))
    solved, answers = (found["results"][f"gsm8k_{name}"] for name in ("solved", "answers"))
    assert (solved["exact_match,marked"], solved["exact_match,last"]) == (0.25, 0.5)
    assert answers["bits_per_byte,none"] == pytest.approx(2)


def _train_with_tasks(world, corpus, lines):
    return [run(world.run_on_rank0(partial(config_of, corpus, line))).status for line in lines]


@pytest.mark.slow
def test_tasks_are_scored_during_training_and_change_nothing(corpus, folder, tmp_path):
    tasks = f"{key(folder, 'choice', 'written')} eval.tasks_every=2 eval.limit=4 eval.fewshot=1"
    tasks += " eval.max_length=90"
    common = "train.steps=5 checkpointing.every=2 model.experts=4 moe.balance=bias moe.weight=0.1"
    lines = [
        f"{common} run.dir={tmp_path / 'plain'} mesh=fsdp_tp",
        f"{common} run.dir={tmp_path / 'tp'} mesh=fsdp_tp {tasks}",
        f"{common} run.dir={tmp_path / 'pp'} mesh=fsdp_pp {tasks} train.stop_at=2",
        f"resume={tmp_path / 'pp'} run.trust_code=true",
    ]
    on_ranks(2, _train_with_tasks, corpus, lines)
    losses = [[row["loss"] for row in training_rows(tmp_path / name)] for name in ("tp", "plain")]
    assert losses[0] == losses[1]
    split, piped = (read_task_records(RunDirectory(tmp_path / name)) for name in ("tp", "pp"))
    assert [record.step for record in split] == [record.step for record in piped] == [2, 4, 5]
    later = launcher.evaluate(
        RunDirectory(tmp_path / "tp").checkpoint(4), ["run.trust_code=true", "run.nproc=1"]
    )
    assert of_tasks(split[1].metrics()) == of_tasks(piped[1].metrics()) == pytest.approx(of_tasks(later))

    answers, other = (
        read_records(tmp_path / name / "task_answers" / split[1].answers) for name in ("tp", "pp")
    )
    written = [answer for answer in answers if answer["task"] == "written"]
    assert [answer["scores"]["length"] for answer in written] == [len(one["generated"][0]) for one in written]
    assert (
        np.mean([answer["scores"]["checksum"] for answer in written])
        == split[1].metrics()["task/written/checksum"]
    )
    assert len(written) == 4 and answers[0]["logprobs"] == pytest.approx(other[0]["logprobs"], rel=1e-4)
