"""The peers of frozen.py. Run under torchrun: frozen_peers.py ENTRY JOB_FILE RESULT_FILE."""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl.experimental.gkd import GKDConfig, GKDTrainer

from launcher.tracking.performance import peak_memory


def build_trainer(entry: str, job: dict[str, Any], folder: Path) -> Any:
    is_bf16, on_gpu = job["precision"] == "bf16", job["device"] == "cuda"
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    options = {
        "output_dir": str(folder / "trl"),
        "max_steps": job["steps"],
        "max_length": job["seq_len"],
        "gradient_accumulation_steps": job["accumulation"],
        "gradient_checkpointing": False,  # on by default, and a second forward pass that ours does not make
        "optim": "adamw_torch_fused",
        "bf16": is_bf16,
        "use_cpu": not on_gpu,
        "ddp_backend": "nccl" if on_gpu else "gloo",
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": on_gpu,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    chats = list(map(json.loads, (folder / "chats.jsonl").read_text().splitlines()))
    common: dict[str, Any] = {"processing_class": AutoTokenizer.from_pretrained(job["model"])}
    if entry == "trl_gkd":
        student = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
        teacher = AutoModelForCausalLM.from_pretrained(job["teacher"], dtype=dtype)
        args = GKDConfig(per_device_train_batch_size=job["chats_in_a_sequence"], lmbda=0, beta=0, **options)
        return GKDTrainer(student, teacher, args, train_dataset=Dataset.from_list(chats), **common)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, quantization_config=four_bits)
    # As prompts and completions, so that it too learns only the answers.
    pairs = [{"prompt": chat["messages"][:1], "completion": chat["messages"][1:]} for chat in chats]
    trainer = trl.SFTTrainer(
        base,
        trl.SFTConfig(per_device_train_batch_size=1, packing=True, **options),
        train_dataset=Dataset.from_list(pairs),
        peft_config=peft.LoraConfig(r=job["lora_rank"], target_modules="all-linear", task_type="CAUSAL_LM"),
        **common,
    )
    for parameter in trainer.model.parameters():  # trl makes them bf16, which some processors are slow in
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return trainer


def main(entry: str, job_file: str, result_file: str) -> None:
    job, marks, tokens = json.loads(Path(job_file).read_text()), [], [0]
    trainer = build_trainer(entry, job, Path(job_file).parent)
    take_step = trainer.training_step

    def counting_step(model: Any, inputs: dict[str, Any], *args: Any) -> Any:
        mask = inputs.get("attention_mask")
        tokens[0] += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return take_step(model, inputs, *args)

    class Clock(TrainerCallback):
        def mark(self, *args: Any, **kwargs: Any) -> None:
            marks.append((time.perf_counter(), tokens[0]))

        on_train_begin = on_step_end = mark

    trainer.training_step = counting_step
    trainer.add_callback(Clock())
    trainer.train()
    (began, before), (ended, after) = marks[job["warmup"]], marks[-1]
    total = trainer.accelerator.reduce(torch.tensor(after - before, device=trainer.accelerator.device))
    if trainer.is_world_process_zero():
        rate = int(total) / (ended - began)
        Path(result_file).write_text(json.dumps([rate, peak_memory(torch.device(job["device"]))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
    gc.collect()  # if DDP outlives the group, it joins gloo's threads while it holds the GIL, and can hang
    if dist.is_initialized():
        dist.destroy_process_group()
