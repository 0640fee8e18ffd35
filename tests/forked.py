"""`support.started` and `support.launch` without their seconds of imports.

The command has a process of its own, forked from the server that has imported torch. It does not see what
happens at an interpreter's start or exit, and torchrun's workers still start afresh.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from tests.support import command, environment, finish, supervised


def forked(argv, *, cwd=None, env=None):
    """As `started`, for an `argv` of the form `python -m MODULE ...`."""
    return supervised(_Forked(argv, cwd or Path.cwd(), environment(env)))


def run_forked(*args, torchrun=None, module="launcher", status=0, timeout=300, cwd=None, env=None):
    with forked(command(*args, torchrun=torchrun, module=module), cwd=cwd, env=env) as process:
        return finish(process, status, timeout)


class _Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, argv, cwd, env):
        assert argv[:2] == [sys.executable, "-m"]
        context = multiprocessing.get_context("forkserver")
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self._process = context.Process(target=_main, args=(argv[2:], cwd, env, writer))
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()), encoding="utf-8")
        self.args, self.pid = argv, self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def communicate(self, timeout):
        deadline, output = time.monotonic() + timeout, b""
        while wait([self.stdout], max(0, deadline - time.monotonic())) and time.monotonic() < deadline:
            if not (more := os.read(self.stdout.fileno(), 2**16)):
                self.wait(max(0, deadline - time.monotonic()))
                return output.decode(), None
            output += more
        raise subprocess.TimeoutExpired(self.args, timeout, output)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(argv, cwd, env, output):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    # The server's own objects remember that they were made for pytest's files, which can seek.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, encoding="utf-8", closefd=False) for n in (1, 2))
    # Its parent is the server and not pytest, so the command would take itself for an orphan and stop.
    multiprocessing.process._parent_process = None
    tempfile.tempdir = None  # the server's is remembered, whatever TMPDIR says
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
