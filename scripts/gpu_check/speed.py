"""The speed and tuning stages: tokens per second, MFU and peak memory, beside the planner's estimates."""

from statistics import median

from scripts.gpu_check.jobs import Runner
from scripts.gpu_check.report import Findings, attention_kernels, result_of, table
from scripts.gpu_check.workloads import DENSE, MOE, Run, run_workloads

WORKLOADS = {
    "dense": DENSE,
    "moe": MOE,
    "dense-fp8": f"{DENSE} precision=fp8",
    "dense-lora": f"{DENSE} lora.rank=16",
    "dense-qlora": f"{DENSE} lora.rank=16 lora.quantize=nf4",
}
# Other settings of the dense workload, to show which of the defaults cost speed on this GPU.
VARIANTS = {
    "micro-batch-4": f"{DENSE} train.micro_batch=4",
    "micro-batch-1": f"{DENSE} train.micro_batch=1",
    "eager": f"{DENSE} train.compile=false",
    "selective-recompute": f"{DENSE} recompute=selective",
    "muon": f"{DENSE} optim=muon",
}
_TIMED_STEPS = 8
_HEADERS = [
    *("workload", "result", "tokens/s", "range", "planned", "MFU"),
    *("peak GiB", "planned", "difference", "reduced by", "attention"),
]
_TARGETS = (
    "On one H100, `dense` must reach 45% MFU, and the goal is 55%. Peak memory must be within 10% of the "
    "plan. A missed target does not fail the stage."
)


def run(runner: Runner) -> Findings:
    return _measure(runner, WORKLOADS, _TARGETS)


def run_variants(runner: Runner) -> Findings:
    return _measure(runner, VARIANTS, "Compare these with `dense` in the speed stage.")


def _measure(runner: Runner, workloads: dict[str, str], note: str) -> Findings:
    runs = run_workloads(runner, workloads, _TIMED_STEPS)
    method = f"Speeds are medians of {_TIMED_STEPS} steps on one GPU, after a warm-up."
    return Findings([run.outcome for run in runs], f"{table(map(_row, runs), _HEADERS)}\n\n{method} {note}")


def _row(run: Run) -> list[str]:
    row = [run.outcome.job.name, result_of(run.outcome)]
    if run.outcome.status != "passed" or run.estimate is None:
        return row
    steps, planned = run.metrics(), run.estimate.device_bytes
    rates, peak = [step["tokens_per_s"] for step in steps], steps[-1]["peak_memory_bytes"]
    return [
        *row,
        f"{median(rates):,.0f}",
        f"{min(rates):,.0f}–{max(rates):,.0f}",
        f"{run.estimate.tokens_per_s:,.0f}" if run.estimate.tokens_per_s else "",
        f"{median(step['mfu'] for step in steps):.1%}",
        f"{peak / 2**30:.2f}",
        f"{planned / 2**30:.2f}",
        f"{peak / planned - 1:+.0%}" if peak else "",
        run.reduction,
        attention_kernels(run.outcome),
    ]
