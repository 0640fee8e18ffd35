"""The page and the spreadsheet, from run directories written here."""

import json
import re
from html.parser import HTMLParser

import pytest

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.storage.results import TaskRecord, TaskScore, add_task_record
from launcher.storage.rundir import Result, RunDirectory
from launcher.storage.sweepdir import Entry, Manifest
from launcher.tracking.ranking import rank_jobs
from launcher.tracking.report import Series, write_report
from tests.cli.support import summary

MARKUP = "<script>$x^$</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.source = [], [], "", path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def make_run(path, result=None, meshes=({"shard": 2},)):
    run = RunDirectory(path)
    path.mkdir(exist_ok=True)
    run.write_config(Config())
    measures = {"grad_norm": 1.0, "lr": 0.01, "tokens_per_s": 900.0, "peak_memory_bytes": 2**28}
    rows = [{"step": step, "loss": None if step == 2 else 9 / step, **measures} for step in range(1, 7)]
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 7, "lo')
    starts = [{"step": 3 * index, "mesh": mesh} for index, mesh in enumerate(meshes)]
    run.starts_file.write_text("".join(json.dumps(row) + "\n" for row in starts))
    if result:
        run.write_result(result)


def test_a_run_that_was_resumed_and_is_not_over(tmp_path):
    make_run(tmp_path, meshes=[{"replicate": 2, "shard": 2, "cp": 2}, {"replicate": 64, "shard": 8}])
    page = Page(write_report(tmp_path))
    assert page.tags.count("svg") == page.source.count('id="resume"') == 5  # it has no held-out loss yet
    assert all(words in page.text for words in ("unfinished", "Not logged yet", "from step 3"))
    ranks = [int(rank) for rank in re.findall(r'class="rank">(\d+)', page.source)]
    assert ranks == [*range(8), 0, 1, 7, 8, 9, 15, 504, 505, 511]
    assert all(link.startswith("#") for link in page.links)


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
    assert page.tags.count("svg") == page.source.count('id="phase"') == page.source.count('id="resume"') == 3
    assert page.source.count('id="worst"') == 1
    assert all(words in page.text for words in ("best step5", "loss1.25", "_web", f"{MARKUP}acc0.3750.0625"))

    Manifest("eval_loss", {}, [Entry(name, {}, {}) for name in "ab"]).write(tmp_path)
    page = Page(write_report(tmp_path))
    assert "Held-out loss: _web" in page.text and page.text.count(MARKUP) == 2 and "script" not in page.tags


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
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 3  # a value and a reason in the table, and a tick of the chart
    assert "eval_loss against data.field" in page.text


def test_a_folder_with_nothing_to_report(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        write_report(tmp_path)
    Manifest("loss", {}, [Entry("../elsewhere", {}, {})]).write(tmp_path)
    with pytest.raises(UsageError, match="outside the folder"):
        write_report(tmp_path)


def test_a_long_curve_keeps_its_ends_and_spikes_in_bounded_memory():
    series, odd = Series(), {12_345: 9.0, 54_321: -9.0}
    for step in range(1, 100_001):
        series.add(step, odd.get(step, step % 7 / 7))
    points = series.points()
    assert 1000 < len(points) <= 2050
    assert (points[0][0], points[-1][0]) == (1, 100_000)
    assert set(odd.items()) < set(points)
