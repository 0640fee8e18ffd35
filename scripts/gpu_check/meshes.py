"""The meshes stage: `verify` on each mesh that this machine's GPUs can form."""

from pathlib import Path

import torch

from scripts.gpu_check.jobs import Job, Runner
from scripts.gpu_check.models import model_overrides
from scripts.gpu_check.report import Findings, attention_kernels, result_of, table
from scripts.gpu_check.workloads import write_documents

# The number of GPUs, the kind of model and the overrides.
CASES = {
    "fsdp": (2, "dense", "mesh=fsdp"),
    "hsdp-cp": (4, "dense", "mesh=hsdp_cp mesh.replicate=2"),
    "tp": (2, "dense", "mesh=fsdp_tp"),
    "ep": (2, "moe", "mesh.ep=2 precision=fp32"),
    "cp": (2, "dense", "mesh=fsdp_cp"),
    "pp": (2, "dense", "mesh=fsdp_pp"),
}
_RUN = "train.seq_len=256 train.global_batch=8 run.device=cuda"


def run(runner: Runner) -> Findings:
    data = write_documents(runner.folder / "documents.jsonl", 10_000, 256, 256)
    jobs = []
    for name, (gpus, kind, overrides) in CASES.items():
        arguments = [*model_overrides(kind, 4, Path()), *data, *_RUN.split(), *overrides.split()]
        reason = f"needs {gpus} GPUs" if gpus > torch.cuda.device_count() else None
        jobs.append(Job(name, ["launcher", "verify", *arguments, f"run.nproc={gpus}"], reason))
    outcomes = runner.run_all(jobs)
    rows = [(outcome.job.name, result_of(outcome), attention_kernels(outcome)) for outcome in outcomes]
    return Findings(outcomes, table(rows, ["mesh", "result", "attention"]))
