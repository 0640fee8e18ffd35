"""What meshlaunch is compared with. Run under torchrun: peers.py NAME JOB_FILE RESULT_FILE."""

import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from launcher.parallel.precision import DTYPES, matmul_dtype
from launcher.tracking.meters import peak_memory
from launcher.tracking.peaks import measure_flops

Job = dict[str, Any]


def _model(job: Job) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**job["model"], use_cache=False, attn_implementation="sdpa"))


def _rows(job: Job) -> torch.Tensor:
    return torch.tensor(
        [json.loads(line)["input_ids"] for line in Path(job["rows"]).read_text().splitlines()]
    )


def fsdp_loop(job: Job, device: torch.device) -> list[float]:
    """Sharded block by block, with fused AdamW, and one gradient reduction a step."""
    model, ranks = _model(job), dist.get_world_size()
    options = {
        "mesh": init_device_mesh(device.type, (ranks,)),
        "mp_policy": MixedPrecisionPolicy(DTYPES[job["precision"]], torch.float32),
    }
    if job["compile"]:  # what meshlaunch compiles: each block, and the loss
        model.loss_function = torch.compile(model.loss_function)
        for block in model.model.layers:
            block.compile(dynamic=False)
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    optimizer = torch.optim.AdamW(model.parameters(), job["lr"], fused=True)
    times = [time.perf_counter()]
    for batch in _rows(job).split(job["global_batch"]):
        micro_batches = batch.chunk(ranks)[dist.get_rank()].to(device).split(job["micro_batch"])
        for tokens in micro_batches:
            model.set_requires_gradient_sync(tokens is micro_batches[-1])
            loss = model(input_ids=tokens, labels=tokens).loss / len(micro_batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter())
    return times


def trainer_ddp(job: Job, device: torch.device) -> list[float]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    times = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_log(self, *args: Any, logs: Job, **kwargs: Any) -> None:  # after the loss has been read
            if "loss" in logs:
                times.append(time.perf_counter())

    arguments = TrainingArguments(
        tempfile.mkdtemp(dir=Path(job["rows"]).parent),
        num_train_epochs=1,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["global_batch"] // job["micro_batch"] // dist.get_world_size(),
        learning_rate=job["lr"],
        optim="adamw_torch_fused",
        bf16=job["precision"] == "bf16",
        use_cpu=device.type == "cpu",
        ddp_backend="gloo" if device.type == "cpu" else "nccl",
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=device.type == "cuda",
        torch_compile=job["compile"],
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in _rows(job)]
    Trainer(_model(job), arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return times


def limit(job: Job, device: torch.device) -> list[float]:
    """The clock of a trainer that did nothing but matrix products, with all ranks multiplying at once."""
    dist.barrier()
    side, dtype = 8192 if device.type == "cuda" else 1024, matmul_dtype(DTYPES[job["precision"]], device)
    rate = measure_flops(device, dtype, repeats=50, side=side)
    total = torch.tensor(rate, device=device)
    dist.all_reduce(total)
    seconds = job["flops_per_token"] * job["global_batch"] * job["seq_len"] / total.item()
    return [step * seconds for step in range(job["steps"] + 1)]


def main(name: str, job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_text()) | {"compile": name.endswith("_compiled")}
    device = torch.device("cpu")
    if job["device"] == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    times = {"fsdp_loop": fsdp_loop, "trainer_ddp": trainer_ddp, "limit": limit}[
        name.removesuffix("_compiled")
    ](job, device)
    memory = torch.tensor(peak_memory(device), device=device)
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        seconds = [after - before for before, after in pairwise(times)]
        Path(result_file).write_text(json.dumps({"seconds": seconds, "peak_memory_bytes": memory.item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
