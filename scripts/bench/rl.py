"""Time sampling beside transformers' generate, and GRPO beside trl's GRPOTrainer, on a published model."""

import json
import shutil
import statistics
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

from launcher.storage.rundir import RunDirectory, read_records
from scripts.bench.rounds import compare_with_peers

if TYPE_CHECKING:
    from scripts.bench.compare import Benchmark

ENTRIES = ("sample", "generate", "grpo", "trl_grpo")
_PEERS = {"sample": "generate", "grpo": "trl_grpo"}
_JOB = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompts": 4,  # in a step
    "group_size": 8,
    "max_tokens": 96,
    "seq_len": 2048,
    "trl_micro_batch": 4,  # samples, which have about as many tokens as our micro-batch
}
_PROMPT_WORDS = 250  # about 400 tokens


class OnlineRl:
    def __init__(self, benchmark: "Benchmark") -> None:
        self.benchmark, self.folder, self.warmup = benchmark, benchmark.folder, benchmark.args.warmup
        kept = {key: benchmark.job[key] for key in ("steps", "precision", "device", "rows")}
        self.job = benchmark.job = kept | _JOB | {"ranks": benchmark.args.ranks, "warmup": self.warmup}
        (self.folder / "job.json").write_text(json.dumps(self.job))
        passages = [" ".join(text.split()[:_PROMPT_WORDS]) for text in topics.values() if len(text) > 3000]
        with (self.folder / "prompts.jsonl").open("w") as file:
            for passage in dict.fromkeys(passages):
                question = {"role": "user", "content": f"{passage}\n\nExplain this to a beginner."}
                print(json.dumps({"prompt": [question]}), file=file)

    def measure(self, name: str) -> tuple[float, int]:
        """Sampled tokens a second or steps an hour, after the warm-up, and the peak memory."""
        if name == "grpo":
            return self._our_grpo()
        result = self.folder / "result.json"
        self.benchmark.torchrun(
            Path(__file__).with_name("rl_peers.py"), name, self.folder / "job.json", result
        )
        rate, memory = json.loads(result.read_text())
        return rate, memory

    def _our_grpo(self) -> tuple[float, int]:
        job, run = self.job, RunDirectory(self.folder / "run")
        words = (
            f"recipe=grpo model.path={job['model']} data.path={self.folder}/prompts.jsonl data.shuffle=false "
            f"data.eval_fraction=0 data.cache_dir={self.folder}/cache checkpointing=none run.dir={run.path} "
            "objective.rewards=[{target:regex,args:{pattern:Python}}] "
            f"objective.group_size={job['group_size']} rollout.max_tokens={job['max_tokens']} "
            f"train.global_batch={job['prompts']} train.steps={job['steps']} train.seq_len={job['seq_len']} "
            f"precision={job['precision']} run.device={job['device']}"
        )
        self.benchmark.torchrun("-m", "launcher", *words.split())
        rows = read_records(run.metrics_file)
        shutil.rmtree(run.path)
        tokens = [after - before for before, after in pairwise([0, *(row["tokens"] for row in rows)])]
        seconds = [count / row["tokens_per_s"] for count, row in zip(tokens, rows, strict=True)]
        return 3600 / statistics.mean(seconds[self.warmup :]), rows[-1]["peak_memory_bytes"]


def compare(benchmark: "Benchmark", names: list[str]) -> dict[str, dict[str, Any]]:
    units = {name: "steps/hour" if name.endswith("grpo") else "tokens/s" for name in names}
    return compare_with_peers(OnlineRl(benchmark).measure, units, _PEERS, benchmark.args.rounds)
