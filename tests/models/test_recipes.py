"""Each recipe, with its model and data made small and the rest as it stands."""

import json
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import launcher
from tests.preferences.support import write
from tests.ranks import on_ranks
from tests.support import training_rows

SHORT = "train.steps=3 train.seq_len=32 train.global_batch=4 schedule.warmup=1 log.every=1"
NARROW = (
    "model.dim=32 model.layers=2 model.heads=4 model.kv_heads=2 model.ffn_dim=64 model.vocab_size=258 "
    "data.tokenizer=bytes data.stream_lanes=4 train.compile=false"
)


def _run_each(world, commands):
    return [
        launcher.Trainer(world.run_on_rank0(partial(launcher.load_config, words))).run() for words in commands
    ]


@pytest.mark.slow
def test_every_recipe_trains(zoo, corpus, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text(
        "".join(json.dumps({"prompt": f"{n}+1", "completion": f"{n + 1}"}) + "\n" for n in range(99))
    )
    pairs = write(
        tmp_path / "pairs.jsonl", [{"prompt": f"{n}", "chosen": "1", "rejected": "2"} for n in range(99)]
    )
    text = " ".join(corpus)
    recipes = {
        "pretrain": f"{text} {NARROW}",
        "llama3_8b": f"{text} {NARROW}",
        "llama3_70b": f"{text} {NARROW} mesh.tp=2",
        "long_context": f"{text} model.path={zoo['qwen2']}",
        "sft": f"data.path={chats} model.path={zoo['qwen3']} optim.lr=1e-2",
        "lora": f"data.path={chats} model.path={zoo['qwen3']} optim.lr=1e-2",
        "qlora": f"data.path={chats} model.path={zoo['qwen3']} optim.lr=1e-2",
        "distill": f"data.path={chats} model.path={zoo['qwen3']} teacher.path={zoo['gemma2']} optim.lr=1e-2",
        "dpo": f"data.path={pairs} model.path={zoo['qwen3']} optim.lr=1e-2 train.seq_len=64",
    }
    commands = [
        f"recipe={name} {SHORT} {more} run.dir={tmp_path / name}".split() for name, more in recipes.items()
    ]
    results = dict(zip(recipes, on_ranks(4, _run_each, commands)[0], strict=True))
    assert {result.status for result in results.values()} == {"completed"}
    assert results["long_context"].mesh["cp"] == 2 and results["llama3_8b"].mesh["replicate"] == 2
    for name in ("pretrain", "sft", "lora", "qlora", "distill", "dpo"):
        first, *_, last = training_rows(tmp_path / name)
        assert last["loss"] < first["loss"], name


def _compiled_and_not(world, command, folder):
    compile_ = torch.compile  # the graphs are what is tested, and inductor would take a minute over them
    torch.compile = lambda function, **options: compile_(function, backend="aot_eager", **options)
    _run_each(
        world, [[*command, f"train.compile={on}", f"run.dir={folder}/{on}"] for on in ("false", "true")]
    )
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_transformers_blocks_compile_whole(zoo, corpus, tmp_path):
    command = [*corpus, *SHORT.split(), "model=hf", f"model.path={zoo['gemma2']}", "mesh=fsdp_cp"]
    graphs, breaks = on_ranks(2, _compiled_and_not, [*command, "recompute=selective"], tmp_path)[0]
    assert graphs and not breaks
    plain, compiled = ([row["grad_norm"] for row in training_rows(tmp_path / on)] for on in ("false", "true"))
    assert compiled == pytest.approx(plain, rel=1e-5)
