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

from launcher.kernels.matmul import matmul_dtype
from launcher.parallel.precision import DTYPES
from launcher.tracking.performance import measure_flops, peak_memory

Job = dict[str, Any]


def build_model(job: Job) -> Any:
    """transformers' Llama, or its Mixtral for a mixture of experts."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    options = {"attn_implementation": "sdpa"}
    if "num_local_experts" not in job["model"]:
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model("llama", **job["model"], use_cache=False), **options
        )
    config = AutoConfig.for_model("mixtral", **job["model"], use_cache=False, output_router_logits=True)
    return AutoModelForCausalLM.from_config(config, experts_implementation=job["experts"], **options)


def _rows(job: Job) -> torch.Tensor:
    return torch.tensor(
        [json.loads(line)["input_ids"] for line in Path(job["rows"]).read_text().splitlines()]
    )


def fsdp_loop(job: Job, device: torch.device) -> list[float]:
    """Sharded block by block, with fused AdamW, and one gradient reduction a step."""
    model, ranks = build_model(job), dist.get_world_size()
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
    return _train(model, job, device)


def transformers_ep(job: Job, device: torch.device) -> list[float]:
    """The same loop, over the FSDP2 and the expert parallelism that `from_pretrained` applies."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    folder, ranks = Path(job["rows"]).with_name("mixture"), dist.get_world_size()
    spread = DistributedConfig(
        fsdp_size=ranks, ep_size=ranks, fsdp_mixed_precision=job["precision"] != "fp32"
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, distributed_config=spread, experts_implementation="grouped_mm"
    )
    return _train(model.train(), job, device)


def _train(model: Any, job: Job, device: torch.device) -> list[float]:
    # A fused step and a norm each take the parameters of one mesh, and spread experts have their own.
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], job["lr"], fused=True)
    times, ranks = [time.perf_counter()], dist.get_world_size()
    for batch in _rows(job).split(job["global_batch"]):
        micro_batches = batch.chunk(ranks)[dist.get_rank()].to(device).split(job["micro_batch"])
        for tokens in micro_batches:
            model.set_requires_gradient_sync(tokens is micro_batches[-1])
            loss = model(input_ids=tokens, labels=tokens).loss / len(micro_batches)
            loss.backward()
        for group in by_mesh.values():
            torch.nn.utils.clip_grad_norm_(group, 1.0)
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
    Trainer(build_model(job), arguments, train_dataset=rows, callbacks=[Clock()]).train()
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
    job["experts"] = "eager" if name == "fsdp_loop_eager" else "grouped_mm"
    device = torch.device("cpu")
    if job["device"] == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    peers = {peer.__name__: peer for peer in (fsdp_loop, transformers_ep, trainer_ddp, limit)}
    times = peers[name.removesuffix("_compiled").removesuffix("_eager")](job, device)
    memory = torch.tensor(peak_memory(device), device=device)
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        seconds = [after - before for before, after in pairwise(times)]
        Path(result_file).write_text(json.dumps({"seconds": seconds, "peak_memory_bytes": memory.item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
