"""Several nodes agree, or their job stops at once and says why. The nodes are processes on loopback."""

import os
import shutil
import socket
import sys
import threading
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from launcher.common.errors import RunError, UsageError
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.schema import RunConfig
from launcher.parallel import rendezvous
from launcher.parallel.world import Heartbeat, join_world
from launcher.storage.remote import RemotePath
from launcher.train import agreement, commands
from launcher.train.run import run
from tests.forked import forked
from tests.ranks import on_ranks
from tests.support import QUICK, command, finish
from tests.train.runs import attempt

pytestmark = pytest.mark.usefixtures("no_gpus")

CALLBACK = """
from helper import SCALE

class Note:
    def __init__(self, **_): pass
    def after_step(self, *_): pass
"""


def disagree_in_each_way(world, folder):
    """Each rank is a node with its own copy of the files, in a working directory of its own."""
    os.environ.update(GROUP_RANK=str(world.rank), LOCAL_WORLD_SIZE="1", TOKEN=f"hunter2-of-{world.rank}")
    os.chdir(folder / f"node{world.rank}")
    agreement._VISIBILITY_SECONDS = 0.2
    shared = [*QUICK, "train.steps=1", "data=files", "data.path=train.jsonl", "run.device=cpu"]
    shared += ["callbacks=[note.py:Note]", "data.cache_dir=cache", f"logger.run_name=node{world.rank}"]

    def train(*both, second=()):
        own = [*both, *(second if world.rank else ())]
        return attempt(run, load_config([*shared, f"run.dir={folder}/run", *own])).value

    def stored(*second):
        return load_stored_config(folder / "run", ["run.trust_code=true", *(second if world.rank else ())])

    found = {
        "config": train("optim.lr=0.01", second=["optim.lr=0.02", "seed=5"]),
        "secret": train("callbacks=[{target: 'note.py:Note', args: {key: '${oc.env:TOKEN}'}}]"),
        "data": train(second=["data.path=other.jsonl"]),
        "template": train("data.chat_template=template.jinja"),
        "unseen": train("run.dir=relative"),
        "code": train("callbacks=[edited/note.py:Note]"),
    }
    with mock.patch.object(agreement.metadata, "version", lambda name: f"5.{world.rank * (name == 'peft')}"):
        found["version"] = train()
    with mock.patch.object(RemotePath, "mkdir"):  # each process has a memory:// of its own
        found["url"] = train("run.dir=memory://bucket/run")
    found["same"] = train()
    found["eval"] = attempt(commands.evaluate, stored("train.seq_len=16")).value
    found["generate"] = attempt(commands.generate, stored(), f"prompt {world.rank}").value
    return found


def test_what_differs_between_nodes_is_named_and_their_own_paths_may_differ(tmp_path, corpus):
    for node in (0, 1):
        folder = tmp_path / f"node{node}"
        (folder / "edited").mkdir(parents=True)
        shutil.copy(corpus[1].partition("=")[2], folder / "train.jsonl")
        shutil.copy(corpus[2].partition("=")[2], folder / "other.jsonl")
        (folder / "template.jinja").write_text(f"{{{{ messages }}}} {node}")
        for place, scale in ((folder, 1), (folder / "edited", node)):
            (place / "note.py").write_text(CALLBACK)
            (place / "helper.py").write_text(f"SCALE = {scale}")

    for found in on_ranks(2, disagree_in_each_way, tmp_path, device="cpu", timeout=200):
        assert found.pop("same").status == "completed"
        expected = {
            "config": "seed is 5 there and 0 on rank 0; optim.lr is 0.02 there and 0.01 on rank 0.",
            "secret": "callbacks differs",
            "data": "other training data",
            "template": "the content of data.chat_template differs",
            "unseen": "The run directory relative cannot be seen from node 1",
            "code": "the code of callbacks[0] differs",
            "version": "the version of peft is 5.1 there and 5.0 on rank 0",
            "url": "memory://bucket/run cannot be seen from node 1",
            "eval": "train.seq_len is 16 there and 32",
            "generate": "the argument prompt differs",
        }
        for case, error in found.items():
            assert isinstance(error, UsageError) and expected[case] in str(error), (case, error)
            assert "hunter2" not in str(error)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def node(number, port, nodes=2):
    """The variables of the one rank of a node, as under srun."""
    values = {"RANK": number, "GROUP_RANK": number, "WORLD_SIZE": nodes, "LOCAL_WORLD_SIZE": 1}
    values |= {"LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("both", "own", "listener", "words"),
    [
        ([], [[], ["optim.lrr=1"]], 0, ["node 1 (", "optim.lrr"]),
        ([], [["optim.lrr=1"], []], 1, ["node 0 (", "optim.lrr"]),
        (["-m", "seed=1,2"], [[], ["optim.lrr=1"]], 0, ["node 1 (", "optim.lrr"]),
        (["-m"], [["seed=1,2"], ["seed=1,3"]], 0, ["node 1 (", "seed is"]),
        (["-m", "seed=1,2", "mesh.cp=3"], [[], []], 1, ["ended on the first node", "mesh"]),
    ],
    ids=["the second", "the first", "in a sweep", "another sweep", "a sweep that is refused"],
)
def test_a_node_that_refuses_the_command_stops_the_others(tmp_path, both, own, listener, words):
    port = free_port()
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(forked(command(*both, *QUICK, *own[n]), cwd=tmp_path, env=node(n, port)))
            for n in (0, 1)
        ]
        outputs = [finish(process, None, 50) for process in nodes]
    assert all(word in outputs[listener] for word in words), outputs


def roll_call(monkeypatch, number, port, nodes):
    monkeypatch.setattr(
        dist, "is_initialized", lambda: False
    )  # an earlier test's refused run leaves its group
    with mock.patch.dict(os.environ, node(number, port, nodes)):
        attendee = rendezvous._RollCall(0, {}, 60)
    for name, value in node(number, port, nodes).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    return attendee


def test_a_late_node_is_named_and_waited_for_and_a_missing_one_ends_the_wait(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    first, second, third = (roll_call(monkeypatch, number, store.port, 3) for number in range(3))
    named = threading.Barrier(3, timeout=60)
    told = set()

    def say(line):
        if "node 2 (rank 2) to join" in line and "node 1" not in line and threading.get_ident() not in told:
            told.add(threading.get_ident())
            named.wait()

    def attend(attendee):
        return rendezvous.wait_aloud(attendee.attend, lambda: attendee.awaited, 60)

    monkeypatch.setattr(rendezvous, "FIRST_NOTICE", 0.1)
    monkeypatch.setattr(rendezvous, "say", say)
    early = [rendezvous.in_background(partial(attend, attendee)) for attendee in (first, second)]
    named.wait()
    assert [len(meeting.nodes) for meeting in (attend(third), *(f.result(60) for f in early))] == [3, 3, 3]

    monkeypatch.setattr(rendezvous, "SHORTEST_PATIENCE", 0)
    monkeypatch.setattr(rendezvous, "say", print)
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(RunError, match=r"Gave up .* node 1 \(rank 1\), node 2 \(rank 2\)"):
        rendezvous.meet(1, {}, 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with pytest.raises(RunError, match=r"does not answer at 127.0.0.1:\d+ .* is a loopback address"):
        rendezvous.meet(1, {}, 1)


def test_both_sides_of_a_cut_say_who_is_missing(monkeypatch):
    """The second node's requests stop returning, as when its packets are dropped."""
    store, cut, over, lines = dist.HashStore(), threading.Event(), threading.Event(), []

    def add_unless_cut(key, amount):
        if cut.is_set():
            over.wait(60)
        return store.add(key, amount)

    def say(line):
        lines.append(line)
        if any("cut off from A" in line for line in lines) and any("from B" in line for line in lines):
            over.set()

    monkeypatch.setattr("launcher.parallel.world.SILENCE", 0.5)
    monkeypatch.setattr("launcher.parallel.world.warn", say)
    link = SimpleNamespace(add=add_unless_cut, multi_get=store.multi_get)
    with (
        Heartbeat(SimpleNamespace(clone=lambda: store), ["A", "B"], "A"),
        Heartbeat(SimpleNamespace(clone=lambda: link), ["A", "B"], "B"),
    ):
        cut.set()
        assert over.wait(60), lines


@pytest.mark.parametrize(
    ("own", "addresses", "nodes", "host_name_resolves_to", "interface"),
    [
        ("10.0.0.1", ["10.0.0.1", "10.0.0.1"], 1, "10.0.0.1", "lo"),
        ("10.0.0.1", ["10.0.0.2", "10.0.0.1"], 2, "127.0.1.1", "eth0"),
        ("127.0.0.1", ["127.0.0.1", "10.0.0.2"], 2, "127.0.1.1", "eth0"),
        ("10.0.0.1", ["10.0.0.2", "10.0.0.1"], 2, "10.9.0.1", None),
    ],
    ids=["one node", "Debian's host name", "the same on the first node", "a host name that is right"],
)
def test_gloo_listens_where_the_other_ranks_reach_it(own, addresses, nodes, host_name_resolves_to, interface):
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    with (
        mock.patch.object(psutil, "net_if_addrs", return_value=listed),
        mock.patch.object(socket, "gethostname", return_value=host_name_resolves_to),
        mock.patch.object(
            rendezvous, "_source_address", {"10.0.0.1": "10.0.0.1", "10.0.0.2": "10.0.0.1"}.get
        ),
    ):
        assert rendezvous.choose_interface(own, addresses, nodes) == interface


def test_on_one_node_gloo_and_the_store_listen_on_loopback_only(tmp_path):
    """The tasks of an srun, whose first rank runs the store."""
    port = free_port()
    argv = [sys.executable, "-m", "tests.train.test_nodes"]
    with ExitStack() as stack:
        places = [node(n, port) | {"GROUP_RANK": "0", "LOCAL_WORLD_SIZE": "2"} for n in (0, 1)]
        ranks = [stack.enter_context(forked(argv, env=place)) for place in places]
        assert [finish(rank, 0, 60).split()[-2:] for rank in ranks] == [["lo", "127.0.0.1"]] * 2


if __name__ == "__main__":
    with join_world(RunConfig(device="cpu")):
        listening = [found for found in psutil.Process().net_connections() if found.status == "LISTEN"]
        print(os.environ[rendezvous.INTERFACE_VARIABLE], *{found.laddr.ip for found in listening})
