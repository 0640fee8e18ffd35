"""The page and the spreadsheet, from run directories written here."""

import csv
import io
import json
import re
import statistics

import numpy as np
import pytest

from launcher.common.errors import UsageError
from launcher.storage.results import TaskRecord, TaskScore, add_task_record, write_wall_time
from launcher.storage.rundir import Result, RunDirectory
from launcher.storage.sweepdir import Entry, Manifest
from launcher.tracking.curves import SPANS, Series, read_series
from launcher.tracking.diagnosis import find_spikes
from launcher.tracking.ranking import rank_jobs, write_csv
from launcher.tracking.report import write_report
from launcher.tracking.seeds import Settings, welch_p_value
from tests.cli.support import summary
from tests.tracking.support import MARKUP, Page, make_run, write_lines


def test_a_run_that_was_resumed_and_is_not_over(tmp_path):
    make_run(tmp_path, meshes=[{"replicate": 2, "shard": 2, "cp": 2}, {"replicate": 64, "shard": 8}])
    page = Page(write_report(tmp_path))
    (run,) = page.data["runs"]
    assert run["resumes"] == [3] and run["curves"]["loss"]["steps"] == [1, 3, 4, 5, 6]
    assert all(words in page.text for words in ("It was killed", "Not logged yet", "from step 3"))
    ranks = [int(rank) for rank in re.findall(r'class="rank">(\d+)', page.source)]
    assert ranks == [*range(8), 0, 1, 7, 8, 9, 15, 504, 505, 511]
    assert not page.links


def add_phases_and_scores(path):
    run = RunDirectory(path)
    starts = [{"step": 0}, {"step": 2}, {"step": 4, "phases": [4]}]
    run.starts_file.write_text("".join(json.dumps(row) + "\n" for row in starts))
    rows = [
        {"step": step, "eval_loss": loss, "eval_loss/_web": 1.0, "eval_accuracy": 0.5, "task/a/acc": 0.1}
        for step, loss in {2: 0.5, 5: 1.25, 6: 2.0}.items()
    ]
    rows.append({"step": 6, "loss": 1.0, "worst_loss": 7.0})
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    add_task_record(run, TaskRecord(6, 0, "eval", {}, "0", [TaskScore(MARKUP, "acc", 0.375, 0.0625)]))


def test_phases_sets_spikes_and_benchmarks_are_shown(tmp_path):
    for name in "ab":
        make_run(tmp_path / name, Result("completed", 6, 1.0, 2.0))
        add_phases_and_scores(tmp_path / name)
    page = Page(write_report(tmp_path / "a"))
    (run,) = page.data["runs"]
    assert (run["resumes"], run["phases"], run["curves"]["worst_loss"]["values"]) == ([2], [4], [7])
    assert all(words in page.text for words in ("best step", "_web", f"{MARKUP}acc0.3750.0625"))

    Manifest("eval_loss", {}, [Entry(name, {}, {}) for name in "ab"]).write(tmp_path)
    page = Page(write_report(tmp_path))
    assert "Validation loss: _web" in page.text and page.text.count(MARKUP) == 3 and len(page.scripts) == 3


def test_a_sweep_ranks_only_jobs_that_ended_and_keeps_text_as_text(tmp_path):
    jobs = {
        "failed": ("=1+1", Result("failed", reason=MARKUP)),
        "halfway": ("@x", Result("stopped", 3, 0.1, 0.1, preempted=True)),
        "second": (MARKUP, Result("completed", 6, 1.0, 2.5)),
        "first": (-1, Result("completed", 6, 3.0, 2.0)),
    }
    for name, (_, result) in jobs.items():
        make_run(tmp_path / name, result)
    entries = [Entry(name, {"data.field": value}, {}) for name, (value, _) in jobs.items()]
    Manifest("eval_loss", {}, [*entries, Entry("later", {}, {})]).write(tmp_path)

    rank_jobs(tmp_path).write_csv(tmp_path / "summary.csv")
    assert [(row["rank"], row["job"], row["data.field"]) for row in summary(tmp_path)] == [
        ("1", "first", "-1"),
        ("2", "second", MARKUP),
        ("", "failed", "'=1+1"),
        ("", "halfway", "'@x"),
        ("", "later", ""),
    ]
    page = Page(write_report(tmp_path))
    assert len(page.scripts) == 3 and page.data["scatters"][0]["values"] == ["-1", MARKUP]
    assert page.text.count(MARKUP) == 3  # a value in the ranking, and a reason there and in the list of runs
    assert "eval_loss against data.field" in page.text


def test_a_folder_with_nothing_to_report(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        write_report(tmp_path)
    Manifest("loss", {}, [Entry("../elsewhere", {}, {})]).write(tmp_path)
    with pytest.raises(UsageError, match="outside the folder"):
        write_report(tmp_path)


def test_a_long_curve_keeps_its_ends_spikes_and_means():
    steps, odd = np.arange(1.0, 100_001), {12_345: 9.0, 54_321: -9.0}
    drawn = Series(steps, np.array([odd.get(step, step % 5 / 4) for step in steps])).drawn()
    points = list(zip(drawn["steps"], drawn["values"], strict=True))
    assert SPANS < len(points) <= 2 * SPANS + 2 and (points[0][0], points[-1][0]) == (1, 100_000)
    assert set(odd.items()) < set(points) and statistics.median(drawn["means"]) == 0.5


def test_damaged_lines_and_odd_values_leave_the_other_records(tmp_path):
    rows = [
        {"step": 1, "a": 1, "b": "text"},
        {"step": 2, "a": 2.5, "b": 3},
        [],
        {"step": 3, "a": True},
        {"a": 9},
    ]
    write_lines(tmp_path / "m", rows, '{"step": 4, "a\n\0\0\n{"step": 5, "a": 1e999, "b": 4}\n{"step": 6')
    found = {name: (*one.steps, *one.values) for name, one in read_series(tmp_path / "m").items()}
    assert found == {"a": (1, 2, 1, 2.5), "b": (2, 5, 3, 4)}


def test_several_runs_are_compared_and_a_damaged_one_stops_no_other(tmp_path):
    good, other = make_run(tmp_path / "a/run", Result("completed", 6)), make_run(tmp_path / "b/run", seed=7)
    write_wall_time(good, 1.0, {"training": 100, "saving": 3})
    write_wall_time(good, 2.0, {"training": 20})
    other.result_file.write_text('{"status": ')
    for name, content in {
        "config.yaml": "a: [",
        "starts.jsonl": '{"phases": 3}\n',
        "layers.jsonl": "\0",
    }.items():
        (make_run(tmp_path / "c" / name[:6]).path / name).write_text(content)
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text("{")
    folders = good.path, other.path, good.path, tmp_path / "c", tmp_path / "sweep"
    page = Page(write_report(*folders, out=tmp_path / "new/page.html"))
    assert [run["name"] for run in page.data["runs"]] == ["a/run", "b/run", "config", "layers", "starts"]
    assert all(run["curves"]["loss"]["values"][-1] == 1.5 for run in page.data["runs"])
    for words in (
        "runseed",
        "result.json cannot be read",
        "config.yaml is missing",
        "only in part",
        "sweep.json is",
    ):
        assert words in page.text
    assert "2 min 0 s3.0 s" in page.text


def test_a_spike_between_two_records_points_to_its_step():
    generator, steps = np.random.default_rng(0), np.arange(10.0, 2001, 10)
    loss = 3 + 20 / steps**0.7 + generator.normal(0, 0.05, len(steps))
    worst = loss + 0.1
    series = {
        "loss": Series(steps, loss),
        "worst_loss": Series(steps, worst),
        "worst_loss_step": Series(steps, steps - 3),
    }
    assert find_spikes(series) == []
    worst[[70, 71, 150]] += 2
    assert [spike.step for spike in find_spikes(series)] == [707, 1507]


def test_seeds_give_each_settings_mean_and_spread(tmp_path):
    def settings_of(scores):
        entries = []
        for field, own in scores.items():
            for seed, score in enumerate(own):
                name = f"job{len(entries)}"
                make_run(tmp_path / name, Result("completed", 6, 1.0, score) if score else Result("failed"))
                entries.append(Entry(name, {"vars.x": field, "seed": seed}, {}))
        Manifest("eval_loss", {}, entries).write(tmp_path)
        return Settings(rank_jobs(tmp_path))

    found = settings_of({"=b": [2.1, 2.4, 2.0], "a": [2.0, 2.1, 2.2], "lucky": [1.0, None, None]})
    write_csv(tmp_path / "settings.csv", found.rows())
    rows = list(csv.DictReader(io.StringIO((tmp_path / "settings.csv").read_text())))
    assert [(row["vars.x"], row["seeds"], row["unranked"]) for row in rows] == [
        ("a", "3", "0"),
        ("'=b", "3", "0"),
        ("lucky", "1", "2"),
    ]
    assert (float(rows[0]["mean"]), float(rows[0]["std"])) == pytest.approx((2.1, 0.1))
    assert "cannot be told apart" in found.verdict() and found.verdict() in Page(write_report(tmp_path)).text
    assert "differ by more than" in settings_of({"a": [2.0, 2.1, 2.2], "b": [3.1, 3.4, 3.0]}).verdict()


def test_the_p_value_is_scipys():
    from scipy.stats import ttest_ind

    for first, second in (([1, 2], [2.5, 7]), ([1, 1.2, 0.9], [1.3, 1.5, 1.1, 1.9]), ([1, 2, 3], [3, 2, 1])):
        assert welch_p_value(first, second) == pytest.approx(ttest_ind(first, second, equal_var=False).pvalue)
