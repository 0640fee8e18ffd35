"""A stream gives every token once an epoch, and the same rows on any ranks and after any resume."""

import gzip
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, permutations
from queue import SimpleQueue
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.data.order.stream import ReaderGroup
from launcher.data.read.sources import Files
from tests.data import ranks
from tests.data.support import EOS, numbered_documents, open_data, predictions, steps, write_ids
from tests.forked import run_forked

DOCUMENTS = numbered_documents(120)
STREAM = {"streaming": True, "vocab_size": 9999}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A file cut by bytes, one cut by row groups, and one that is read from the top."""
    folder = tmp_path_factory.mktemp("stream")
    write_ids(folder / "a.jsonl", DOCUMENTS[:60])
    table = pyarrow.table({"input_ids": DOCUMENTS[60:90]})
    pyarrow.parquet.write_table(table, folder / "b.parquet", row_group_size=7)
    packed = write_ids(folder / "c.jsonl.gz", DOCUMENTS[90:])
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    return folder


shapes = st.fixed_dictionaries(
    {
        "stream_lanes": st.integers(1, 9),
        "stream_block": st.integers(20, 900),
        "packing": st.sampled_from(["concat", "fit", "none"]),
        "seed": st.integers(0, 9),
    }
)


@settings(max_examples=15)
@given(shapes)
def test_an_epoch_predicts_every_token_once(folder, shape):
    train = open_data(folder, batch=1, **STREAM, **shape).train
    epochs = [[], [], []]
    for step in range(1, 10_000):
        rows = train.batch(step, range(1))
        epochs[train.position(step)["sources"][0]["cursor"]["epoch"]] += predictions(rows)
        if epochs[2]:
            break
    assert sorted(epochs[0]) == sorted(epochs[1]) == [pair for ids in DOCUMENTS for pair in pairwise(ids)]
    assert sorted(epochs[0]) != epochs[0] != epochs[1]


@settings(max_examples=15)
@given(shapes, st.integers(0, 90))
def test_a_resume_goes_on_with_the_same_rows(folder, shape, stop):
    first = open_data(folder, eval_fraction=0.1, **STREAM, **shape)
    expected = steps(first, range(1, stop + 20))[stop:]
    second = open_data(folder, eval_fraction=0.1, **STREAM, **shape)
    second.train.seek(stop, json.loads(json.dumps(first.train.position(stop))))
    assert steps(second, range(stop + 1, stop + 20)) == expected


def test_a_resume_reads_only_the_shards_in_hand(tmp_path, monkeypatch):
    file = write_ids(tmp_path / "a.jsonl", numbered_documents(450))
    first = open_data(file, stream_lanes=2, stream_block=100, **STREAM)
    steps(first, range(1, 101))
    first.close()
    position = first.train.position(100)
    assert position["sources"][0]["cursor"]["dealt"] > 50

    read, opened = Files.read, []
    monkeypatch.setattr(Files, "read", lambda self, shard: opened.append(shard) or read(self, shard))
    second = open_data(file, stream_lanes=2, stream_block=100, **STREAM)
    second.train.seek(100, position)
    steps(second, [101])
    second.close()
    assert 2 <= len(opened) <= 6


def test_a_long_text_is_streamed_whole_with_one_end(tmp_path):
    text = "".join(f"word {number} é\r\n" for number in range(900))
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))
    train = open_data(tmp_path / "a.txt", streaming=True, stream_block=256, stream_lanes=3, batch=1).train
    seen = Counter()
    for step in range(1, 10_000):
        rows = train.batch(step, range(1))
        if train.position(step)["sources"][0]["cursor"]["epoch"]:
            break
        seen.update(rows.tokens[rows.tokens > 0].tolist())
    assert seen == Counter([*text.replace("\r", "").encode(), EOS])


def test_small_files_share_a_shard_and_so_fill_their_rows(tmp_path):
    for number in range(200):
        write_ids(tmp_path / f"{number}.jsonl", [[number + 1] * 4])
    corpus = open_data(tmp_path, seq_len=40, batch=20, stream_lanes=2, stream_block=4000, **STREAM)
    assert sorted(corpus.train.batch(1, range(20)).tokens.ravel()) == sorted([*range(1, 201)] * 4)


def test_streamed_ids_need_a_vocabulary(folder):
    with pytest.raises(UsageError, match=r"set model.vocab_size"):
        open_data(folder, streaming=True)


def test_three_ranks_equal_one_process(folder, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"input_ids": [1, 2, 3]}\n' * 300 + "oops\n")
    cases = ranks.cases(folder, tmp_path)
    alone = {name: open_data(**keys, batch=ranks.BATCH, vocab_size=9999) for name, keys in cases.items()}
    expected = {name: steps(corpus, range(1, 41), ranks.BATCH) for name, corpus in alone.items()}
    positions = {name: corpus.train.position(ranks.RESUME_AFTER) for name, corpus in alone.items()}
    (tmp_path / "positions.json").write_text(json.dumps(positions))

    run_forked(folder, tmp_path, torchrun=3, module=ranks.__name__, timeout=120)

    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    for report, rows in zip(reports, ranks.SHARES, strict=True):
        for name in cases:
            mine = [[array[rows.start : rows.stop] for array in batch] for batch in expected[name]]
            assert report[name]["fresh"] == mine
            assert report[name]["resumed"] == mine[ranks.RESUME_AFTER :]
            assert report[name]["position"] == json.loads(json.dumps(positions[name]))
        cached, streamed, stale = report["errors"]
        assert cached == streamed
        assert "broken.jsonl, line 301: this is not JSON" in cached
        assert "Rank 2 reads other training data" in stale
    # Within an epoch, each shard was opened by one rank, and each rank had some.
    shards = [report["shards"] for report in reports]
    assert all(shards)
    assert max(Counter(shard for mine in shards for shard in mine).values()) == 1


def exchange_costs(size, lanes=16, block=1000):
    """The most peers, and bytes sent and received, of any of `size` threads that stand for ranks."""
    queues = {pair: SimpleQueue() for low in range(size) for pair in permutations((low, (low - 1) // 2))}

    def as_rank(rank):
        peers, moved = set(), [0, 0]

        def send(content, to):
            peers.add(to)
            moved[0] += len(content)
            queues[rank, to].put(content)

        def receive(source):
            moved[1] += len(content := queues[source, rank].get(timeout=60))
            return content

        group = ReaderGroup(rank, size, 8, SimpleNamespace(send=send, receive=receive))
        window = group.merge({lane: bytes([lane]) * block for lane in group.lanes(lanes, False)})
        assert window == {lane: bytes([lane]) * block for lane in range(lanes)}
        return len(peers), *moved

    with ThreadPoolExecutor(size) as pool:
        return [max(column) for column in zip(*pool.map(as_rank, range(size)), strict=True)]


@pytest.mark.parametrize("size", [8, 13, 512])
def test_a_rank_pays_no_more_for_a_window_in_a_larger_world(size):
    peers, sent, received = exchange_costs(size)
    assert peers == 3
    assert sent < 3 * 16_500
    assert received < 2 * 16_500
    for one_a_node in (False, True):
        shares = [ReaderGroup(rank, size, 8).lanes(16, one_a_node) for rank in range(size)]
        assert sorted(lane for share in shares for lane in share) == list(range(16))
    assert not any(share for rank, share in enumerate(shares) if rank % 8)
