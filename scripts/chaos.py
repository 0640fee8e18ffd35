"""Kill a run with SIGKILL at random moments, restart it on other meshes, and compare it with a calm one."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launcher.storage.rundir import RunDirectory, read_rows

RECIPE = [
    *("model.dim=32", "model.layers=2", "model.ffn_dim=64", "train.seq_len=48", "train.global_batch=6"),
    *("optim.lr=1e-3", "precision=fp32", "run.device=cpu", "log.every=1"),
    *("checkpointing.every=2", "checkpointing.keep=2"),
]
MESHES = {
    1: ["mesh=fsdp"],
    2: ["mesh=fsdp", "mesh=ddp", "mesh=fsdp_cp", "mesh=fsdp_tp", "mesh=fsdp_pp"],
    3: ["mesh=fsdp", "mesh=ddp", "mesh.cp=3"],
    4: ["mesh=hsdp", "mesh=hsdp_cp", "mesh=fsdp_cp mesh.cp_method=ulysses", "mesh=fsdp_tp"],
}
OPTIONS = ["", "recompute=full", "offload=all", "fsdp.shard_dim=largest", "train.micro_batch=1"]
MOMENTS = ["saving", "saving", "stepping", "stepping", "stepping", "starting"]
STEPS_PER_KILL = 6
TIMEOUT = 300


class Chaos:
    def __init__(self, folder: Path, overrides: list[str], seed: int) -> None:
        self.calm, self.run = RunDirectory(folder / "calm"), RunDirectory(folder / "killed")
        self.overrides, self.rng, self.log = [*RECIPE, *overrides], random.Random(seed), folder / "output"

    def start(self, run: RunDirectory, settings: str) -> subprocess.Popen[bytes]:
        command = [
            sys.executable,
            "-m",
            "launcher",
            *self.overrides,
            *settings.split(),
            f"run.dir={run.path}",
        ]
        with self.log.open("wb") as output:
            return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)

    def finish(self, run: RunDirectory, settings: str) -> None:
        process = self.start(run, settings)
        if process.wait(TIMEOUT):
            sys.exit(self.log.read_text())

    def random_settings(self) -> str:
        ranks = self.rng.choice(list(MESHES))
        mesh, option, saving = map(self.rng.choice, (MESHES[ranks], OPTIONS, ["sync", "async"]))
        return " ".join(f"run.nproc={ranks} {mesh} checkpointing={saving} {option}".split())

    def kill_once(self) -> str:
        settings, moment = self.random_settings(), self.rng.choice(MOMENTS)
        steps, fraction = self.rng.randint(1, STEPS_PER_KILL - 1), self.rng.random()
        goal, began = max(self.run.checkpoints(), default=0) + steps, time.time()
        process = self.start(self.run, settings)

        def wait_until(condition: Callable[[], object]) -> None:
            while not condition():
                if process.poll() is not None or time.time() > began + TIMEOUT:
                    sys.exit(f"The run ended or hung by itself, with {settings}:\n{self.log.read_text()}")
                time.sleep(0.002)

        try:
            if moment == "starting":
                wait_until(lambda: "Batch:" in self.log.read_text())  # it is about to rewrite its directory
                time.sleep(0.01 * fraction)
            else:
                wait_until(lambda: f"step {goal}/" in " ".join(self.log.read_text().split()))
                wait_until(lambda: moment == "stepping" or self.is_saving())
                time.sleep(0.05 * fraction)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        saved = max(self.run.checkpoints(), default=0)
        when = "in a save" if self.is_saving() else "between saves"
        return f"{settings}: killed {when}, with step {saved} safe"

    def is_saving(self) -> bool:
        return any(self.run.checkpoints_dir.glob(".partial-*"))

    def largest_difference(self) -> float:
        calm, killed = (
            [row for row in read_rows(r.metrics_file) if "loss" in row] for r in (self.calm, self.run)
        )
        if [(r["step"], r["batch_id"]) for r in calm] != [(r["step"], r["batch_id"]) for r in killed]:
            sys.exit("The steps or their batches differ from those of the calm run.")
        return max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(calm, killed, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for training, such as the data")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    steps = STEPS_PER_KILL * (args.kills + 2)
    with tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(Path(folder), [f"train.steps={steps}", *args.overrides], args.seed)
        chaos.finish(chaos.calm, "")
        for number in range(1, args.kills + 1):
            print(f"{number:2}. {chaos.kill_once()}", flush=True)
        chaos.finish(chaos.run, chaos.random_settings())
        difference = chaos.largest_difference()
    print(f"All {steps} batches are equal, and the losses differ by at most {difference:.1e} (relative).")
    sys.exit(difference > 1e-4)


if __name__ == "__main__":
    main()
