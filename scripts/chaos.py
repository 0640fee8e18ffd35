"""Kill a run with SIGKILL at random moments, restart it by the same words, and compare it with a calm one.

The words take the mesh from the environment, which changes at every start.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from launcher.storage.rundir import RunDirectory, read_records
from tests.forked import forked
from tests.s3 import Proxy, Server
from tests.support import command

RECIPE = [
    *("model.dim=32", "model.layers=2", "model.experts=4", "model.expert_dim=32"),
    *("train.seq_len=48", "train.global_batch=6", "optim.lr=1e-4", "precision=fp32", "run.device=cpu"),
    *("log.every=1", "checkpointing.every=2", "checkpointing.keep=2"),
]
PLAIN = {
    **{f"mesh.{name}": "1" for name in ("replicate", "cp", "tp", "pp", "ep")},
    **{"run.nproc": "1", "mesh.cp_method": "ring", "train.micro_batch": "null", "recompute.mode": "none"},
    **{"offload.parameters": "false", "offload.activations": "false", "checkpointing.mode": "async"},
}
MESHES = {
    1: [""],
    2: ["", "mesh.replicate=2", "mesh.cp=2", "mesh.tp=2", "mesh.pp=2", "mesh.ep=2"],
    3: ["", "mesh.replicate=3", "mesh.cp=3"],
    4: [
        *("mesh.replicate=2 mesh.cp=2", "mesh.cp=2 mesh.cp_method=ulysses", "mesh.ep=4"),
        *("mesh.tp=2 mesh.ep=2", "mesh.pp=2 mesh.ep=2", "mesh.pp=2 mesh.tp=2"),
    ],
}
OPTIONS = [
    "",
    "recompute.mode=full",
    "offload.parameters=true offload.activations=true",
    "train.micro_batch=1",
]
MOMENTS = ["saving", "saving", "stepping", "stepping", "stepping", "starting"]
RESUMES = ["rewind", "branch", "never", "auto"]  # each gets a run of its own, and a share of the kills
FIRST_STEPS, STEPS_PER_KILL, TIMEOUT = 4, 5, 300
FAILING_REQUESTS, OUTAGES, OUTAGE_SECONDS = 0.03, 0.2, 3  # shares of the requests, and of the starts


def variable(key: str) -> str:
    return f"CHAOS_{key.replace('.', '_').upper()}"


class Chaos:
    def __init__(self, root: str, overrides: list[str], seed: int, proxy: Proxy | None) -> None:
        placed = [f"{key}=${{oc.decode:${{oc.env:{variable(key)}}}}}" for key in PLAIN]
        self.words, self.root = [*RECIPE, *placed, *overrides], root
        self.rng, self.proxy = random.Random(seed), proxy
        self.output: list[str] = []

    def begin(self, resume: str) -> tuple[RunDirectory, list[str]]:
        """A run that is to be started by `resume`, and the words that say so."""
        run = RunDirectory(f"{self.root}/{resume}")
        if resume == "rewind":
            self.finish([f"run.dir={run.path}", f"train.stop_at={FIRST_STEPS}"])
            return run, [f"resume={run.checkpoint(2)}"]  # which is soon pruned
        if resume == "branch":
            self.finish([f"run.dir={self.root}/trunk", f"train.stop_at={FIRST_STEPS}"])
            resume = f"{self.root}/trunk"
        return run, [f"resume={resume}", f"run.dir={run.path}"]

    def finish(self, words: list[str], settings: str = "") -> None:
        with self._start(words, settings) as process:
            status = process.wait(12 * TIMEOUT)  # for hundreds of steps; its own watchdog ends a hang
        if status:
            sys.exit("".join(self.output))

    def random_settings(self) -> str:
        ranks, mesh = self.rng.choice([(ranks, mesh) for ranks in MESHES for mesh in MESHES[ranks]])
        option, saving = self.rng.choice(OPTIONS), self.rng.choice(["sync", "async"])
        return " ".join(f"run.nproc={ranks} {mesh} checkpointing.mode={saving} {option}".split())

    def kill_once(self, run: RunDirectory, words: list[str]) -> str:
        settings, moment = self.random_settings(), self.rng.choice(MOMENTS)
        saved = max(run.checkpoints(), default=0)
        goal = max(saved, FIRST_STEPS) + self.rng.randint(1, 5)
        if moment == "saving":
            goal += goal % 2  # whose save follows its line
        sign = (
            "Batch:" if moment == "starting" else f"step {goal}/"
        )  # the first comes before it rewrites files
        with self._start(words, settings) as process:
            deadline = time.monotonic() + TIMEOUT
            while sign not in " ".join("".join(self.output).split()):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The run ended or hung by itself, with {settings}:\n{''.join(self.output)}")
                time.sleep(0.005)
            time.sleep(self.rng.random() * (0.5 if self.proxy else 0.1))
            os.killpg(process.pid, signal.SIGKILL)
        safe = max(run.checkpoints(), default=0)
        if safe < saved and saved > FIRST_STEPS:  # up to there, the first start of a rewind goes back
            sys.exit(f"The run went back from step {saved} to {safe}, with {settings}.")
        unfinished = run.checkpoints_dir.exists() and len([*run.checkpoints_dir.iterdir()]) - len(
            run.checkpoints()
        )
        return f"{settings}: killed {'in a save' if unfinished else 'between saves'}, with step {safe} safe"

    @contextmanager
    def _start(self, words: list[str], settings: str) -> Iterator[Any]:
        values = PLAIN | dict(setting.split("=") for setting in settings.split())
        environment = {variable(key): value for key, value in values.items()}
        if self.proxy:
            environment |= self.proxy.environment
            if self.rng.random() < OUTAGES:
                threading.Timer(3 * self.rng.random(), self.proxy.outage, [OUTAGE_SECONDS]).start()
        self.output = output = []
        with forked(command(*self.words, *words), env=environment) as process:
            reader = threading.Thread(target=lambda: [output.append(line) for line in process.stdout])
            reader.start()
            yield process
            reader.join()


def largest_difference(calm: RunDirectory, killed: RunDirectory) -> float:
    first, second = (
        [row for row in read_records(run.metrics_file) if "loss" in row] for run in (calm, killed)
    )
    if [(row["step"], row["batch_id"]) for row in first] != [
        (row["step"], row["batch_id"]) for row in second
    ]:
        sys.exit(f"The steps or the batches of {killed.path} differ from those of the calm run.")
    return max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(first, second, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for training, such as the data")
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true", help="on SeaweedFS (`weed`), behind a proxy that fails")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["tests.preload"])  # so that no start waits for torch's import
    shares = {resume: range(1, args.kills + 1)[place :: len(RESUMES)] for place, resume in enumerate(RESUMES)}
    steps, differences, proxy = STEPS_PER_KILL * (len(shares[RESUMES[0]]) + 5), [], None
    with ExitStack() as stack:
        folder = root = stack.enter_context(tempfile.TemporaryDirectory())
        if args.s3:
            server = stack.enter_context(Server())
            root, proxy = server.new_bucket(), stack.enter_context(Proxy(server, args.seed))
            os.environ.update(server.environment)
            proxy.fail(FAILING_REQUESTS)
        chaos = Chaos(root, [f"train.steps={steps}", *args.overrides], args.seed, proxy)
        chaos.finish([f"run.dir={folder}/calm", "checkpointing.every=0"])
        for resume, kills in shares.items():
            if kills:
                run, words = chaos.begin(resume)
                for _ in kills:
                    print(f"{resume}, {chaos.kill_once(run, words)}", flush=True)
                chaos.finish(words, chaos.random_settings())
                differences.append(largest_difference(RunDirectory(f"{folder}/calm"), run))
    if proxy:
        print(f"The server failed {proxy.failures:,} requests.")
    print(
        f"After {args.kills} kills, all {steps} batches are equal in each run, "
        f"and the losses differ by at most {max(differences):.1e} (relative)."
    )
    sys.exit(max(differences) > 1e-4)


if __name__ == "__main__":
    main()
