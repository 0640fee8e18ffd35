"""Seeded random runs on GPUs, each stopped, resumed on another mesh and exported, beside one CPU process.

python -m tests.gpu.combinations FIRST LAST tries the seeds in that range.
"""

import json
import os
import random
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

import launcher
from launcher.common.errors import UsageError
from launcher.train.run import run
from tests.models.zoo import save_model
from tests.ranks import on_ranks
from tests.support import ROOT, training_rows
from tests.train.runs import attempt

RANKS = (1, 2, 3, 4, 2, 6, 2, 4)  # by the seed's remainder
ARCHITECTURES = ("llama", "mistral", "gemma2", "gpt2", "gpt_neox", "mixtral", "deepseek_v3")
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2, "fp8": 1e-1}  # of the loss and the gradient's norm
STEPS = 3


@dataclass(frozen=True)
class Combination:
    seed: int
    what: str  # decides the result
    precision: str
    where: tuple[str, str]  # before and after the resume
    gpu: str

    @property
    def ranks(self):
        return RANKS[self.seed % len(RANKS)]


def draw(seed, folder):
    rng = random.Random(seed)
    pick = rng.choice
    precision = pick(["fp32", "fp32", "bf16", "fp16", "fp8", "fp8"])
    model = pick([_decoder, _decoder, _decoder, _published, _published, _custom])(rng, folder)
    what = (
        f"seed={seed} {model} optim={pick(['adamw', 'muon'])} data.packing={pick(['fit', 'concat', 'none'])} "
        f"train.seq_len={pick([9, 24, 33, 50])} train.global_batch={pick([1, 3, 4, 7])} "
        f"train.clip={pick([0, 0.3, 100])} {pick(['lora.rank=3', *[''] * 7])}"
    )
    gpus = {"fp8": ["H100", "L4"], "bf16": ["H100", "L4", "A100"]}.get(precision, ["H100", "A100", "V100"])
    dimensions = ["replicate", "shard", "shard", "cp", "cp"]
    # What is likely to be refused is drawn less often.
    if rng.random() < 0.1 or not (precision == "fp8" or "lora" in what or "custom" in what):
        dimensions += ["tp", "pp", "pp"] if "model.layers" in model else ["tp"]
    elif "model.layers" in model and "lora" not in what:
        dimensions += ["pp", "pp"]
    where = tuple(_placement(rng, RANKS[seed % len(RANKS)], dimensions) for _ in range(2))
    return Combination(seed, what, precision, where, pick(gpus))


def _decoder(rng, folder):
    pick = rng.choice
    heads, kv_heads, head_dim = pick([(4, 2, 16), (6, 6, 8), (6, 2, 6), (3, 1, 16), (12, 6, 8)])
    return (
        f"model.dim={pick([32, 48, 40])} model.layers={pick([2, 3, 6])} model.ffn_dim={pick([48, 96, 66])} "
        f"model.heads={heads} model.kv_heads={kv_heads} model.head_dim={head_dim} "
        f"model.vocab_size={pick([258, 259, 1500])} model.tie_embeddings={pick([True, False])} "
        f"model.qkv_bias={pick([True, False])} model.qk_norm={pick([True, False])}"
    )


def _published(rng, folder):
    path = folder / rng.choice(ARCHITECTURES)
    if not path.exists():
        save_model(path, path.name)
    return f"model=hf model.path={path}"


def _custom(rng, folder):
    arguments = f"{{dim:{rng.choice([32, 48])},layers:2,heads:{rng.choice([2, 4])},context:64}}"
    return f"model=custom model.target={ROOT}/docs/examples/my_model.py:MyModel model.args={arguments}"


def _placement(rng, ranks, dimensions):
    pick, degrees = rng.choice, dict.fromkeys(("replicate", "shard", "cp", "tp", "pp"), 1)
    for factor in {1: (), 2: (2,), 3: (3,), 4: (2, 2), 6: (2, 3)}[ranks]:
        degrees[pick(dimensions)] *= factor
    options = {
        **{f"mesh.{name}": degree for name, degree in degrees.items()},
        "mesh.cp_method": pick(["ring", "ring", "ulysses"]),
        "mesh.pp_schedule": pick(["1f1b", "1f1b", "interleaved"]),
        "offload": pick(["none", "none", "cpu", "activations", "all"]),
        "recompute": pick(["none", "selective", "full"]),
        "checkpointing": pick(["async", "sync"]),
        "train.micro_batch": pick([1, 2, "null"]),
        "train.compile": pick(["auto", *["false"] * 9]),
        "fsdp.wrap": pick(["block", "block", "root", "size"]),
        "fsdp.wrap_min_params": 1000,
        "fsdp.shard_dim": pick(["first", "first", "largest"]),
        "fsdp.reshard_after_forward": pick(["auto", "true", "false", 2 if ranks == 4 else "true"]),
        "fsdp.accumulate": pick(["whole", "sharded"]),
    }
    return " ".join(f"{key}={value}" for key, value in options.items())


def _train(folder, case, name, words):
    data = f"data=files data.path={folder}/rows.jsonl data.eval_fraction=0.1 data.cache_dir={folder}/cache"
    course = f"train.steps={STEPS} log.every=1 schedule.warmup=0 optim.lr=1e-3 optim.eps=1e-3"
    line = f"{data} {course} {case.what} {words} run.dir={folder}/{case.seed}/{name}"
    torch.compiler.reset()
    return attempt(lambda: run(launcher.load_config(line.split()))).value


def _export(folder, case, name):
    run_dir = folder / str(case.seed) / name
    launcher.export(run_dir, run_dir / "export", ["run.trust_code=true"])


def _on_gpus(world, folder, cases):
    """For each case, the refusal that came before its first step or its resume, if one did."""
    from launcher.kernels.attention.choice import for_gpu

    refusals = {}
    for case in cases:
        os.environ["SIMULATED_GPU"] = case.gpu
        for_gpu.cache_clear()
        first, second = (f"precision={case.precision} {where} run.device=cuda" for where in case.where)
        try:
            outcome = _train(folder, case, "gpu", f"{first} train.stop_at=2")
            if isinstance(outcome, UsageError):
                refusals[case.seed] = str(outcome)
                continue
            assert outcome.status == "stopped", outcome
            if isinstance(outcome := _train(folder, case, "gpu", second), UsageError):
                outcome = _train(folder, case, "gpu", first)
            assert outcome.status == "completed", outcome
        except Exception as error:
            raise AssertionError(f"in {case}") from error
    return refusals


def _on_one_cpu(world, folder, cases):
    for case in cases:
        assert _train(folder, case, "cpu", "precision=fp32 run.device=cpu").status == "completed", case
        for name in ("cpu", "gpu"):
            _export(folder, case, name)


def _exported(run_dir):
    return {name: x for file in run_dir.glob("export/*.safetensors") for name, x in load_file(file).items()}


def _compare(folder, case):
    runs = [folder / str(case.seed) / name for name in ("gpu", "cpu")]
    tolerance = TOLERANCES[case.precision]
    if "mixtral" in case.what or "deepseek" in case.what:  # where rounding can send a token to another expert
        tolerance *= 1 if case.precision == "fp32" else 3
    for found, expected in zip(*map(training_rows, runs), strict=True):
        assert found["batch_id"] == expected["batch_id"], case
        if found.get("skipped"):  # fp16 is finding its scale, and the runs part here
            assert case.precision == "fp16", case
            return
        for key in ("loss", "grad_norm"):
            assert abs(found[key] - expected[key]) <= tolerance * expected[key], (case, found, expected)
    found, expected = (json.loads((run_dir / "result.json").read_text())["eval_loss"] for run_dir in runs)
    assert abs(found - expected) <= tolerance * expected, (case, found, expected)
    found, expected = map(_exported, runs)
    assert expected, case
    # A step moves a weight by about the learning rate.
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance / 10, msg=lambda text: f"{case}: {text}"
    )


def check(seeds, folder):
    return check_cases([draw(seed, folder) for seed in seeds], folder)


def check_cases(cases, folder):
    """Raises unless each run is that of one process or is refused. Returns the refusals, by seed."""
    rng, words = random.Random(0), ["mesh", "rank", "shard", "ring", "step", "loss"]
    texts = (" ".join(rng.choices(words, k=rng.randint(1, 14))) for _ in range(60))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    refusals = {}
    for ranks in sorted({case.ranks for case in cases}):
        refusals |= on_ranks(ranks, _on_gpus, folder, [c for c in cases if c.ranks == ranks], device="cuda")[
            0
        ]
    trained = [case for case in cases if case.seed not in refusals]
    on_ranks(1, _on_one_cpu, folder, trained, device="cpu")
    for case in trained:
        _compare(folder, case)
    return refusals


def main(first, last):
    failed = []
    for seed in range(first, last + 1):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(seed, check([seed], Path(folder)).get(seed, "equals one process"), flush=True)
            except Exception:
                failed.append(seed)
                print(seed, "FAILED", traceback.format_exc(), flush=True)
    return f"These seeds failed: {failed}" if failed else 0


if __name__ == "__main__":
    from tests.gpu import combinations  # under this name, the ranks can import its functions

    sys.exit(combinations.main(*map(int, sys.argv[1:])))
