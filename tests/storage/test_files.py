"""Leases, journals and retries on their own, and file systems that lack something."""

import errno
import fcntl
import json
import os
import stat
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from launcher.common import progress
from launcher.common.errors import Killed, Unavailable, UsageError
from launcher.storage import journal, lock, remote, retries
from launcher.storage.files import location, write_atomically
from launcher.storage.lock import Held, Lease, RunLock
from launcher.storage.results import record_failure
from launcher.storage.rundir import RunDirectory, read_records
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.train.runs import attempt, config_of


@pytest.fixture(params=["s3", "disk"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS", 1.5)
    yield location(request.getfixturevalue("s3").url + "/run") if request.param == "s3" else tmp_path
    remote.lease_checks.clear()


@pytest.mark.slow
def test_a_lease_keeps_others_out_until_it_is_released(folder):
    first, second = Lease(folder, ".lease"), Lease(folder, ".lease")
    first.acquire(0)
    with pytest.raises(Held):
        second.acquire(60)
    first.announce_release()
    threading.Timer(1, first.release).start()
    second.acquire(60)
    assert [path.name for path in second.folder.iterdir()] == ["00000002"]
    second.release()


def test_a_successor_that_reads_during_a_renewal_keeps_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS", 0.6)
    successor, leaving = Lease(tmp_path), [{"leaving": True, "renewals": count} for count in range(5)]
    monkeypatch.setattr(successor, "_numbers", lambda: [1])
    monkeypatch.setattr(successor, "_read", mock.Mock(side_effect=[*leaving, {}, {"released": True}]))
    assert successor._wait_until_free(60) == (1, {"released": True})


def test_one_successor_takes_over_from_a_frozen_holder_which_then_cannot_write(folder):
    frozen = Lease(folder, ".lease")
    with mock.patch.object(frozen, "_keep_renewing"):
        frozen.acquire(0)
    successors = [Lease(folder, ".lease") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        outcomes = [pool.submit(successor.acquire, 0) for successor in successors]
    assert Counter(type(outcome.exception()) for outcome in outcomes) == {type(None): 1, Held: 2}
    remote.lease_checks[str(folder)] = frozen.check
    with pytest.raises(remote.LeaseLost):
        write_atomically(folder / "result.json", "{}")
    remote.lease_checks.clear()
    record_failure(RunDirectory(folder), Killed("As its launcher would tell."))
    assert not (folder / "result.json").exists()
    for successor in successors:
        successor.release()


@pytest.mark.slow
def test_a_journal_uploads_each_line_about_once_and_reads_right_after_a_kill(s3, monkeypatch):
    monkeypatch.setattr(journal, "_MERGED_PARTS", 8)
    path, rows = location(f"{s3.url}/metrics.jsonl"), [{"step": step} for step in range(1, 31)]
    killed = journal.open_journal(path)
    for row in rows:
        killed.write(json.dumps(row) + "\n")
        journal.flush(path)
    killed.closed.set()
    size = len(b"".join(journal.lines(path)))
    assert sum(request.sent for request in s3.requests) < 2 * size
    assert len(s3.files.ls(f"{path}.parts")) == 3 + 6
    s3.fail(0.2)
    assert read_records(path) == rows
    journal.cut_after(path, 20)
    resumed = journal.open_journal(path)
    resumed.write('{"step": 21}\n')
    resumed.close()
    assert list(map(json.loads, s3.files.cat_file(str(path)).splitlines())) == rows[:21]
    assert not s3.files.find(f"{path}.parts")


def test_a_short_outage_shows_progress_and_a_long_one_is_no_missing_file(s3, monkeypatch):
    path, before = location(f"{s3.url}/file"), progress.ticks()
    s3.outage(1)
    path.write_bytes(b"kept")
    assert progress.ticks() - before > 1
    monkeypatch.setenv(retries.PATIENCE, "0.2")
    s3.outage(60)
    with pytest.raises(Unavailable):
        path.exists()
    s3.heal()
    assert path.read_bytes() == b"kept"


def stop_and_resume(world, configs):
    return [run(config).step for config in configs]


def test_a_run_works_on_another_fsspec_backend(corpus):
    words = f"run.dir=memory://{uuid.uuid4().hex} checkpointing.every=1"
    configs = [config_of(corpus, f"{words} train.stop_at=3"), config_of(corpus, words)]
    assert on_ranks(1, stop_and_resume, configs) == [[3, 6]]


def train_on_a_poor_disk(world, configs, code):
    fsync, status, asked = os.fsync, Path.stat, Counter()

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    def remember_absence(path, **options):
        asked[path] += 1
        foreign = path.name.startswith((f"__{1 - world.rank}_", ".partial-")) and asked[path] <= 2
        if foreign or (world.rank and path.name == "manifest.json" and asked[path] <= 2):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return status(path, **options)

    with (
        mock.patch.object(os, "fsync", sync_files_only),
        mock.patch.object(Path, "stat", remember_absence),
        mock.patch.object(fcntl, "flock", side_effect=OSError(code, os.strerror(code))),
    ):
        return [attempt(run, config) for config in configs]


def test_a_disk_with_no_flock_no_folder_sync_and_stale_answers_ends_no_run(corpus, tmp_path):
    words = f"run.dir={tmp_path}/run data.cache_dir={tmp_path}/cache"
    configs = [config_of(corpus, f"{words} train.stop_at={step}") for step in (3, 6)]
    first, second = on_ranks(2, train_on_a_poor_disk, configs, 524)[0]  # NFS's ENOTSUPP
    assert (first.value.step, second.value.step) == (3, 6)
    assert "Resuming after step 3" in second.output


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP])
def test_without_flock_a_second_run_is_still_refused(tmp_path, monkeypatch, code):
    monkeypatch.setattr(lock, "SECONDS", 1.0)
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, "No flock")))
    held = RunLock(RunDirectory(tmp_path))
    held.acquire()
    with pytest.raises(UsageError, match="in use by another live run"):
        RunLock(RunDirectory(tmp_path)).acquire()
    held.release()
