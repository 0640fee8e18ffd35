"""Time SFT and DPO beside trl's trainers, on the same saved model and the same examples of many lengths."""

import json
import random
import shutil
import statistics
import string
import sys
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.tokenize.tokenizer import ByteTokenizer
from launcher.storage.rundir import RunDirectory, read_records
from scripts.bench.peers import build_model

if TYPE_CHECKING:
    from scripts.bench.compare import Benchmark

ENTRIES = ("sft", "trl_sft", "dpo", "trl_dpo")

_PAIRS_IN_A_ROW = 2  # on average


class Tuning:
    """Rates count the tokens of prompts and answers, and no padding."""

    def __init__(self, benchmark: "Benchmark") -> None:
        self.benchmark, self.folder, self.warmup = benchmark, benchmark.folder, max(1, benchmark.args.warmup)
        job = benchmark.job | {"ranks": benchmark.args.ranks, "pairs_in_a_row": _PAIRS_IN_A_ROW}
        job["model"] = job["model"] | {
            "vocab_size": max(job["model"]["vocab_size"], ByteTokenizer().vocab_size)
        }
        (self.folder / "job.json").write_text(json.dumps(job))
        build_model(job | {"experts": "grouped_mm"}).save_pretrained(self.folder / "model")
        ByteTokenizer().save_pretrained(self.folder / "model")

        rng, mean = random.Random(0), job["seq_len"] // (4 * _PAIRS_IN_A_ROW)  # a pair is four texts

        def text() -> str:
            return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(mean // 4, mean * 7 // 4)))

        count = 4 * _PAIRS_IN_A_ROW * job["steps"] * job["global_batch"]
        fields = {"sft": ("prompt", "completion"), "dpo": ("prompt", "chosen", "rejected")}
        for task, names in fields.items():
            rows = ({name: text() for name in names} for _ in range(count))
            (self.folder / f"{task}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def measure(self, name: str) -> float:
        """Tokens a second after the warm-up."""
        if name.startswith("trl_"):
            return self._trl(name.removeprefix("trl_"))
        return self._ours(name)

    def overrides(self, task: str) -> list[str]:
        shape = [one for one in self.benchmark.overrides if not one.startswith(("model=", "model."))]
        inputs = [f"model.path={self.folder}/model", f"data.path={self.folder}/{task}.jsonl"]
        return [
            *shape,
            f"recipe={task}",
            *inputs,
            "data.packing=fit",
            "data.chat=false",
            "train.compile=false",
        ]

    def _ours(self, task: str) -> float:
        run = RunDirectory(self.folder / "run")
        self.benchmark.torchrun("-m", "launcher", *self.overrides(task), f"run.dir={run.path}")
        rows = [row for row in read_records(run.metrics_file) if "tokens_per_s" in row][self.warmup - 1 :]
        shutil.rmtree(run.path)
        tokens = [after["tokens"] - before["tokens"] for before, after in pairwise(rows)]
        return sum(tokens) / sum(n / row["tokens_per_s"] for n, row in zip(tokens, rows[1:], strict=True))

    def _trl(self, task: str) -> float:
        result = self.folder / "result.json"
        self.benchmark.torchrun(
            Path(__file__).with_name("trl_peers.py"), task, self.folder / "job.json", result
        )
        (began, before), *_, (ended, after) = json.loads(result.read_text())[self.warmup - 1 :]
        return (after - before) / (ended - began)


def compare(benchmark: "Benchmark", names: list[str]) -> dict[str, dict[str, Any]]:
    """Prints the table, and returns it."""
    tuning = Tuning(benchmark)
    runs: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(benchmark.args.rounds):
        for name, rates in runs.items():
            rates.append(tuning.measure(name))
            print(f"round {turn + 1}: {name} {rates[-1]:,.0f} tokens/s", file=sys.stderr, flush=True)
    table: dict[str, dict[str, Any]] = {
        name: {"tokens_per_s": statistics.median(rates), "runs": rates} for name, rates in runs.items()
    }
    print("| | tokens/s | spread | × trl |\n|---|---|---|---|")
    for name, row in table.items():
        ratio = ""
        if peer := table.get(f"trl_{name}"):
            row["over_trl"] = row["tokens_per_s"] / peer["tokens_per_s"]
            ratio = f"{row['over_trl']:.2f}"
        spread = f"{min(row['runs']):,.0f}–{max(row['runs']):,.0f}"
        print(f"| {name} | {row['tokens_per_s']:,.0f} | {spread} | {ratio} |")
    benchmark.add_shares(
        table, {name: tuning.overrides(name) for name in names if not name.startswith("trl_")}
    )
    return table
