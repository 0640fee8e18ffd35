"""The figures of docs/performance.md besides the benchmark: python -m scripts.measure_costs [NAME ...]"""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from launcher.config.hydra.compose import load_config
from launcher.config.schema import Config
from launcher.launch.ranks import on_ranks
from launcher.storage.rundir import read_records

BARE = "checkpointing=none data.eval_fraction=0 log.every=1 run.device=cpu"


def train(folder: Path, overrides: str, **environment: str) -> Path:
    run = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "launcher", *f"{BARE} {overrides} run.dir={run}".split()]
    subprocess.run(command, env={**os.environ, **environment}, check=True, capture_output=True, timeout=900)
    return run


def speed(run: Path) -> float:
    return statistics.median(row["tokens_per_s"] for row in read_records(run / "metrics.jsonl")[1:])


def long_row(folder: Path, document: int) -> str:
    path = folder / f"{document}.jsonl"
    path.write_text(
        (json.dumps({"input_ids": [n % 255 + 1 for n in range(document)]}) + "\n") * (8192 // document)
    )
    return f"data=files data.path={path} train.seq_len=8192 train.global_batch=1"


def context(folder: Path) -> None:
    peaks = {}
    for mesh in ("mesh.cp=1", "mesh.cp=4 run.nproc=4", "mesh.cp=4 run.nproc=4 mesh.cp_method=ulysses"):
        run = train(
            folder, f"{long_row(folder, 8192)} {mesh} train.steps=2 profile.start=2 profile.memory=true"
        )
        events = [
            e for trace in run.glob("profile/*.json") for e in json.loads(trace.read_text())["traceEvents"]
        ]
        peaks[mesh] = max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]")
        print(
            f"{mesh}: a step allocates {peaks[mesh] / 2**20:.0f} MiB, {peaks[mesh] / peaks['mesh.cp=1']:.2f}×"
        )
    for document in (8192, 128):
        run = train(folder, f"{long_row(folder, document)} mesh.cp=2 run.nproc=2 train.steps=4")
        print(f"documents of {document} at cp=2: {speed(run):,.0f} tokens/s")


def timed_run(config: Config) -> dict[str, list[float]]:
    """The seconds that the loop spends in each save, each wait for a batch and each step."""
    from launcher.train.loop import Callback, Loop
    from launcher.train.run import run

    seconds = defaultdict(list)

    def clock(owner: object, name: str) -> None:
        function = getattr(owner, name)

        def timed(*args: Any, **options: Any) -> Any:
            began = time.perf_counter()
            value = function(*args, **options)
            seconds[name].append(time.perf_counter() - began)
            return value

        setattr(owner, name, timed)

    def start(loop: Loop) -> None:
        for owner, name in ((loop.checkpoints, "save"), (loop.batches, "batch"), (loop, "_take_step")):
            clock(owner, name)

    with redirect_stdout(io.StringIO()):
        run(config, [Callback(lambda *_: None, on_start=start)])
    return seconds


def saving(folder: Path) -> None:
    shape = "model=small train.seq_len=256 train.global_batch=2 train.steps=15 run.nproc=2 log.every=100"
    for mode in ("sync", "async"):
        words = f"{BARE} {shape} checkpointing={mode} checkpointing.every=5 run.dir={folder / mode}".split()
        seconds = on_ranks(timed_run, load_config(words))
        waiting = sum(seconds["batch"]) / sum(seconds["_take_step"])
        print(
            f"{mode}: saves stall {[round(s, 2) for s in seconds['save']]} s; waiting for data {waiting:.2%}"
        )


def starting(folder: Path) -> None:
    def until(words: str, *command: str) -> float:
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            next(line for line in process.stdout if words in line)
            elapsed = time.perf_counter() - began
            process.communicate()
        return elapsed

    run = f"-m launcher {BARE} train.steps=1 train.global_batch=1 train.seq_len=8 resume=never".split()
    commands = {
        "import torch": ("ready", "-c", "import torch; print('ready', flush=True)"),
        "and torch._dynamo, which FSDP imports": (
            "ready",
            "-c",
            "import torch._dynamo; print('ready', flush=True)",
        ),
        "the first step done": ("step 1/1", *run, f"run.dir={folder}/start"),
    }
    rounds = [[until(*command) for command in commands.values()] for _ in range(7)]
    for name, seconds in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds):.1f} s")


def precision(folder: Path) -> None:
    for name in ("fp32", "bf16"):
        run = train(folder, f"precision={name} train.steps=40 run.nproc=2", ONEDNN_MAX_CPU_ISA="AVX2")
        print(f"{name} with the bf16 instructions hidden: {speed(run):,.0f} tokens/s")


MEASURES: dict[str, Callable[[Path], None]] = {f.__name__: f for f in (starting, precision, context, saving)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for wanted in sys.argv[1:] or MEASURES:
            MEASURES[wanted](Path(scratch))
