"""Templates that loop, files that expand enormously and caches that lead elsewhere do no harm."""

import json
import os
import random
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from xopen import xopen

from launcher.common.errors import UsageError
from launcher.data.cache import Cache
from launcher.data.cache.store import prune
from launcher.data.chat.messages import Conversation
from launcher.data.read import decoding
from launcher.data.read.decoding import open_text
from launcher.data.tokenize.encoder import Encoder
from launcher.data.tokenize.hf_tokenizer import Changes
from launcher.data.tokenize.tokenizer import load_tokenizer
from tests.data.support import configure, open_data, steps, write_jsonl

LOOPS = {
    "{% for a in range(99999) %}{% for b in range(99999) %}{% continue %}{% endfor %}{% endfor %}": "loop",
    "{% macro f(n) -%}{{ f(n - 1) ~ f(n - 1) if n }}{%- endmacro %}{{ f(60) }}": "macro calls",
    "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}": "characters",
    "{% set n = namespace(s='a') %}{% for a in range(28) %}{% set n.s = n.s * 2 %}{% endfor %}": "characters",
}


@pytest.mark.parametrize("template", LOOPS)
def test_a_template_that_runs_on_is_refused(template, monkeypatch):
    monkeypatch.setattr("launcher.data.chat.template.MAX_STEPS", 20_000)
    with pytest.raises(UsageError, match=f"{LOOPS[template]}.* which is the limit"):
        load_tokenizer("bytes", changes=Changes(template))


def test_counting_changes_no_text_and_a_long_conversation_gets_more_steps(monkeypatch):
    template = (
        "  {% set a = 1 %}\n{# {% for #}{% raw %}{% for a in b %}{% endraw %}{{ '{% for %}' }}\n"
        "  {% for m in messages %}\n"
        "{%- for other in messages if other.content != '%}' -%}  {% endfor +%}\n {{ m.content }}{% endfor %}"
    )
    monkeypatch.setattr("launcher.data.chat.template.MAX_STEPS", 50)
    messages = [{"role": "user", "content": str(number)} for number in range(30)]
    tokenizer = load_tokenizer("bytes", changes=Changes(template))
    expected = tokenizer._inner.apply_chat_template(messages, tokenize=False)
    assert tokenizer.template_for(Conversation([], [])).apply(messages, None) == expected


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(decoding, "ALLOWANCE", 1 << 20)
    monkeypatch.setattr(decoding, "_LARGEST_READ", 1 << 12)


@pytest.mark.usefixtures("small_allowance")
@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.bz2", "jsonl.xz", "jsonl.zst", "parquet", "arrow"])
def test_a_file_that_expands_enormously_is_refused_before_it_is_tokenised(tmp_path, monkeypatch, suffix):
    file, rows = tmp_path / f"a.{suffix}", [{"text": "a" * 100_000}] * 100
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, compression="zstd")
    elif suffix == "arrow":
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), file, compression="zstd")
    else:
        with xopen(file, "w", compresslevel=6, threads=0) as lines:
            lines.write("".join(f"{json.dumps(row)}\n" for row in rows))
    with monkeypatch.context() as patched:
        patched.delattr(Encoder, "encode")
        for keys in ({}, {"streaming": True}, {"source": "hub"}):
            with pytest.raises(UsageError, match="more than 200 times its size, which is the limit"):
                open_data(tmp_path, **keys)
    assert open_data(file, max_expansion=10**7).sizes[0].tokens == 100 * 100_001


@pytest.mark.usefixtures("small_allowance")
def test_an_archive_for_datasets_is_refused_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.txt", "a" * 10**7)
    with pytest.raises(UsageError, match="more than 200 times"):
        open_data(tmp_path, source="hub")


@pytest.mark.usefixtures("small_allowance")
@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_an_ordinary_file_passes_and_earns_no_credit_for_what_follows(tmp_path, suffix):
    file, text = tmp_path / f"a.txt.{suffix}", random.Random(0).randbytes(1_500_000).hex()
    with xopen(file, "w", compresslevel=6, threads=0) as out:
        out.write(text + "a" * 10**8)
    with open_text(file, configure(file).data) as read:
        assert read.read(2_000_000) == text[:2_000_000]
        with pytest.raises(UsageError, match="more than 200 times"):
            read.read(10**8)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": f"secret {number}"} for number in range(50)])


def test_only_its_owner_can_enter_the_cache(tmp_path, data, monkeypatch):
    (root := tmp_path / "cache/v1").mkdir(parents=True)
    root.chmod(0o755)  # as earlier releases left it
    open_data(data, cache_dir=str(root.parent))
    assert {folder.stat().st_mode & 0o777 for folder in (root, *root.glob("*/*/"))} == {0o700}

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    open_data(data.rename(tmp_path / "set/train.jsonl").parent, source="hub")
    (copy,) = tmp_path.glob("datasets/**/*.arrow")
    assert any(folder.stat().st_mode & 0o077 == 0 for folder in copy.parents[:3])

    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert Cache(str(root.parent)).root == root.with_name("v1-4321")


@pytest.mark.parametrize("planted", ["file", "entry", "unfinished file", "unfinished", "progress", "sizes"])
def test_what_a_cache_holds_cannot_reach_outside_it(tmp_path, data, planted):
    keys = {"cache_dir": str(tmp_path / "cache")}
    expected = steps(open_data(data, **keys), [1])
    (entry,), outside = tmp_path.glob("cache/v1/tokens/*/"), tmp_path / "outside"
    outside.mkdir()
    content = b"x" * (entry / "tokens.bin").stat().st_size
    (victim := outside / "tokens.bin").write_bytes(content)
    if planted == "sizes":
        (entry / "sums.v1.bin").unlink()
        (entry / "sizes.json").write_text(json.dumps({"/dev/zero": 0}))
    elif planted == "entry":
        entry.rename(tmp_path / "aside")
        entry.symlink_to(outside)
    elif planted == "unfinished":
        entry.rename(tmp_path / "aside")
        entry.with_suffix(".partial").symlink_to(outside)
    else:
        (entry / "tokens.bin").unlink()
        link = entry.with_suffix(".progress") if planted == "progress" else entry / "tokens.bin"
        link.symlink_to(victim)
        if planted == "unfinished file":
            entry.rename(entry.with_suffix(".partial"))
    assert steps(open_data(data, **keys), [1]) == expected
    assert list(outside.iterdir()) == [victim] and victim.read_bytes() == content


def test_a_linked_folder_of_the_cache_is_neither_filled_nor_pruned(tmp_path, data):
    (theirs := tmp_path / "outside" / ("0" * 32)).mkdir(parents=True)
    (tmp_path / "cache/v1").mkdir(parents=True)
    Path(tmp_path / "cache/v1/tokens").symlink_to(theirs.parent)
    with pytest.raises(UsageError, match="symbolic link"):
        open_data(data, cache_dir=str(tmp_path / "cache"))
    list(prune(Cache(str(tmp_path / "cache")), 0))
    assert list(theirs.parent.iterdir()) == [theirs]
