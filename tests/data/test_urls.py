"""Data at a URL give the batches of the same files on a disk."""

import gzip
import json
from contextlib import closing
from dataclasses import replace

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from launcher.common.errors import Unavailable, UsageError
from launcher.config.data import MixPart
from launcher.data.corpus import open_corpus
from launcher.storage import retries
from tests.data.support import all_rows, configure, numbered_documents, open_data, steps, write_ids
from tests.ranks import on_ranks

DOCUMENTS = numbered_documents(150)
STREAM = {"streaming": True, "stream_lanes": 3, "stream_block": 400}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("urls")
    for name in ("rows/train/deep", "rows/test", "ids"):
        (folder / name).mkdir(parents=True)
    write_ids(folder / "rows/train/a b.jsonl", DOCUMENTS[:60])
    table = pyarrow.table({"input_ids": DOCUMENTS[60:90]})
    pyarrow.parquet.write_table(table, folder / "rows/train/deep/b.parquet", row_group_size=7)
    packed = write_ids(folder / "rows/train/deep.jsonl.gz", DOCUMENTS[90:120])
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    write_ids(folder / "rows/test/c.jsonl", DOCUMENTS[120:])
    write_ids(folder / "rows/train/.hidden.jsonl", [[5, 5]])
    (folder / "rows/README.md").write_text("Not data")
    ids = np.arange(100_000, dtype=np.uint16) % 997
    ids.tofile(folder / "ids/a.bin")
    np.save(folder / "ids/b.npy", ids[::-1])
    return folder


def cases(root):
    mix = [MixPart(f"{root}/rows/train/*.jsonl", 2), MixPart(f"{root}/ids")]
    return [
        {"path": f"{root}/rows/", "eval_path": f"{root}/rows"},
        {"path": f"{root}/rows/train/**/*.parquet", "eval_path": f"{root}/rows/test/c.jsonl"},
        {"path": f"{root}/rows", "eval_fraction": 0.1, **STREAM},
        {"mix": mix, "eos_id": 0, "eval_fraction": 0.1, **STREAM},
    ]


def served(keys):
    with closing(open_data(**keys, vocab_size=9999)) as corpus:
        return steps(corpus, range(1, 60)), all_rows(corpus.validation).tokens.tolist()


@pytest.fixture
def bucket(s3, folder, monkeypatch):
    s3.files.put(f"{folder}/", s3.url, recursive=True)
    monkeypatch.setattr(retries, "_LONGEST_WAIT", 0.01)
    return s3


def test_other_stores_give_the_same(folder, hub):
    fsspec.filesystem("memory").put(f"{folder}/", "/urls", recursive=True)
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    hub.push("someone/rows", files)
    expected = list(map(served, cases(folder)))
    for root in (f"file://{folder}", "memory://urls", "hf://datasets/someone/rows"):
        assert list(map(served, cases(root))) == expected


def test_the_subsets_of_a_dataset_card_are_not_joined():
    files = {f"/card/{name}/rows.jsonl": b'{"text": "a"}\n' for name in ("en", "fr")}
    fsspec.filesystem("memory").pipe(files | {"/card/README.md": b"- config_name: en\n- config_name: fr\n"})
    with pytest.raises(UsageError, match="several splits for this purpose: en, fr"):
        open_data("memory://card")


@pytest.mark.slow
def test_a_bucket_that_fails_now_and_then_gives_the_same(folder, bucket):
    bucket.fail(0.15)
    assert list(map(served, cases(bucket.url))) == list(map(served, cases(folder)))
    assert bucket.failures > 10
    bucket.heal()
    bucket.requests.clear()
    served(cases(bucket.url)[0])
    assert not [request for request in bucket.requests if request.method == "GET" and "?" not in request.path]


def test_a_replaced_object_is_read_again_and_a_damaged_copy_too(bucket, tmp_path):
    keys = {"path": f"{bucket.url}/ids/a.bin", "eos_id": 0, "cache_dir": str(tmp_path), "seq_len": 25_000}
    expected = steps(open_data(**keys), [1])
    corpus, (copy,) = open_data(**keys), tmp_path.glob("v1/downloads/*/a.bin")
    with copy.open("r+b") as file:
        file.seek(150_000)
        file.write(b"\xff")
    assert steps(corpus, [1]) == expected
    bucket.files.pipe_file(keys["path"], (np.arange(100_000, dtype=np.uint16) % 991).tobytes())
    assert steps(open_data(**keys), [1]) != expected


def test_faults_are_explained(bucket, monkeypatch):
    for path in ("nothing", "nothing/*.jsonl"):
        with pytest.raises(UsageError, match="matches no file"):
            open_data(f"{bucket.url}/{path}")
    with pytest.raises(UsageError, match="Cannot open nosuch://a"):
        open_data("nosuch://a/b.jsonl")
    bucket.files.pipe_file(f"{bucket.url}/bad.jsonl", b'{"text": "a"}\n' * 500 + b"oops\n")
    with pytest.raises(UsageError, match=f"{bucket.url}/bad.jsonl, line 501"):
        steps(open_data(f"{bucket.url}/bad.jsonl", **STREAM), range(1, 99))
    monkeypatch.setenv(retries.PATIENCE, "0")
    with closing(open_data(f"{bucket.url}/rows", vocab_size=9999, **STREAM)) as corpus:
        bucket.outage(999)
        with pytest.raises(Unavailable, match=f"Cannot reach {bucket.url}/rows"):
            steps(corpus, range(1, 99))


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/a", "s3://key:hun/ter2@b/a", "https://a/b?sig=hunter2"]
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    for keys in ({"path": url}, {"eval_path": url}, {"mix": [MixPart(url)]}):
        with pytest.raises(UsageError, match="keys in the environment") as refusal:
            configure(**keys)
        assert "ter2" not in str(refusal.value)


def _as_its_own_node(world, url, scratch):
    found = []
    for keys in cases(url):
        config = configure(**keys, cache_dir=f"{scratch}/{world.rank}")
        with closing(open_corpus(config, replace(world, per_node=1), 9999)) as corpus:
            found.append((steps(corpus, range(1, 60)), all_rows(corpus.validation).tokens.tolist()))
    return found, json.dumps(corpus.train.position(59))


@pytest.mark.slow
def test_nodes_that_share_no_disk(folder, bucket, tmp_path):
    first, second = on_ranks(2, _as_its_own_node, bucket.url, tmp_path, timeout=120, device="cpu")
    assert first == second
    assert first[0] == list(map(served, cases(folder)))
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"dummy-" not in stored + first[1].encode()
