"""Runs that the release stored open, and go on as the release went on. store.py says how they were made."""

import pytest

from tests.forked import run_forked
from tests.released import observe
from tests.released.support import STORED, copy_stored, differences, expected, inside, observe_each

# Muon orthogonalises in bf16, so there as in fp16 the order of a sum shows.
TOLERANCE = {"fp16": 5e-3, "muon": 2e-3, "norms_2d": 2e-3, "experts": 2e-3}


def _open_and_resume():
    return {
        "opened": observe_each(observe.opened, observe.RUNS),
        "resumed": observe_each(observe.resumed, observe.RUNS),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_stored(tmp_path_factory)


@pytest.fixture(scope="module")
def seen(folder):
    return inside(folder, _open_and_resume)


@pytest.fixture(scope="module")
def seen_on_three_ranks(tmp_path_factory):
    folder = copy_stored(tmp_path_factory)
    return inside(folder, observe_each, observe.resumed, list(observe.RUNS), "mesh=fsdp", ranks=3)


def check(now, name, part):
    assert isinstance(now, dict), now
    then = expected(name)[part]
    if part == "opened" and name in ("experts", "experts_lora"):  # corrected: engines ignore an MoE's tie
        then["export"]["config.json"]["tie_word_embeddings"] = False
    assert not differences(now, then, TOLERANCE.get(name, 1e-5))


@pytest.mark.parametrize("name", observe.RUNS)
def test_a_run_evaluates_samples_and_exports_as_it_did(seen, name):
    check(seen["opened"][name], name, "opened")


@pytest.mark.parametrize("name", observe.RUNS)
def test_a_run_goes_on_as_it_did(seen, name):
    check(seen["resumed"][name], name, "resumed")


@pytest.mark.slow
@pytest.mark.parametrize("name", observe.RUNS)
def test_a_run_goes_on_as_it_did_on_three_ranks(seen_on_three_ranks, name):
    check(seen_on_three_ranks[name], name, "resumed")


@pytest.mark.usefixtures("seen")
def test_cached_text_is_not_tokenised_again(folder):
    kept = [
        file
        for file in STORED.glob("cache/*/tokens/*/tokens.bin")
        if not file.with_name("labels.bin").stat().st_size
    ]
    assert kept
    for file in kept:
        copy = folder / file.relative_to(STORED)
        assert copy.read_bytes() == file.read_bytes()
        assert copy.stat().st_nlink > 1


def test_a_sweep_knows_its_finished_job_finishes_the_other_and_reports(tmp_path_factory, monkeypatch):
    folder = copy_stored(tmp_path_factory)
    monkeypatch.chdir(folder)
    manifest = folder / "sweep/sweep.json"  # a job is known by the absolute path of its data, among the rest
    manifest.write_text(manifest.read_text().replace("/tmp/run/stored", str(folder)))

    run_forked(*observe.SWEEP, "run.device=cpu")
    assert not differences(observe.swept(), expected("sweep"))
    jobs = [job for job in folder.glob("sweep/*/") if not job.is_symlink()]  # as `best` is
    starts = {job.name: (job / "starts.jsonl").read_text().count("\n") for job in jobs}
    assert starts == {"lr-0.01": 2, "lr-0.03": 2}  # the release started the first twice, and the other once

    run_forked("report", "sweep")
    page = (folder / "sweep/report.html").read_text()
    assert "lr-0.01" in page and "lr-0.03" in page
