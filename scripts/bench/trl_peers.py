"""trl's trainers on the examples of tuning.py. Run under torchrun: trl_peers.py TASK JOB_FILE RESULT_FILE."""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback


def main(task: str, job_file: str, result_file: str) -> None:
    job, marks = json.loads(Path(job_file).read_text()), []
    folder = Path(job_file).parent

    class Clock(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            if "loss" in logs:
                marks.append((time.perf_counter(), logs["num_tokens"]))  # of all ranks, without padding

    options = {
        "output_dir": str(folder / "trl"),
        "max_steps": job["steps"],
        "max_length": job["seq_len"],
        "gradient_accumulation_steps": job["global_batch"] // job["micro_batch"] // job["ranks"],
        "gradient_checkpointing": False,  # on by default, and a second forward pass that ours does not make
        "learning_rate": job["lr"],
        "optim": "adamw_torch_fused",
        "bf16": job["precision"] == "bf16",
        "use_cpu": job["device"] == "cpu",
        "ddp_backend": "gloo" if job["device"] == "cpu" else "nccl",
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": job["device"] == "cuda",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if task == "sft":
        kind: Any = trl.SFTTrainer
        args: Any = trl.SFTConfig(per_device_train_batch_size=job["micro_batch"], packing=True, **options)
    else:  # it cannot pack, so a micro-batch has as many pairs as ours holds on average
        kind, pairs = trl.DPOTrainer, job["micro_batch"] * job["pairs_in_a_row"]
        args = trl.DPOConfig(per_device_train_batch_size=pairs, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    tokenizer.pad_token = tokenizer.eos_token
    rows = Dataset.from_list(list(map(json.loads, (folder / f"{task}.jsonl").read_text().splitlines())))
    trainer = kind(
        str(folder / "model"), args=args, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    if trainer.is_world_process_zero():
        Path(result_file).write_text(json.dumps(marks))


if __name__ == "__main__":
    main(*sys.argv[1:])
    gc.collect()  # if DDP outlives the group, it joins gloo's threads while it holds the GIL, and can hang
    if dist.is_initialized():
        dist.destroy_process_group()
