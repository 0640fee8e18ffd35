"""Models and data on a hub that gets pushes and has outages."""

import gzip
import io
import json
import random
import threading
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from safetensors.torch import load_file

import launcher
from launcher.common import progress
from launcher.common.errors import Unavailable, UsageError
from launcher.data.builder import DatasetBuilder
from launcher.data.corpus import open_corpus
from launcher.data.order.stream import ReaderGroup
from launcher.data.remote.repository import with_pins
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.storage import retries
from tests.data.support import all_rows, configure, open_data, steps
from tests.hub import become_node
from tests.models.zoo import save_model
from tests.ranks import on_ranks

MODEL, TOKENIZER, DATA = "someone/model-1.5", "someone/tokenizer", "someone/texts"
STREAM = {"streaming": True, "stream_lanes": 2, "stream_block": 4000, "seq_len": 500, "eval_fraction": 0.01}


def data_files(form, seed=0, rows=60, size=400):
    rng, files = random.Random(seed), {}
    for shard in range(2):
        texts = [rng.randbytes(size // 2).hex() for _ in range(rows)]
        content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink := io.BytesIO(), rows // 20)
            content = sink.getvalue()
        elif form == "jsonl.gz":
            content = gzip.compress(content, mtime=0)
        files[f"data/train-{shard:05}-of-00002.{form}"] = content
    return files


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    return files_of(save_model(tmp_path_factory.mktemp("model") / "llama", "llama"))


def changed(files):
    """Another depth and another end token, either of which a resume would refuse."""
    config = json.loads(files["config.json"]) | {"num_hidden_layers": 1}
    settings = json.loads(files["tokenizer_config.json"]) | {"eos_token": "a"}
    return files | {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def open_hub(position=None, **keys):
    config = with_pins(configure(DATA, source="hub", **keys))
    return closing(DatasetBuilder(config, None, ReaderGroup()).corpus(position))


def train(*words):
    return launcher.Trainer(launcher.load_config(list(map(str, words)))).run()


def run_words(*more):
    words = f"model=llama model.path={MODEL} data=hub data.path={DATA} train.seq_len=32 train.global_batch=4"
    return [*words.split(), "train.steps=4", "data.eval_max_tokens=500", "precision=fp32", *more]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    ["data.streaming=true lora.rank=2", pytest.param(f"data.tokenizer={TOKENIZER}", marks=pytest.mark.slow)],
)
def test_a_push_changes_no_use_of_a_run(hub, model_files, tmp_path, more):
    commit = hub.push(MODEL, model_files)
    hub.push(TOKENIZER, model_files)
    data_commit = hub.push(DATA, data_files("jsonl"))
    words, run = run_words(*more.split()), tmp_path / "run"
    whole = train(*words, f"run.dir={tmp_path / 'whole'}")
    train(*words, f"run.dir={run}", "train.stop_at=2")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert stored["model"]["pins"][0] == f"{MODEL}@main:{commit}"
    assert stored["data"]["pins"] == [f"{DATA}@main:{data_commit}"]

    for name in (MODEL, TOKENIZER):
        hub.push(name, changed(model_files))
    hub.push(DATA, data_files("jsonl", seed=1))
    hub.new_node()
    hub.requests.clear()
    assert train(*words, f"run.dir={run}", "train.stop_at=3").step == 3  # the same words again
    assert train(f"resume={run}").loss == whole.loss
    hub.new_node()
    assert launcher.evaluate(run)["eval_loss"] == pytest.approx(whole.eval_loss)
    hub.new_node()
    assert launcher.generate(run, "a", max_tokens=3) == launcher.generate(
        tmp_path / "whole", "a", max_tokens=3
    )
    hub.new_node()
    exported = files_of(launcher.export(run, tmp_path / "out"))
    assert json.loads(exported["config.json"])["num_hidden_layers"] > 1
    assert not [request for request in hub.requests if "/main" in request.path]
    assert train(*words, "model.skip_tensors=['*']", f"run.dir={tmp_path / 'new'}").loss != whole.loss


def test_model_revision_names_the_weights_and_the_tokenizer(hub, model_files, corpus, tmp_path):
    hub.push(MODEL, changed(model_files))
    commit = hub.push(MODEL, model_files, "v1")
    words = ["model=hf", f"model.path={MODEL}", *corpus, "train.seq_len=32", "train.steps=1", "lora.rank=2"]
    train(*words, "model.revision=v1", f"run.dir={tmp_path / 'run'}")
    assert not [request for request in hub.requests if "/main" in request.path]
    adapter = launcher.export(tmp_path / "run", tmp_path / "out", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == commit
    assert any("layers.1" in name for name in load_file(adapter / "adapter_model.safetensors"))
    with pytest.raises(UsageError, match=r"(?i)revision"):
        train(*words, "model.revision=v2", f"run.dir={tmp_path / 'other'}")


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_run_with_no_pin_goes_on_with_none(hub, form):
    hub.push(DATA, data_files(form))
    config = configure(DATA, source="hub", **STREAM)
    with closing(DatasetBuilder(config, None, ReaderGroup()).corpus()) as first:
        expected, position = steps(first, range(1, 13))[6:], first.train.position(6)
    stored = asdict(config)
    del stored["data"]["pins"], stored["model"]["pins"]
    with closing(
        DatasetBuilder(with_pins(config, None, stored), None, ReaderGroup()).corpus(position)
    ) as second:
        second.train.seek(6, position)
        assert steps(second, range(7, 13)) == expected


@pytest.mark.parametrize("form", ["jsonl", "parquet", "jsonl.gz"])
def test_a_stream_has_the_rows_of_datasets_and_outlasts_an_outage(hub, tmp_path, form):
    files = data_files(form, rows=200)
    hub.push(DATA, files)
    for name, content in files.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    keys = STREAM | {"eval_fraction": 0}
    with closing(
        DatasetBuilder(configure(tmp_path / "copy", source="hub", **keys), None, ReaderGroup()).corpus()
    ) as local:
        expected = steps(local, range(1, 91))
    hub.fail(15)  # the hub's client tries six times
    with open_hub(**keys) as corpus:
        found = steps(corpus, range(1, 5))
        hub.fail(15, "GET")
        assert found + steps(corpus, range(5, 91)) == expected
    assert hub.failures == 0


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_resume_does_not_fetch_what_it_has_passed(hub, form):
    files = data_files(form, rows=2000, size=2000)
    hub.push(DATA, files)
    keys = STREAM | {"stream_block": 40_000, "seq_len": 10_000, "eval_max_tokens": 5000}
    with open_hub(**keys) as first:
        for step in range(1, 181):
            first.train.batch(step, range(0))
        expected, position = steps(first, [181, 182]), json.loads(json.dumps(first.train.position(180)))
        held_out = all_rows(first.validation).tokens
    hub.requests.clear()
    with open_hub(position, **keys) as second:
        second.train.seek(180, position)
        assert steps(second, [181, 182]) == expected
        assert (all_rows(second.validation).tokens == held_out).all()
    assert hub.sent() < sum(map(len, files.values())) / 5


def test_a_streamed_hub_file_reads_json_lines_as_a_local_file_does(hub, tmp_path):
    content = b'{"text": "a raw\ttab"},\n{"text": "a comma after"},\n' * 20
    hub.push(DATA, {"train.jsonl": content})
    (tmp_path / "train.jsonl").write_bytes(content)
    keys = STREAM | {"eval_fraction": 0, "stream_block": 10_000}
    with open_hub(**keys) as remote, closing(open_data(tmp_path / "train.jsonl", **keys)) as local:
        assert steps(remote, range(1, 4)) == steps(local, range(1, 4))


def test_in_an_outage_no_other_commit_stands_in(hub, monkeypatch):
    first = hub.push(DATA, data_files("jsonl"))
    hub.push(DATA, data_files("jsonl", seed=1))
    with open_hub():
        pass
    hub.fail()
    monkeypatch.setenv(retries.PATIENCE, "0")
    with pytest.raises(Unavailable, match="Cannot reach the data set"):
        open_hub(pins=[f"{DATA}@main:{first}"])


def test_an_outage_does_not_cost_a_tokenizer_its_template(hub, model_files):
    hub.push(TOKENIZER, model_files | {"chat_template.jinja": b"{{ messages[0].content }}"})
    hub.fail(20, "chat_template.jinja")
    assert open_tokenizer(configure("none", tokenizer=TOKENIZER)).is_chat


def test_what_does_not_exist_is_not_asked_for_again(hub):
    with pytest.raises(UsageError, match="Cannot read the data set"):
        open_hub()
    assert len(hub.requests) < 5


def test_waiting_is_progress_and_can_be_cut_short(monkeypatch):
    monkeypatch.setattr("tenacity.wait_random_exponential", lambda **_: lambda _: 999)
    stop, ticks = threading.Event(), []

    def tick():
        ticks.append(progress.is_working())
        if len(ticks) == 3:
            stop.set()

    def fail():
        raise ConnectionResetError

    monkeypatch.setattr(progress, "tick", tick)
    token = retries.giving_up.set(stop)
    with pytest.raises(Unavailable):
        retries.retrying("it", fail)
    retries.giving_up.reset(token)
    assert ticks[:3] == [False] * 3


def _on_a_node(world, address, folder, words, config):
    import httpx2

    become_node(patch := pytest.MonkeyPatch(), address, folder)
    patch.setattr("huggingface_hub.constants.HF_HUB_USER_AGENT_ORIGIN", f"rank{world.rank}")
    patch.setattr("launcher.train.run.join_world", lambda _: nullcontext(world))
    train(*words)
    patch.setenv(retries.PATIENCE, "0.1")
    served = []
    with closing(open_corpus(with_pins(config, world), world, None)) as corpus:
        try:
            for step in range(1, 999):
                if step == 3 and world.is_main:
                    httpx2.get(f"{address}/outage")
                served.append(corpus.train.batch(step, range(4)).tokens.tolist())
        except Unavailable:
            with pytest.raises(Unavailable):
                corpus.train.batch(step + 1, range(4))
            return served, corpus.train.position(step - 1)


@pytest.mark.slow
def test_a_node_asks_once_and_its_ranks_stop_alike(hub, model_files, tmp_path):
    hub.push(MODEL, model_files)
    hub.push(DATA, data_files("jsonl", rows=400))
    words, config = run_words("data.streaming=true"), configure(DATA, source="hub", **STREAM)
    train(*words, f"run.dir={tmp_path / 'alone'}")
    alone = [request.path for request in hub.requests if MODEL in request.path]
    hub.requests.clear()

    arguments = hub.address, tmp_path / "ranks", [*words, f"run.dir={tmp_path / 'run'}"], config
    first, *others = on_ranks(3, _on_a_node, *arguments, timeout=120, device="cpu")
    assert others == [first, first]
    assert sorted(request.path for request in hub.requests if MODEL in request.path) == sorted(alone)
    assert {request.client for request in hub.requests if DATA in request.path} == {"rank0"}

    hub.fail(0)
    served, position = first
    with open_hub(**STREAM) as whole, open_hub(position, **STREAM) as resumed:
        expected = steps(whole, range(1, len(served) + 4))
        assert [batch[0] for batch in expected[:-3]] == served
        resumed.train.seek(len(served), position)
        assert steps(resumed, range(len(served) + 1, len(served) + 4)) == expected[-3:]


_CODE = b"""
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    pass
"""


@pytest.mark.slow
def test_a_repositorys_code_is_pinned_too(hub, model_files, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    config = json.loads(model_files["config.json"]) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    files = model_files | {"config.json": json.dumps(config).encode(), "own.py": _CODE}
    hub.push(MODEL, files)
    words = ["model=hf", f"model.path={MODEL}", "model.trust_remote_code=true", *corpus, "train.seq_len=32"]
    train(*words, "train.steps=1", f"run.dir={tmp_path / 'run'}")
    hub.push(MODEL, files | {"own.py": b"raise SystemExit('the code of a later commit ran')"})
    hub.new_node()
    hub.requests.clear()
    assert train(*words, "train.steps=2", f"run.dir={tmp_path / 'run'}").step == 2
    assert [request for request in hub.requests if request.path.endswith("own.py")]
    assert not [request for request in hub.requests if "/main" in request.path]
