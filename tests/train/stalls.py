"""Callbacks and models that are slow or stuck."""

import os
import signal
import time

import torch
from torch import nn

from launcher.common import progress


class Model(nn.Module):
    """Does what $STALL says, on the last rank, when it is built or scored."""

    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        stall("build")

    def forward(self, tokens, layout):
        if not self.training:
            stall("score")
        return self.head(self.table(tokens))


def stall(moment):
    when, _, what = os.environ.get("STALL", "").partition(":")
    if when == moment and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        del os.environ["STALL"]
        time.sleep(float(what)) if what.isdigit() else os.kill(os.getpid(), signal.Signals[what])


def _spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def work_slowly(loop, result):
    """Each kind of slow work outlasts run.timeout=3, while the other rank only waits."""
    if result.step != 1 or os.environ["RANK"] != "1":
        return
    for _ in range(16):
        time.sleep(0.25)
        loop.watchdog.tick()
    with progress.working():
        _spin(4)

    def slow_backend(graph, inputs):
        _spin(4)
        return graph

    torch.compile(torch.sin, backend=slow_backend)(torch.zeros(1))


def hang_in_a_download(loop, result):
    with progress.working():
        time.sleep(600)
