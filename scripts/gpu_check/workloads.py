"""The training runs that are timed and profiled: the real command, on packed documents of many lengths."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.hydra.compose import load_config
from launcher.planner.auto import estimate_here
from launcher.planner.search import Candidate
from launcher.storage.rundir import read_records
from scripts.gpu_check import machine
from scripts.gpu_check.jobs import Job, Outcome, Runner

DENSE = "model=llama3_1b"
# The layers of OLMoE-1B-7B, and half as many of them, so that the optimizer's state fits 80 GB.
MOE = (
    "model=llama model.vocab_size=50304 model.dim=2048 model.layers=8 model.heads=16 model.kv_heads=16 "
    "model.experts=64 model.active_experts=8 model.expert_dim=1024 model.qk_norm=true"
)
SEQ_LEN, GLOBAL_BATCH = 4096, 16
RUN = f"train.seq_len={SEQ_LEN} train.global_batch={GLOBAL_BATCH} checkpointing=none log.every=1"
WARM_UP_STEPS = 3  # the first one compiles
FOR_A_SIMULATED_GPU = (
    "model.vocab_size=256 model.dim=64 model.layers=2 model.heads=2 model.kv_heads=2 model.ffn_dim=64 "
    "train.seq_len=64 train.global_batch=2"
)
# What is tried in turn until the planner says that a workload fits this GPU.
_REDUCTIONS = ("", "train.micro_batch=1", *(f"train.micro_batch=1 model.layers={n}" for n in (6, 4, 2, 1)))


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    estimate: Candidate | None
    reduction: str  # the overrides that made it fit

    def metrics(self) -> list[dict[str, Any]]:
        """Return the metrics of each step after the warm-up."""
        return read_records(self.outcome.folder / "run" / "metrics.jsonl")[WARM_UP_STEPS:]


def run_workloads(runner: Runner, workloads: dict[str, str], steps: int, *more: str) -> list[Run]:
    """Run each workload alone on the first GPU, for `steps` steps after the warm-up."""
    steps += WARM_UP_STEPS
    seq_len, vocab_size = (64, 256) if machine.is_simulated() else (SEQ_LEN, 50_000)
    file = runner.folder / "documents.jsonl"
    shared = [*write_documents(file, steps * GLOBAL_BATCH * seq_len, seq_len, vocab_size), *RUN.split()]
    shared += [f"train.steps={steps}", "run.device=cuda", "run.dir=run", *more]
    runs = []
    for name in filter(runner.is_chosen, workloads):
        overrides = merged(shared, workloads[name].split())
        if machine.is_simulated():
            overrides = merged(overrides, FOR_A_SIMULATED_GPU.split())
            overrides = merged(overrides, ["model.expert_dim=16"] if MOE in workloads[name] else [])
        estimate, reduction, reason = None, "", machine.why_not_run(overrides)
        if not reason:
            estimate, reduction = fit(overrides)
            reason = None if estimate.fits else "the planner says that even one layer does not fit"
        job = Job(name, ["launcher", *merged(overrides, reduction.split())], reason)
        runs.append(Run(runner.run_all([job])[0], estimate, reduction))
    return runs


def write_documents(file: Path, tokens: int, seq_len: int, vocab_size: int) -> list[str]:
    """Write random documents, and return the overrides that train on them.

    Their lengths are log-normal, as on the web, with a median of a seventh of a sequence.
    """
    random = np.random.default_rng(0)
    with file.open("w") as lines:
        while tokens > 0:
            length = 2 + int(random.lognormal(np.log(seq_len / 7), 1))
            print(json.dumps({"input_ids": random.integers(vocab_size, size=length).tolist()}), file=lines)
            tokens -= length
    return ["data=files", f"data.path={file.absolute()}", "data.eval_fraction=0"]


def fit(overrides: list[str]) -> tuple[Candidate, str]:
    """Return the planner's estimate, and the least reduction with which the workload fits this GPU."""
    for reduction in _REDUCTIONS:
        estimate = estimate_here(load_config(merged(overrides, reduction.split())))
        if estimate.fits:
            break
    return estimate, reduction


def merged(overrides: list[str], later: list[str]) -> list[str]:
    """Return one override for each key, with the later value."""
    return list({override.partition("=")[0]: override for override in [*overrides, *later]}.values())
