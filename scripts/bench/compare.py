"""Time the real command beside its peers, in turn, on the same model shape, rows, precision and ranks."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.config.hydra.compose import load_config
from launcher.config.schema import Config
from launcher.modeling.llama.spec import decoder_spec, shape_from
from launcher.storage.rundir import RunDirectory, read_records
from scripts.bench import frozen, rl, tuning
from scripts.bench.peers import build_model
from scripts.bench.shares import profiled, show_shares, step_shares

OURS = {
    "meshlaunch": ["train.compile=false"],
    "compiled": ["train.compile=true"],
    "recompute": ["recompute=full", "train.compile=false"],
    "ep": ["mesh=fsdp_ep", "train.compile=false"],
}
COMPILED_PEERS = ("fsdp_loop_compiled", "trainer_ddp_compiled")
DENSE = ("meshlaunch", "compiled", "recompute", "fsdp_loop", "trainer_ddp", *COMPILED_PEERS, "limit")
MIXTURE = ("meshlaunch", "ep", "fsdp_loop", "fsdp_loop_eager", "transformers_ep", "limit")
SUITES = {"--tuning": tuning, "--rl": rl, "--frozen": frozen}
SHAPES = {
    "cpu": ["model=small", "train.seq_len=1024", "train.micro_batch=1", "precision=fp32"],
    "cuda": ["model=llama3_1b", "train.seq_len=4096", "train.micro_batch=2", "precision=bf16"],
}


class Benchmark:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.overrides = [
            *SHAPES[args.device],
            f"train.global_batch={args.ranks * (2 if args.device == 'cpu' else 8)}",
            *(
                f"train.steps={args.warmup + args.steps}",
                "optim.lr=1e-4",
                "log.every=1",
                "checkpointing=none",
            ),
            *("data=files", f"data.path={folder}/rows.jsonl", f"data.cache_dir={folder}/cache"),
            *("data.packing=none", "data.eval_fraction=0", f"run.device={args.device}", *args.overrides),
        ]
        (folder / "rows.jsonl").touch()
        self.job = self._describe(load_config(self.overrides))
        (folder / "job.json").write_text(json.dumps(self.job))

        size = (self.job["steps"] * self.job["global_batch"], self.job["seq_len"])
        rows = np.random.default_rng(0).integers(1, self.job["model"]["vocab_size"], size)
        (folder / "rows.jsonl").write_text(
            "".join(json.dumps({"input_ids": r}) + "\n" for r in rows.tolist())
        )

    def measure(self, name: str) -> tuple[float, int]:
        """Tokens a second after the warm-up, and the peak memory of the fullest rank."""
        tokens = self.job["global_batch"] * self.job["seq_len"]
        if name in OURS:
            run = RunDirectory(self.folder / "run")
            self.torchrun("-m", "launcher", *self.overrides, *OURS[name], f"run.dir={run.path}")
            rows = read_records(run.metrics_file)
            seconds, memory = [tokens / row["tokens_per_s"] for row in rows], rows[-1]["peak_memory_bytes"]
            shutil.rmtree(run.path)
        else:
            result, saved = self.folder / "result.json", self.folder / "mixture"
            if name == "transformers_ep" and not saved.exists():  # here, so that no rank's memory counts it
                build_model(self.job | {"experts": "eager"}).save_pretrained(saved)
            self.torchrun(Path(__file__).with_name("peers.py"), name, self.folder / "job.json", result)
            seconds, memory = json.loads(result.read_text()).values()
        return tokens / statistics.mean(seconds[self.args.warmup :]), memory

    def add_shares(self, table: dict[str, dict[str, Any]], overrides: dict[str, list[str]]) -> None:
        """Profile one step of each of our entries, print where its time goes, and add that to `table`."""
        if self.args.device != "cpu" or not overrides:  # scripts/gpu-check profiles on a GPU
            return
        run = self.folder / "run"
        for name, own in overrides.items():
            step = min(3, self.job["steps"])
            self.torchrun("-m", "launcher", *own, *profiled(step), f"run.dir={run}")
            table[name]["shares"] = step_shares(run)
            shutil.rmtree(run)
        show_shares({name: table[name]["shares"] for name in overrides})

    def torchrun(self, *words: object) -> None:
        ranks = self.args.ranks
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        environment = {**os.environ, "OMP_NUM_THREADS": str(self.args.threads)}
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that it builds
        done = subprocess.run(
            [*command, *map(str, words)], env=environment, capture_output=True, timeout=3600
        )
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode()[-4000:])

    def _describe(self, config: Config) -> dict[str, Any]:
        shape, train = shape_from(config.model, config.model.vocab_size or 256), config.train
        model = {
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.dim,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "intermediate_size": shape.ffn_dim,
            "tie_word_embeddings": shape.tie_embeddings,
            "max_position_embeddings": train.seq_len,
        }
        if shape.experts:
            model |= {"num_local_experts": shape.experts, "num_experts_per_tok": shape.active_experts}
        return {
            **{key: getattr(train, key) for key in ("steps", "seq_len", "global_batch", "micro_batch")},
            "model": model,
            "flops_per_token": decoder_spec(shape, 0).flops_per_token(train.seq_len),
            "precision": config.precision.param_dtype,
            "lr": config.optim.lr,
            "device": self.args.device,
            "rows": str(self.folder / "rows.jsonl"),
        }


def summarise(runs: dict[str, list[tuple[float, int]]]) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for name, pairs in runs.items():
        rates, memories = zip(*pairs, strict=True)
        table[name] = {"tokens_per_s": statistics.median(rates), "runs": rates}
        if name != "limit":
            table[name]["peak_memory_bytes"] = statistics.median(memories)
    for name, row in table.items():
        suffix = "_compiled" if name.endswith("compiled") else ""  # like is compared with like
        loop, trainer = table.get(f"fsdp_loop{suffix}"), table.get(f"trainer_ddp{suffix}")
        for key, peer in {"fsdp_loop": loop, "trainer_ddp": trainer, "limit": table.get("limit")}.items():
            if peer:
                row[f"over_{key}"] = row["tokens_per_s"] / peer["tokens_per_s"]
        if loop and name != "limit":
            row["memory_over_fsdp_loop"] = row["peak_memory_bytes"] / loop["peak_memory_bytes"]
    return table


def show(table: dict[str, dict[str, Any]]) -> None:
    print("| | tokens/s | spread | × FSDP2 loop | × Trainer | of the limit | peak MiB | × FSDP2 loop |")
    print("|---" * 8 + "|")
    for name, row in table.items():
        row = {**row, "mib": row.get("peak_memory_bytes", 0) / 2**20}
        forms = {"over_fsdp_loop": ".2f", "over_trainer_ddp": ".2f", "over_limit": ".0%", "mib": ",.0f"}
        forms["memory_over_fsdp_loop"] = ".2f"
        cells = [format(row[key], form) if row.get(key) else "" for key, form in forms.items()]
        spread = f"{min(row['runs']):,.0f}–{max(row['runs']):,.0f}"
        print(f"| {name} | {row['tokens_per_s']:,.0f} | {spread} | {' | '.join(cells)} |")


def compare(benchmark: Benchmark, names: list[str]) -> dict[str, dict[str, Any]]:
    """Prints the table, and returns it."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    for turn in range(benchmark.args.rounds):
        for name, pairs in runs.items():
            pairs.append(benchmark.measure(name))
            print(f"round {turn + 1}: {name} {pairs[-1][0]:,.0f} tokens/s", file=sys.stderr, flush=True)
    table = summarise(runs)
    show(table)
    ours = [name for name in names if name in OURS and name != "recompute"]
    benchmark.add_shares(table, {name: [*benchmark.overrides, *OURS[name]] for name in ours})
    return table


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "overrides", nargs="*", help="the shape, as for training: model=..., train.seq_len=..."
    )
    parser.add_argument("--device", choices=SHAPES, default="cuda" if gpus else "cpu")
    parser.add_argument("--ranks", type=int, default=gpus or 2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", type=int, default=2, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=10 if gpus else 4, help="steps that are timed")
    parser.add_argument("--only", help=f"default: {','.join(DENSE)}; for a mixture, {','.join(MIXTURE)}")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--counts", action="store_true", help="time nothing, and count on simulated GPUs")
    for flag, module in SUITES.items():
        entries = ", ".join(module.ENTRIES)
        parser.add_argument(
            flag, dest="suite", action="store_const", const=module, help=f"time {entries} instead"
        )
    args = parser.parse_args()
    if args.counts:
        simulator = Path(__file__).parents[1] / "simulated-gpu"
        os.execv(simulator, [simulator, sys.executable, "-m", "scripts.bench.counts"])

    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        known: tuple[str, ...] = MIXTURE if "num_local_experts" in benchmark.job["model"] else DENSE
        allowed = {*OURS, *known}
        suite = args.suite
        if suite:
            known, allowed = suite.ENTRIES, set(suite.ENTRIES)
        names = (args.only or ",".join(known)).split(",")
        if unknown := set(names) - allowed:
            parser.error(f"--only takes {', '.join(known)} for this model, not {min(unknown)}")
        table = (suite.compare if suite else compare)(benchmark, names)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else platform.machine()
    setting = {**benchmark.job, "ranks": args.ranks, "hardware": hardware, "torch": torch.__version__}
    del setting["rows"]
    args.json.write_text(json.dumps({"setting": setting, "results": table}, indent=2) + "\n")


if __name__ == "__main__":
    main()
