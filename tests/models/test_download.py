"""Real models from the hub, against plain transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import launcher
from launcher.data.corpus import open_validation
from launcher.train.evaluation import validate
from launcher.train.vocabulary import fixed_vocab_size
from tests.parallel.cases import build
from tests.ranks import on_ranks

pytestmark = pytest.mark.download

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
TEXTS = [
    "The river rose in the night, and by morning the lower road was gone.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Water boils at a lower temperature on a mountain, because the air presses on it less.",
]
CASES = [(SMOL, "model=hf"), (SMOL, "model=llama"), (GPT2, "model=hf model.overrides.attn_pdrop=0.0")]


def _held_out_losses(world, configs):
    return [
        validate(build(world, config), open_validation(config, world, fixed_vocab_size(config)))["eval_loss"]
        for config in configs
    ]


@torch.no_grad()
def plain_loss(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    documents = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in TEXTS]
    counts = [ids.shape[1] - 1 for ids in documents]
    losses = [model(ids, labels=ids).loss.item() for ids in documents]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.exhaustive
def test_held_out_loss_equals_plain_transformers(tmp_path):
    file = tmp_path / "texts.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    common = ["data=files", f"data.eval_path={file}", "data.packing=fit", "mesh=fsdp_cp", "precision=fp32"]
    common += ["train.seq_len=64", "train.global_batch=1"]
    configs = [launcher.load_config([*common, f"model.path={name}", *how.split()]) for name, how in CASES]
    expected = {name: plain_loss(name) for name in (SMOL, GPT2)}
    found = on_ranks(2, _held_out_losses, configs)[0]
    print(found, expected)
    assert found == pytest.approx([expected[name] for name, _ in CASES], rel=1e-5)
