"""A small hub on the loopback, with commits and outages, for the real clients."""

import hashlib
import json
import re
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

Request = namedtuple("Request", "method path status sent client")  # `sent` in bytes

_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.requests = {}, []
        self.fail(0)

    def push(self, name, files, branch="main"):
        """`files` are all that the commit holds. Returns its hash."""
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit

    def fail(self, count=float("inf"), matching=""):
        """Answer 503 to this many of the next requests whose "METHOD /path" holds `matching`."""
        self.failures, self.matching = count, matching

    def sent(self):
        return sum(request.sent for request in self.requests)

    def handle_error(self, *_):
        """Clients hang up in mid-answer."""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, url = self.server, urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if url.path == "/outage":  # for a test's other processes
            hub.fail()
        if hub.failures > 0 and hub.matching in f"{self.command} {url.path}":
            hub.failures -= 1
            status, headers, content = 503, {}, b""
        else:
            status, headers, content = self.look_up(unquote(url.path), url.query, form)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        if self.command == "HEAD":
            content = b""
        client = self.headers.get("User-Agent", "").partition("origin/")[2].partition(";")[0]
        hub.requests.append(Request(self.command, url.path, status, len(content), client))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_POST = answer

    def look_up(self, path, query, form):
        if match := _API.fullmatch(path):
            name, verb, revision, inner = match.groups()
        elif match := _FILE.fullmatch(path):
            verb, (name, revision, inner) = "resolve", match.groups()
        else:
            return 404, {}, b""
        if (name, "main") not in self.server.revisions:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (name, revision or "main") not in self.server.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.server.revisions[name, revision or "main"]
        missing = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        folders = {str(folder) for file in files for folder in PurePosixPath(file).parents[:-1]}
        entries = {folder: {"type": "directory", "oid": commit} for folder in folders}
        entries |= {file: {"type": "file", "size": len(it), "oid": _oid(it)} for file, it in files.items()}
        if verb == "resolve":
            return self.file(commit, files[inner]) if inner in files else missing
        if verb == "tree":
            if inner and entries.get(inner, {}).get("type") != "directory":
                return missing
            deep = "recursive=true" in query.lower()
            paths = [
                at
                for at in entries
                if _parent(at) == inner or (deep and f"/{at}".startswith(f"/{inner}/".replace("//", "/")))
            ]
        elif verb == "paths-info":
            paths = [at for at in parse_qs(form).get("paths", []) if at in entries]
        else:
            siblings = [{"rfilename": file} for file in files]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        return 200, {}, json.dumps([{"path": at, **entries[at]} for at in paths]).encode()

    def file(self, commit, content):
        headers = {"X-Repo-Commit": commit, "ETag": _oid(content)}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, headers, content[int(span[1]) : int(span[2] or len(content)) + 1]
        return 200, headers, content

    def log_message(self, *_):
        pass


def _parent(path):
    return path.rpartition("/")[0]


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def environment(address, folder):
    """For a new process, which then talks to nothing else and keeps its caches in `folder`."""
    return {
        "HF_ENDPOINT": address,
        "HF_HOME": str(folder),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "MESHLAUNCH_CACHE": str(folder / "tokens"),
    }


def become_node(patch, address, folder):
    """As `environment`, for this process, whose clients have read theirs. They skip their own back-off."""
    import time
    from types import SimpleNamespace

    from huggingface_hub import HfFileSystem

    from launcher.data.remote import repository
    from launcher.storage import retries

    for name, value in environment(address, folder).items():
        patch.setenv(name, value)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    for target, value in {
        "huggingface_hub.constants.ENDPOINT": address,
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": template,
        "huggingface_hub.constants.HF_HUB_CACHE": str(folder / "hub"),
        "huggingface_hub.constants.HF_HUB_OFFLINE": False,
        "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
        "huggingface_hub.hf_api.api.endpoint": address,
        "huggingface_hub.utils._http.time": SimpleNamespace(**vars(time) | {"sleep": lambda _: None}),
        "transformers.utils.hub._hf_api": None,
        "datasets.config.HF_ENDPOINT": address,
        "datasets.config.HF_HUB_OFFLINE": False,
        "datasets.config.HF_DATASETS_CACHE": folder / "datasets",
        "datasets.config.DOWNLOADED_DATASETS_PATH": folder / "downloads",
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would go to other hosts
        "datasets.config.USE_PARQUET_EXPORT": False,
    }.items():
        patch.setattr(target, value)
    patch.setattr(retries, "_LONGEST_WAIT", 0.01)
    HfFileSystem.clear_instance_cache()
    repository._snapshot.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`new_node()` empties this process's caches."""
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        folders = (tmp_path / f"node{number}" for number in range(99))
        server.new_node = lambda: become_node(monkeypatch, server.address, next(folders))
        server.new_node()
        yield server
        server.new_node()  # so that nothing of this hub stays in the clients
        server.shutdown()
