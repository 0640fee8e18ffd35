"""The samplers and trl's GRPO for rl.py. Run under torchrun: rl_peers.py ENTRY JOB_FILE RESULT_FILE."""

import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import launcher
from launcher.rollouts.builtin_rewards import regex
from launcher.tracking.performance import peak_memory

Job = dict[str, Any]


def our_sampler(job: Job) -> Callable[[list[Any], int], int]:
    samples = job["group_size"]
    model = launcher.load(
        job["model"], [f"run.device={job['device']}", f"eval.batch={job['prompts'] * samples}"]
    )

    def sample(chats: list[Any], max_tokens: int) -> int:
        groups = model.sample(chats, samples=samples, max_tokens=max_tokens, temperature=1)
        return sum(len(completion.token_ids) for group in groups for completion in group)

    return sample


def transformers_sampler(job: Job) -> Callable[[list[Any], int], int]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)  # as `load` computes
    model.to(job["device"])

    def sample(chats: list[Any], max_tokens: int) -> int:
        inputs: Any = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": job["group_size"]}
        written = model.generate(**inputs.to(model.device), max_new_tokens=max_tokens, **options)
        is_stop = written[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return int((is_stop.cumsum(1) - is_stop.long() == 0).sum())

    return sample


def tokens_per_second(sample: Callable[[list[Any], int], int], job: Job, rows: list[Job]) -> float:
    """Time one step's prompts, their first pass included."""
    chats = [row["prompt"] for row in rows[: job["prompts"]]]
    sample([[{"role": "user", "content": "Hello"}]], 2)
    began = time.perf_counter()
    return sample(chats, job["max_tokens"]) / (time.perf_counter() - began)


def trl_steps_per_hour(job: Job, rows: list[Job], folder: Path) -> float:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    marks = []

    class Clock(TrainerCallback):
        def mark(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        on_train_begin = on_step_end = mark

    def reward(completions: list[Any], **columns: Any) -> Any:
        return regex(completions, "Python")

    args = trl.GRPOConfig(
        str(folder / "trl"),
        max_steps=job["steps"],
        num_generations=job["group_size"],
        max_completion_length=job["max_tokens"],
        per_device_train_batch_size=job["trl_micro_batch"],
        gradient_accumulation_steps=job["prompts"]
        * job["group_size"]
        // job["trl_micro_batch"]
        // job["ranks"],
        gradient_checkpointing=False,  # on by default, and a second forward pass that ours does not make
        model_init_kwargs={"dtype": "float32"},
        optim="adamw_torch_fused",
        bf16=job["precision"] == "bf16",
        use_cpu=job["device"] == "cpu",
        ddp_backend="gloo" if job["device"] == "cpu" else "nccl",
        dataloader_pin_memory=job["device"] == "cuda",
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trl.GRPOTrainer(job["model"], reward, args, Dataset.from_list(rows), callbacks=[Clock()]).train()
    timed = marks[job["warmup"] :]
    return 3600 * (len(timed) - 1) / (timed[-1] - timed[0])


def main(entry: str, job_file: str, result_file: str) -> None:
    job, folder, is_first = (
        json.loads(Path(job_file).read_text()),
        Path(job_file).parent,
        os.environ["RANK"] == "0",
    )
    rows = list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines()))
    if entry == "trl_grpo":
        rate = trl_steps_per_hour(job, rows, folder)
    elif is_first:  # a sampler is timed on one device
        rate = tokens_per_second((our_sampler if entry == "sample" else transformers_sampler)(job), job, rows)
    if is_first:
        Path(result_file).write_text(json.dumps([rate, peak_memory(torch.device(job["device"]))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
    gc.collect()  # if DDP outlives the group, it joins gloo's threads while it holds the GIL, and can hang
    if dist.is_initialized():
        dist.destroy_process_group()
