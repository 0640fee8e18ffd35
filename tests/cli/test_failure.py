"""Whose account of a failure result.json keeps."""

import threading
from itertools import permutations

import pytest

from launcher.common.errors import Killed, RankLost, RunError
from launcher.storage.results import record_failure
from launcher.storage.rundir import RunDirectory


@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        ([RankLost("lost"), RunError("diverged")], "diverged"),
        ([RankLost("lost"), RunError("timed out"), Killed("killed")], "killed"),
    ],
)
def test_the_cause_beats_its_symptoms_in_any_order(tmp_path, errors, kept):
    for number, order in enumerate(permutations(errors)):
        run = RunDirectory(tmp_path / str(number))
        for error in order:
            record_failure(run, error)
        assert run.read_result().reason == kept


def test_the_cause_beats_a_symptom_that_is_reported_at_the_same_time(tmp_path, monkeypatch):
    run, write = RunDirectory(tmp_path), RunDirectory.write_result
    rival = threading.Thread(target=record_failure, args=(run, Killed("killed")))

    def write_late(directory, result):
        if result.reason == "lost":
            rival.start()
            rival.join(0.3)
        write(directory, result)

    monkeypatch.setattr(RunDirectory, "write_result", write_late)
    record_failure(run, RankLost("lost"))
    rival.join()
    assert run.read_result().reason == "killed"


def test_an_earlier_result_holds_until_a_start_removes_it(tmp_path):
    run = RunDirectory(tmp_path)
    run.result_file.write_text('{"format_version": 1, "status": "completed", "step": 6}')
    earlier = run.read_result()
    record_failure(run, Killed("before the first step"), earlier)
    assert (run.read_result().status, run.read_result().step) == ("completed", 6)


def test_the_same_failure_again_is_not_taken_for_the_earlier_one(tmp_path):
    run = RunDirectory(tmp_path)
    record_failure(run, RankLost("lost"))
    earlier = run.read_result()
    run.result_file.unlink()
    record_failure(run, RankLost("lost"), earlier)
    record_failure(run, Killed("killed"), earlier)
    assert run.read_result().reason == "killed"
