"""A command in a process of its own, forked from the server that has already imported torch."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress

import tests.ranks  # noqa: F401  It tells the server what to import.
from launcher.cli.main import main


def run_forked(*args, status=0, timeout=300):
    """As `support.launch`, without its seconds of imports."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
        arguments = (list(map(str, args)), dict(os.environ), file.name)
        process = multiprocessing.get_context("forkserver").Process(target=_main, args=arguments)
        process.start()
        process.join(timeout)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output = file.read()
    assert process.exitcode == status, output
    return output


def _main(arguments, environment, output):
    os.setsid()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = ["launcher", *arguments]
    # Once more, since a child of the server looks like an orphan to the command, which would then stop.
    command = multiprocessing.get_context("fork").Process(target=main)
    command.start()
    command.join()
    sys.exit(command.exitcode)
