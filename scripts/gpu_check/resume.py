"""Train with asynchronous checkpoints, resume from an earlier one, and compare the losses of the two runs.

It leaves result.json in the working folder.
"""

import json
import subprocess
import sys
from pathlib import Path

from launcher.storage.rundir import read_records
from scripts.gpu_check.models import model_overrides
from scripts.gpu_check.workloads import write_documents

RUN = "train.seq_len=256 train.global_batch=4 train.steps=8 optim.lr=3e-3 checkpointing.every=4 log.every=1"
TOLERANCE = 1e-3  # a GPU's attention adds its gradients in no fixed order


def train(*overrides: str) -> None:
    subprocess.run([sys.executable, "-m", "launcher", *overrides], check=True)


def main() -> None:
    data = write_documents(Path("documents.jsonl"), tokens=10_000, seq_len=256, vocab_size=16)
    train(*model_overrides("dense", 2, Path()), *data, *RUN.split(), "run.device=cuda", "run.dir=whole")
    train("resume=whole/checkpoints/step_00000004", "run.dir=resumed")
    whole, resumed = (read_records(Path(name, "metrics.jsonl"))[-4:] for name in ("whole", "resumed"))
    errors = [abs(again["loss"] / first["loss"] - 1) for first, again in zip(whole, resumed, strict=True)]
    Path("result.json").write_text(json.dumps({"loss_error": max(errors), "loss_tolerance": TOLERANCE}))
    if not all(error <= TOLERANCE for error in errors):
        sys.exit("The resumed run has other losses.")


if __name__ == "__main__":
    main()
