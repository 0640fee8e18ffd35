"""Time distillation beside trl's GKDTrainer, and QLoRA beside peft with bitsandbytes, on published models."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.storage.rundir import RunDirectory, read_records
from scripts.bench.rounds import compare_with_peers

if TYPE_CHECKING:
    from scripts.bench.compare import Benchmark

ENTRIES = ("distill", "trl_gkd", "qlora", "peft_qlora")
_PEERS = {"distill": "trl_gkd", "qlora": "peft_qlora"}
_JOB = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "seq_len": 1024,
    "accumulation": 2,
    "chats_in_a_sequence": 3,  # on average. It is the micro-batch of a peer that cannot pack
    "lora_rank": 16,
}
_RECIPES = {"distill": "recipe=distill teacher.path={teacher}", "qlora": "recipe=qlora lora.rank={lora_rank}"}


class FrozenWeights:
    def __init__(self, benchmark: "Benchmark") -> None:
        self.benchmark, self.folder, self.warmup = benchmark, benchmark.folder, benchmark.args.warmup
        kept = {key: benchmark.job[key] for key in ("steps", "precision", "device", "rows")}
        self.job = benchmark.job = kept | _JOB | {"ranks": benchmark.args.ranks, "warmup": self.warmup}
        (self.folder / "job.json").write_text(json.dumps(self.job))
        words, generator = " ".join(topics.values()).split(), np.random.default_rng(0)
        with (self.folder / "chats.jsonl").open("w") as file:
            for _ in range(8 * self.job["steps"] * self.job["ranks"]):
                start, asked, answered = generator.integers((0, 10, 40), (len(words) - 400, 100, 240))
                texts = words[start : start + asked], words[start + asked : start + asked + answered]
                roles = zip(("user", "assistant"), texts, strict=True)
                messages = [{"role": role, "content": " ".join(text)} for role, text in roles]
                print(json.dumps({"messages": messages}), file=file)

    def measure(self, name: str) -> tuple[float, int]:
        """Return the tokens a second after the warm-up, padding left out, and the peak memory."""
        job, result, run = self.job, self.folder / "result.json", RunDirectory(self.folder / "run")
        if name not in _RECIPES:
            self.benchmark.torchrun(
                Path(__file__).with_name("frozen_peers.py"), name, self.folder / "job.json", result
            )
            rate, memory = json.loads(result.read_text())
            return rate, memory
        words = (
            f"{_RECIPES[name].format(**job)} model.path={job['model']} data.path={self.folder}/chats.jsonl "
            f"data.eval_fraction=0 data.cache_dir={self.folder}/cache checkpointing=none run.dir={run.path} "
            f"train.global_batch={job['ranks'] * job['accumulation']} train.micro_batch=1 recompute=none "
            f"train.steps={job['steps']} train.seq_len={job['seq_len']} log.every=1 "
            f"precision={job['precision']} run.device={job['device']}"
        )
        self.benchmark.torchrun("-m", "launcher", *words.split())
        rows = read_records(run.metrics_file)
        shutil.rmtree(run.path)
        tokens = np.diff([0, *(row["tokens"] for row in rows)])[self.warmup :]
        seconds = tokens / [row["tokens_per_s"] for row in rows[self.warmup :]]
        return float(tokens.sum() / seconds.sum()), rows[-1]["peak_memory_bytes"]


def compare(benchmark: "Benchmark", names: list[str]) -> dict[str, dict[str, Any]]:
    units = dict.fromkeys(names, "tokens/s")
    return compare_with_peers(FrozenWeights(benchmark).measure, units, _PEERS, benchmark.args.rounds)
