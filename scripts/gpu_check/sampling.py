"""The sampling stage: a few steps of GRPO, which time the sampler and check it against the trainer."""

import json
from statistics import median

import numpy as np

from launcher.storage.rundir import read_records
from scripts.gpu_check import machine
from scripts.gpu_check.jobs import Job, Outcome, Runner
from scripts.gpu_check.report import Findings, result_of, table
from scripts.gpu_check.workloads import DENSE, FOR_A_SIMULATED_GPU, MOE, merged

WORKLOADS = {"dense": DENSE, "moe": f"{MOE} model.layers=4", "dense-lora": f"{DENSE} lora.rank=16"}
_PROMPTS, _GROUP_SIZE, _STEPS = 16, 8, 3
_RUN = (
    "objective=grpo objective.rewards=[launcher.verify.reward.tie_breaker] rollout.max_tokens=256 "
    f"objective.group_size={_GROUP_SIZE} train.global_batch={_PROMPTS} train.steps={_STEPS} "
    "train.seq_len=2048 optim.lr=1e-6 train.compile=false checkpointing=none log.every=1 data=files "
    "data.eval_fraction=0 run.device=cuda run.dir=run"
)
_TOLERANCE = 0.05  # of the mean difference in log-probability. bf16's rounding gives about a tenth of this
_HEADERS = ["workload", "result", "sampled tokens/s", "sampling s", "training s", "difference", "CUDA graph"]


def run(runner: Runner) -> Findings:
    is_simulated, file = machine.is_simulated(), runner.folder / "prompts.jsonl"
    letters = np.random.default_rng(0).integers(97, 123, (_PROMPTS * _STEPS, 20 if is_simulated else 512))
    file.write_text("".join(json.dumps({"prompt": bytes(row).decode()}) + "\n" for row in letters.tolist()))
    jobs = []
    for name, workload in WORKLOADS.items():
        overrides = merged([*_RUN.split(), f"data.path={file.absolute()}"], workload.split())
        if is_simulated:
            smaller = f"{FOR_A_SIMULATED_GPU} model.vocab_size=264 rollout.max_tokens=8"
            overrides = merged(overrides, [*smaller.split(), *["model.expert_dim=16"] * (MOE in workload)])
        jobs.append(Job(name, ["launcher", *overrides], machine.why_not_run(overrides)))
    outcomes = runner.run_all(jobs)
    rows = list(map(_row, outcomes))
    method = (
        f"Each step samples {_GROUP_SIZE} completions of each of {_PROMPTS} prompts on one GPU, and the "
        "first step is not timed. The difference is the mean gap between the sampler's and the trainer's "
        f"log-probabilities, which must be under {_TOLERANCE}."
    )
    return Findings(outcomes, f"{table(rows, _HEADERS)}\n\n{method}")


def _row(outcome: Outcome) -> list[str]:
    """Return the outcome's row, and fail it if the sampler disagrees with the trainer."""
    if outcome.status != "passed":
        return [outcome.job.name, result_of(outcome)]
    steps = read_records(outcome.folder / "run" / "metrics.jsonl")
    difference = max(step["logprob_difference"] for step in steps)
    if not difference < _TOLERANCE:
        outcome.status, outcome.reason = "FAILED", "the sampler's log-probabilities are not the trainer's"
    timed, samples = steps[1:], _PROMPTS * _GROUP_SIZE
    return [
        outcome.job.name,
        result_of(outcome),
        f"{median(samples * step['completion_length'] / step['sampling_seconds'] for step in timed):,.0f}",
        *(f"{median(step[name] for step in timed):.2f}" for name in ("sampling_seconds", "training_seconds")),
        f"{difference:.1e}",
        "no" if any("no CUDA graph" in line for line in outcome.output) else "yes",
    ]
