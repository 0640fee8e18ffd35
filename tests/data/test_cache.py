"""The cache notices damage, survives kills, and is filled on all cores with the tokens of one."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common import progress
from launcher.common.errors import RankError, UsageError
from launcher.data.cache import Cache
from launcher.data.cache.integrity import SUMS_FILE
from launcher.data.tokenize import cached
from launcher.data.tokenize.encoder import Encoder
from launcher.storage import lock
from tests.data.support import open_data, steps, write_jsonl
from tests.support import started

KEYS = {"packing": "fit", "seq_len": 512, "batch": 500}  # a step is over an epoch


@pytest.fixture
def pairs(tmp_path):
    rng, folder = random.Random(0), tmp_path / "pairs"
    folder.mkdir()
    for name in "abc":
        rows = [
            {"prompt": rng.randbytes(40).hex(), "completion": "é" * rng.randrange(200)} for _ in range(200)
        ]
        write_jsonl(folder / f"{name}.jsonl", [*rows[1:], {"prompt": "a", "completion": ""}])
    return folder


def epoch(path, cache, **keys):
    return steps(open_data(path, cache_dir=str(cache), **KEYS, **keys), [1], 500)


def flip(file, share=0.7):
    with file.open("r+b") as handle:
        at = int(file.stat().st_size * share)
        os.pwrite(handle.fileno(), bytes([os.pread(handle.fileno(), 1, at)[0] ^ 1]), at)


def token_files(cache):
    (entry,) = cache.glob("v1/tokens/*/")
    return {
        file.name: file.read_bytes()
        for file in entry.iterdir()
        if file.suffix == ".bin" or "facts" in file.name
    }


@pytest.mark.parametrize("released", [False, True])
def test_no_flipped_bit_is_trained_on(pairs, tmp_path, released):
    expected = epoch(pairs, sound := tmp_path / "sound")
    files = [file.relative_to(sound) for file in sound.glob("v1/*/*/*") if file.stat().st_size]
    if released:
        for sums in sound.rglob(SUMS_FILE):
            sums.unlink()
        files = [
            file for file in files if file.name in ("tokens.bin", "labels.bin", "starts.bin", "spans.bin")
        ]
    assert len(files) >= 4
    for number, file in enumerate(files):
        cache = shutil.copytree(sound, tmp_path / str(number))
        flip(cache / file)
        assert epoch(pairs, cache) == expected, file
    epoch(pairs, sound)  # from here on a released entry has checksums too
    flip(next(sound.glob("v1/tokens/*/tokens.bin")))
    assert epoch(pairs, sound) == expected


def test_a_bit_that_flips_during_a_run_is_mended_for_all_that_map_it(pairs, tmp_path, caplog):
    first, second = (open_data(pairs, cache_dir=str(tmp_path), **KEYS) for _ in range(2))
    expected, (file,) = steps(first, [1], 500), tmp_path.glob("v1/tokens/*/tokens.bin")
    flip(file)
    assert steps(first, [1], 500) == steps(second, [1], 500) == expected
    assert caplog.text.count("is damaged, and is rebuilt") == 1
    flip(file)
    write_jsonl(pairs / "a.jsonl", [{"prompt": "other", "completion": "rows"}])
    with pytest.raises(RankError, match=r"cannot be rebuilt\. Its source has changed"):
        steps(first, [1], 500)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(cached, "_BATCH", 4000)
    monkeypatch.setattr(cached, "_SAVE_EVERY", 0)


@pytest.mark.parametrize("damage", [None, "tokens.bin", "journal.v1.json"])
def test_tokenising_goes_on_where_it_stopped(pairs, tmp_path, monkeypatch, small_batches, damage):
    encode, seen, limit = Encoder.encode, [], [10**9]

    def counting(self, records):
        if len(seen) > limit[0]:
            raise KeyboardInterrupt
        seen.extend(records)
        return encode(self, records)

    monkeypatch.setattr(Encoder, "encode", counting)
    epoch(pairs, tmp_path / "whole")
    seen.clear()
    for limit[0] in (150, 450):
        with pytest.raises(KeyboardInterrupt):
            epoch(pairs, tmp_path / "cut")
        (partial,) = tmp_path.glob("cut/v1/tokens/*.partial")
        with (partial / "tokens.bin").open("ab") as file:
            file.write(b"written after the journal")
    if damage:
        flip(partial / damage, 0.5)
    limit[0] = 10**9
    epoch(pairs, tmp_path / "cut")
    assert (len(seen) == 600) == (damage is None)
    whole, cut = token_files(tmp_path / "whole"), token_files(tmp_path / "cut")
    del whole[SUMS_FILE], cut[SUMS_FILE]
    assert whole == cut


@pytest.mark.parametrize("keys", [{}, pytest.param({"chat_template": "chatml"}, marks=pytest.mark.slow)])
def test_workers_give_the_tokens_and_the_faults_of_one_process(
    pairs, tmp_path, monkeypatch, small_batches, keys
):
    epoch(pairs, tmp_path / "alone", **keys)
    monkeypatch.setattr(cached, "_ALONE_FOR", 0)
    monkeypatch.setattr(cached, "worker_count", lambda: 2)
    encode, here = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda *args: here.append(1) or encode(*args))
    epoch(pairs, tmp_path / "many", **keys)
    assert len(here) == 1
    assert token_files(tmp_path / "many") == token_files(tmp_path / "alone")
    if not keys:
        with (pairs / "b.jsonl").open("ab") as file:
            file.write(b'{"prompt": 1}\n' + b'{"prompt": "a", "completion": "b"}\n' * 600 + b"\xff\n")
        with pytest.raises(UsageError, match=r"b\.jsonl, line 201"):
            epoch(pairs, tmp_path / "many")
        assert not list(tmp_path.glob("many/v1/tokens/*.partial"))


_KILLED = """
import os, sys, psutil
from launcher.data.tokenize import cached
from tests.data.support import open_data
cached._BATCH, cached._SAVE_EVERY, cached._ALONE_FOR, cached.worker_count = 4000, 0, 0, lambda: 2
add = cached._Draft.add
def add_or_die(self, *args):
    add(self, *args)
    if self.tokens > 80_000:
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), 9)
cached._Draft.add = add_or_die
open_data(sys.argv[1], cache_dir=sys.argv[2], max_record_mb=32.0, packing="concat")
"""


def test_prepare_goes_on_after_a_kill_which_leaves_no_worker(pairs, tmp_path, capfd, monkeypatch):
    with started([sys.executable, "-c", _KILLED, pairs, tmp_path / "cache"]) as process:
        output = process.communicate(timeout=60)[0]  # it ends once no worker holds the pipe
        assert process.returncode == -signal.SIGKILL
    assert len(output.splitlines()[0].split()) >= 2

    words = [f"data.cache_dir={tmp_path / 'cache'}"]
    SUBCOMMANDS["cache"]("cache", words)
    assert f"{pairs} (unfinished)" in capfd.readouterr().out
    more = f"data=files data.path={pairs} data.eval_fraction=0 train.seq_len=100 train.global_batch=7"
    SUBCOMMANDS["prepare"]("prepare", [*more.split(), "data.packing=concat", *words])
    printed = capfd.readouterr()
    assert "tokens that are done" in printed.err
    rows = [json.loads(line) for file in pairs.iterdir() for line in file.open()]
    tokens = sum(len((row["prompt"] + row["completion"]).encode()) + 1 for row in rows if row["completion"])
    assert (
        f"{-(-tokens // 100):,} sequences, {tokens:,} tokens, {-(-tokens // 700):,} steps an epoch"
        in printed.out
    )

    monkeypatch.delattr(Encoder, "encode")  # a run has nothing left to tokenise
    open_data(pairs, cache_dir=str(tmp_path / "cache"), max_record_mb=32.0, packing="concat")
    with pytest.raises(UsageError, match="nothing to prepare"):
        SUBCOMMANDS["prepare"]("prepare", ["data.streaming=true"])


def test_pruning_spares_what_is_used_or_being_built(pairs, tmp_path, capfd):
    for name in "abc":
        open_data(pairs / f"{name}.jsonl", cache_dir=str(tmp_path), **KEYS)
    (foreign := tmp_path / "v1" / "tokens" / "notes").mkdir()
    for folder in tmp_path.glob("v1/*/*"):
        os.utime(folder, (0, time.time() - 10 * 86_400))
    open_data(pairs / "a.jsonl", cache_dir=str(tmp_path), **KEYS)
    (busy,) = (file.parent for file in tmp_path.glob("v1/*/*/title.txt") if "b.jsonl" in file.read_text())
    with lock.locked(busy.with_suffix(".lock"), ""):
        SUBCOMMANDS["cache"]("cache", [f"data.cache_dir={tmp_path}", "--prune", "7"])
    listing = capfd.readouterr().out
    assert [f"{name}.jsonl" in listing for name in "abc"] == [True, True, False]
    SUBCOMMANDS["cache"]("cache", [f"data.cache_dir={tmp_path}", "--prune", "0"])
    assert "holds 0 entries" in capfd.readouterr().out
    assert foreign.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EACCES, 524])
def test_the_lock_needs_no_flock(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lock, "_LOOK_EVERY", 0.02)
    builds = []

    def compute():
        builds.append(time.sleep(0.05))
        return 7

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: Cache(str(tmp_path)).value("kind", "key", compute), range(4))) == {7}
    assert len(builds) == 1


def test_waiting_is_progress_only_while_the_holder_makes_some(tmp_path):
    look, before = lock._progress_watcher(tmp_path / "a.progress", ""), progress.ticks()
    for report in "12223":
        (tmp_path / "a.progress").write_text(report)
        look()
    assert progress.ticks() - before == 3
