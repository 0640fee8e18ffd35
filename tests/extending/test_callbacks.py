"""Callbacks from the config, where their metrics go, and objectives that are refused."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launcher
from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.config.step import CallbackConfig, ObjectiveConfig
from launcher.objectives.custom import CustomObjective
from launcher.tracking.report import write_report
from launcher.train.callbacks import load_callback
from tests.extending.user import TARGET
from tests.train.runs import train


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("callbacks")
    callbacks = f"[{TARGET}.Diary,{{target:{TARGET}.by_rank,args:{{power:2}},every:3}}]"
    outcomes = train(
        corpus,
        f"callbacks={callbacks} log.every=2 checkpointing.every=2 objective.z_loss=0.1 logger=tensorboard "
        f"train.stop_at=4 run.dir={folder}",
    )
    outcomes += train(corpus, f"resume={folder} run.trust_code=true", ranks=3)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return folder, outcomes, rows


def logged(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def test_a_metric_is_the_sum_over_the_count_of_the_ranks_that_log_it_at_any_step(run):
    _, _, rows = run
    assert logged(rows, "pair") == [(3, 0), (6, (0 + 1 + 4) / (1 + 2 + 3))]
    assert logged(rows, "alone") == [(6, 6)]
    assert [step for step, _ in logged(rows, "loss")] == [1, 2, 4, 6]


def test_callbacks_hear_of_the_start_each_evaluation_and_each_whole_checkpoint(run):
    _, _, rows = run
    assert logged(rows, "began") == [(0, 0), (4, 16)]
    assert [saved for _, saved in logged(rows, "saved")] == [2, 4, 6]
    expected = [(step, pytest.approx(math.exp(loss))) for step, loss in logged(rows, "eval_loss")]
    assert logged(rows, "<perplexity>") == expected
    assert len(expected) == 2


def test_metrics_reach_the_console_the_logger_and_the_report(run):
    folder, outcomes, _ = run
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    page = write_report(folder).read_text()
    for name in ("z_loss", "cross_entropy", "pair", "saved"):
        assert f"  {name} " in outcomes[0].output
        assert events.Scalars(name)
        assert f'<figcaption>{name}</figcaption><div class="chart"' in page
    assert "<figcaption>&lt;perplexity&gt;</figcaption>" in page


def test_a_stored_callback_needs_consent_which_the_printed_command_gives(run):
    folder, outcomes, _ = run
    with pytest.raises(UsageError, match=r"callbacks=.*run.trust_code=true"):
        launcher.load_config([f"resume={folder}"])
    assert outcomes[0].output.endswith("run.trust_code=true\n")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"{TARGET}.TARGET", "is not a callback"),
        (f"{TARGET}.Missing", "cannot be imported"),
        (CallbackConfig(f"{TARGET}.Shift", {"rates": 2}), "does not fit Shift"),
    ],
)
def test_what_is_no_callback_is_refused(entry, message):
    with pytest.raises(UsageError, match=message):
        load_callback(entry)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("centred", "depends on which tokens it is given together"),
        ("own_document_sums", "tokens.document_sum"),
        ("averaged", "leave the mean to the trainer"),
        ("misnamed", "a metric named 'lr'"),
        ("detached", "has no gradient"),
    ],
)
def test_an_objective_that_is_not_of_each_token_is_refused(name, message):
    objective = CustomObjective(Config(objective=ObjectiveConfig("custom", target=f"{TARGET}.{name}")))
    with pytest.raises(UsageError, match=message):
        objective.check(torch.device("cpu"), cuts_documents=True)


def test_a_callback_that_would_never_be_due_is_refused():
    with pytest.raises(launcher.UsageError, match="1 or more"):
        launcher.Callback(print, every=0)
