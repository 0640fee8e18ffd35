"""Running a function on real ranks, forked from a server that has already imported torch."""

import multiprocessing
import os
import pickle
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from launcher.config.schema import RunConfig
from launcher.parallel.host import tune_host
from launcher.parallel.world import join_world
from tests.simulated_gpu import build

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])

DEVICE = os.environ.get("MESHLAUNCH_TEST_DEVICE", "cpu")  # `cuda` gives every rank a GPU


def on_ranks(count, function, *args, timeout=600, device=DEVICE):
    """What `function(world, *args)` returns on each of `count` ranks.

    `device` is `cpu`, `simulated`, or `cuda`: the machine's GPUs if it has any, and otherwise simulated ones.
    """
    if device == "simulated" or (device == "cuda" and not torch.cuda.is_available()):
        environment = {**os.environ, **simulation()}
        return _simulator().submit(_launch, count, function, args, timeout, "cuda", environment).result()
    if device == "cuda" and count > torch.cuda.device_count():
        pytest.skip(f"needs {count} GPUs")
    return _launch(count, function, args, timeout, device, os.environ)


def has_fp8():
    """Whether the GPUs of `device="cuda"` multiply in fp8. The simulated ones do."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)


def simulation():
    """The variables that give a new process simulated GPUs. Skips the test where there can be none."""
    try:
        return build.environment()
    except build.Unavailable as error:
        pytest.skip(f"no simulated GPUs: {error}")


@cache
def _simulator():
    """A process that launches simulated ranks. This one cannot: it has imported torch without them."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, simulation()):
        pool.submit(int).result()
    return pool


def _launch(count, function, args, timeout, device, inherited):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        **inherited,
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    pipes, processes, values = {}, [], {}
    try:
        for rank in range(count):
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(
                _CONTEXT.Process(target=_rank, args=(environment, device, function, args, sender))
            )
            processes[-1].start()
            sender.close()
            pipes[receiver] = rank
        deadline = time.monotonic() + timeout
        while pipes:
            ready = wait(pipes, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(pipes.values())} did not finish in {timeout} s"
            for pipe in ready:
                rank = pipes.pop(pipe)
                failure, values[rank] = pickle.loads(pipe.recv_bytes())
                assert not failure, f"rank {rank} failed:\n{failure}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [values[rank] for rank in range(count)]


def _rank(environment, device, function, args, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if device == "cpu":
        tune_host()
    try:
        with join_world(RunConfig(device=device)) as world:
            outcome = None, function(world, *args)
    except BaseException:
        outcome = traceback.format_exc(), None
    pipe.send_bytes(pickle.dumps(outcome))
