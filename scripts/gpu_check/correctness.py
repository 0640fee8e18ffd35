"""The correctness stage: a compiled step of each kind of model against the CPU, and a resume."""

import json

import torch

from scripts.gpu_check import machine
from scripts.gpu_check.jobs import Job, Outcome, Runner
from scripts.gpu_check.report import Findings, attention_kernels, result_of, table

# The kind of model and its overrides, with the most common first. Each is compiled, and computes in the
# GPU's default precision, unless it says otherwise.
CASES = {
    "dense": "dense",
    "moe": "moe moe.balance=loss",
    "llama": "llama",
    "llama-lora": "llama lora.rank=8 recompute=selective",
    "llama-qlora": "llama lora.rank=8 lora.quantize=nf4 recompute=full",
    "llama-distill": "llama objective=distill objective.ce_weight=0.5",
    "dense-fp8": "dense precision=fp8",
    "qwen3-moe": "qwen3_moe",
    "delta-net-hybrid": "qwen3_5_text",
    "mamba-hybrid": "granitemoehybrid",
    "moe-fp32": "moe precision=fp32 recompute=full",
    "qwen3-moe-lora": "qwen3_moe lora.rank=8",
    "qwen3-moe-qlora": "qwen3_moe lora.rank=8 lora.quantize=nf4",
    "gemma2-distill-jsd": "gemma2 objective=distill objective.divergence=jsd teacher.offload=true",
    "gemma2": "gemma2",
    "gpt-oss": "gpt_oss",
    "deepseek-v3": "deepseek_v3",
    "dense-offload": "dense offload=all",
    "dense-eager": "dense train.compile=false",
    "dense-fp16": "dense precision=fp16",
}
_MOST_AT_ONCE = 9  # compilation takes the time, and the models are small enough to share a GPU
_BYTES_OF_A_PROCESS = 3 << 30


def run(runner: Runner) -> Findings:
    jobs = [
        Job(name, ["scripts.gpu_check.gradients", *case.split()], machine.why_not_run(case.split()))
        for name, case in CASES.items()
    ]
    jobs.insert(1, Job("resume", ["scripts.gpu_check.resume"]))
    room = torch.cuda.get_device_properties(0).total_memory // _BYTES_OF_A_PROCESS
    outcomes = runner.run_all(jobs, at_once=max(1, min(_MOST_AT_ONCE, machine.cores(), room)))
    headers = ["case", "result", "loss error", "gradient error", "worst parameter", "graphs", "attention"]
    explanation = (
        "Errors are relative, against one plain process in fp32 on the CPU, with tolerances in brackets. "
        "`resume` compares a resumed run's losses with those of a run that was not stopped."
    )
    return Findings(outcomes, f"{table(map(_row, outcomes), headers)}\n\n{explanation}")


def _row(outcome: Outcome) -> list[str]:
    row = [outcome.job.name, result_of(outcome)]
    file = outcome.folder / "result.json"
    if not file.exists():
        return row
    result = json.loads(file.read_text())
    for name in ("loss", "gradient"):
        if f"{name}_error" in result:
            row.append(f"{result[f'{name}_error']:.1e} ({result[f'{name}_tolerance']:.0e})")
        else:
            row.append("")
    return [*row, result.get("worst_parameter", ""), result.get("graphs", ""), attention_kernels(outcome)]
