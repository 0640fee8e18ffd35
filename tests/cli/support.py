"""Watching a command while it runs."""

import csv
import sys
import time
from pathlib import Path

from launcher.config.hydra.compose import load_config
from launcher.storage.rundir import RunDirectory
from tests.support import QUICK, ROOT

# More steps than any test waits for.
ENDLESS = [*QUICK, "train.steps=100000", "checkpointing=sync"]

# A user's shard_placement_fn is the one place where a test can run code on one rank.
FAULTS = """
import os, signal

def kill_rank_1(parameter):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)

def run_out_of_memory(parameter):
    bytearray(2**60)

def raise_on_rank_1(parameter):
    if os.environ["RANK"] == "1" and not os.path.exists("mended"):
        raise ZeroDivisionError("the user's bug")
"""


def forking_torchrun(*flags):
    """Return a torchrun command for `forked` whose workers are forked too, and so need not import torch."""
    fork = ["--start-method=fork", "--run-path", str(ROOT / "launcher/__main__.py")]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *fork]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def without_torch(folder):
    """Return an environment in which importing torch fails. The current folder is not on the path."""
    write(folder, {"traps/torch.py": "raise SystemExit('torch was imported')"})
    return {"PYTHONPATH": f"{folder / 'traps'}:{ROOT}"}


def store(folder, *overrides):
    folder.mkdir(exist_ok=True)
    RunDirectory(folder).write_config(load_config(overrides))
    return f"resume={folder}"


def wait_until(condition, process, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_logged(run_dir, rows=2):
    file = Path(run_dir) / "metrics.jsonl"
    return lambda: file.exists() and file.read_text().count("\n") >= rows


def children(pid):
    stats = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[int(file.parent.name)] = file.read_text().rpartition(")")[2].split()
        except OSError:
            continue
    return sorted(child for child, stat in stats.items() if int(stat[1]) == pid and stat[0] != "Z")


def descendants(pid):
    return [found for child in children(pid) for found in (child, *descendants(child))]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def summary(sweep_dir):
    with (Path(sweep_dir) / "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def starts(run_dir):
    return len((Path(run_dir) / "starts.jsonl").read_text().splitlines())
