"""A hub that cannot answer is not a hub without the file. The hub here is a server on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import xxhash
from huggingface_hub import constants

import launcher
from launcher.data.remote import repository
from tests.models.zoo import save_model

NAME, COMMIT = "someone/tiny", "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Like a mirror, it gives a bare 404 for a file that it lacks."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        file = self.server.folder / name
        status = self.server.failing.get(name, 200 if "/resolve/" in self.path and file.is_file() else 404)
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", xxhash.xxh64_hexdigest(content))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.failing = Path(save_model(tmp_path / "model", "llama")), {}
    (server.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 10]}))
    (server.folder / "tokenizer.model").write_bytes(b"pieces")
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a client keeps the address it began with
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    repository._snapshot.cache_clear()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    repository._snapshot.cache_clear()


def train(path, corpus, run_dir):
    words = [f"model.path={path}", "model=llama", "train.seq_len=32", "train.steps=1", f"run.dir={run_dir}"]
    return launcher.Trainer(launcher.load_config([*words, *corpus])).run()


@pytest.fixture
def run(hub, corpus, tmp_path):
    """Of the hub's model, with only what training needs in the cache."""
    train(hub.folder, corpus, tmp_path / "run")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        repository.Repository(NAME, "model.path", "config.json").file(name)
    return tmp_path / "run"


def stops(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.model"])
def test_an_export_fails_where_the_hub_does(hub, run, tmp_path, name):
    hub.failing[name] = 403
    with pytest.raises(launcher.UsageError, match=f"Cannot fetch {name}") as refusal:
        launcher.export(run, tmp_path / "out", [f"model.path={NAME}"])
    assert not (tmp_path / "out").exists()
    assert launcher.export(run, tmp_path / "cached", str(refusal.value).split()[-1:]).exists()
    hub.failing.clear()
    folder = launcher.export(run, tmp_path / "out", [f"model.path={NAME}"])
    assert stops(folder) == [256, 10]
    assert (folder / "tokenizer.model").read_bytes() == b"pieces"


def test_offline_a_cached_model_trains_and_its_export_needs_its_stop_tokens(
    hub, run, corpus, tmp_path, monkeypatch, caplog
):
    source = repository.Repository(NAME, "model.path", "config.json")
    for file in hub.folder.glob("model*"):
        source.file(file.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert train(NAME, corpus, tmp_path / "offline").status == "completed"
    with pytest.raises(launcher.UsageError, match=r"Cannot fetch generation_config\.json"):
        launcher.export(run, tmp_path / "out", [f"model.path={NAME}"])
    (source.folder / "generation_config.json").write_bytes(
        (hub.folder / "generation_config.json").read_bytes()
    )
    assert stops(launcher.export(run, tmp_path / "out", [f"model.path={NAME}"])) == [256, 10]
    assert "tokenizer.model" in caplog.text
