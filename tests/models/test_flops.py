"""MFU and the planner count only the attention that a model computes."""

import json
from pathlib import Path
from unittest import mock

import pytest

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.config.hydra.compose import load_config
from launcher.tracking import performance
from launcher.train.run import run
from tests.models.zoo import GATED, save_model
from tests.ranks import on_ranks
from tests.support import training_rows

LENGTHS = (3, 14, 9, 16)
CHUNKED = {**GATED, "head_dim": 16, "intermediate_size_mlp": 48, "moe_layers": [], "no_rope_layers": [1, 0]}
# The key that limits attention to 5 tokens, the model's other settings, and the widths of the limited layers.
FAMILIES = {
    "mistral": ("sliding_window", {}, 2 * 32),
    "gemma3_text": ("sliding_window", {}, 64),
    "llama4_text": ("attention_chunk_size", CHUNKED, 64),
}


def train_each(world, configs):
    with mock.patch.object(performance, "peak_flops", return_value=1.0):
        for config in configs:
            run(config)


def hidden_pairs(key):
    pairs = [(query, seen) for length in LENGTHS for query in range(length) for seen in range(query + 1)]
    if key == "sliding_window":
        return sum(query - seen >= 5 for query, seen in pairs)
    return sum(query // 5 != seen // 5 for query, seen in pairs)


def test_mfu_leaves_out_what_a_window_or_a_chunk_hides(tmp_path):
    examples = [json.dumps({"input_ids": [7] * length}) for length in LENGTHS]
    (tmp_path / "ids.jsonl").write_text("\n".join(examples))
    common = ["data=files", f"data.path={tmp_path}/ids.jsonl", "data.eval_fraction=0", "data.packing=none"]
    common += ["model=hf", "train.steps=1", "train.global_batch=4", "train.seq_len=16", "run.device=cpu"]
    configs = []
    for kind, (key, settings, _) in FAMILIES.items():
        for limit in (5, 64):
            model = save_model(tmp_path / f"{kind}{limit}", kind, **settings, **{key: limit})
            configs.append(load_config([*common, f"model.path={model}", f"run.dir={model}-run"]))
    on_ranks(1, train_each, configs, device="cpu")

    def flops(name):
        (record,) = training_rows(tmp_path / f"{name}-run")
        return record["mfu"] / record["tokens_per_s"] * record["tokens"]

    for kind, (key, _, width) in FAMILIES.items():
        saved = flops(f"{kind}64") - flops(f"{kind}5")
        assert saved / (12 * width) == pytest.approx(hidden_pairs(key), abs=1.5), kind  # a mean is rounded


def test_the_planner_counts_the_same_attention(tmp_path):
    def estimate(window):
        model = save_model(tmp_path / str(window), "mistral", sliding_window=window)
        layout = ["plan.device=h100", "plan.world=1", "recompute=none", "offload=none", "train.micro_batch=1"]
        overrides = ["model=hf", f"model.path={model}", "train.seq_len=64", f"plan.json={model}/plan.json"]
        SUBCOMMANDS["plan"]("plan", [*layout, *overrides])
        entry = json.loads(Path(model, "plan.json").read_text())[0]
        flops = entry["estimated_mfu"] / entry["estimated_tokens_per_s"] * 989e12
        return flops, entry["estimated_step_seconds"]

    (windowed, quick), (causal, slow) = estimate(5), estimate(64)
    assert causal - windowed == pytest.approx(12 * 64 * sum(range(60)) / 64, rel=1e-3)
    assert quick < slow
