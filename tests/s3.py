"""A real S3 server on loopback, and a proxy before it that fails when told to.

    with Server() as server, Proxy(server) as proxy:
        url = server.new_bucket()
        subprocess.run([..., f"run.dir={url}/run"], env=os.environ | proxy.environment)

A test takes the fixture `s3`. The server is SeaweedFS, which `.ci/run` puts on the PATH as `weed`.
"""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections import namedtuple
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import s3fs

HOST = "127.0.0.1"
KEY, SECRET = "dummy-key-id", "dummy-secret-key"
FAULTS = ("503", "drop", "lose_reply", "cut_reply")  # the last two reach the server first
_ERRORS = {"503": (503, "ServiceUnavailable"), "no_such_upload": (404, "NoSuchUpload")}

Request = namedtuple("Request", "method path sent received")  # the last two in bytes


def environment(port):
    """What makes an S3 client talk to this port, and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class Server:
    """`files` is an fsspec file system that goes straight to it."""

    def __enter__(self):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
            self._start(folder, stack)
            self._wait(folder / "log")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def new_bucket(self):
        """The URL of an empty one."""
        name = f"b{uuid.uuid4().hex[:12]}"
        self.files.mkdir(name)
        return f"s3://{name}"

    def _start(self, folder, stack):
        keys = {"accessKey": KEY, "secretKey": SECRET}
        user = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        options = {
            **ports,
            "dir": folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",  # so that it holds no election
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 2000,  # each bucket takes several
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.process = subprocess.Popen(
            ["weed", "server", *(f"-{name}={value}" for name, value in options.items())],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)},
            stdout=stack.enter_context((folder / "log").open("w")),
            stderr=subprocess.STDOUT,
        )
        for name, port in ports.items():  # it has no option for where these sockets go
            socket_file = Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock")
            stack.callback(socket_file.unlink, missing_ok=True)
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self.port = ports["s3.port"]
        self.environment = environment(self.port)
        self.files = s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=f"http://{HOST}:{self.port}",
            config_kwargs={"proxies": {}},
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def _wait(self, log):
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                socket.create_connection((HOST, self.port)).close()
                self.files.pipe_file(f"{self.new_bucket()}/ready", b"." * 4096)
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


class Proxy:
    """Passes requests on to `server`, and lists in `requests` those that got there."""

    def __init__(self, server, seed=0):
        self.server, self.random = server, random.Random(seed)
        self.requests, self.failures = [], 0
        self.heal()

    def __enter__(self):
        self._listener = _Listener((HOST, 0), _Relay)
        self._listener.proxy = self
        self.environment = environment(self._listener.server_port)
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()

    def fail(self, share=1.0, *, seconds=float("inf"), faults=FAULTS, matching=""):
        """Fail this share of the requests whose "METHOD /path" holds `matching`, for that long."""
        self._rule = (share, time.monotonic() + seconds, faults, matching)

    def outage(self, seconds):
        """Let nothing reach the server for a while. After that, what `fail` said holds again."""
        self._down_until = time.monotonic() + seconds

    def heal(self):
        self.fail(0)
        self.outage(0)

    def fault_for(self, request):
        share, until, faults, matching = self._rule
        if time.monotonic() < self._down_until:
            faults = ("503", "drop")
        elif time.monotonic() > until or matching not in request or self.random.random() >= share:
            return None
        self.failures += 1
        return self.random.choice(faults)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients are killed in mid-request."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        fault = proxy.fault_for(f"{self.command} {self.path}")
        if fault == "drop" or len(body) < length:
            self.close_connection = True
            return
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.reply(status, [("Content-Length", str(len(text)))], text)
            return
        upstream = http.client.HTTPConnection(HOST, proxy.server.port, timeout=60)
        try:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            content = response.read()
        finally:
            upstream.close()
        proxy.requests.append(Request(self.command, self.path, length, len(content)))
        headers = [pair for pair in response.getheaders() if pair[0].lower() != "transfer-encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(content))))
        if fault:
            self.close_connection = True
            content = content[: len(content) // 2]
        if fault != "lose_reply":
            self.reply(response.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@pytest.fixture(scope="session")
def s3_server():
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; .ci/run installs it")
    with Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A proxy that the environment points to, with an empty bucket at `url`, and the server's `files`."""
    with Proxy(s3_server) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        proxy.url, proxy.files = s3_server.new_bucket(), s3_server.files
        s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it first saw
        yield proxy
        s3fs.S3FileSystem.clear_instance_cache()
