"""On GPUs, LoRA on the embedding and the head is peft's, over a base that is held in the compute dtype."""

import os

import pytest
import torch

import launcher
from tests.models.test_parity import ADD_3, ENDS, comparisons
from tests.models.zoo import save_model
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks
from tests.stages.support import SHORT, write_data
from tests.support import training_rows

TOLERANCES = {"fp32": 1e-4, "bf16": 0.08, "fp16 offload=cpu": 0.02}  # of a gradient's largest value
MODEL = f"qwen2 model=llama {ENDS} lora.modules_to_save=[norm] {ADD_3} train.compile=false"


def dtypes(world, config):
    model = build(world, config)
    return {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters.values()}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_gradients_equal_pefts_and_only_what_trains_is_in_fp32(tmp_path):
    cases = {f"{MODEL} precision={how}": tolerance for how, tolerance in TOLERANCES.items()}
    jobs = comparisons({"qwen2": save_model(tmp_path, "qwen2", hidden_size=64)}, cases)
    jobs["dtypes"] = dtypes, jobs[f"{MODEL} precision=bf16"][1]
    for found in on_ranks(2, run_cases, jobs, device="cuda", timeout=300):
        assert found["dtypes"] == {(True, torch.float32), (False, torch.bfloat16)}
        for case, tolerance in cases.items():
            assert max(found[case].values()) < tolerance, (case, found[case])


def _gradient_norms(world, folder, variants):
    """Train in full, and then by LoRA with a new template, which trains its tokens' rows too."""
    os.chdir(folder)
    common = [
        *SHORT.split(),
        "data.path=chats.jsonl",
        "train.compile=false",
        f"run.device={world.device.type}",
    ]
    first = ["recipe=sft", "model.path=qwen2", "precision=fp32", "run.dir=first"]
    stage = ["recipe=lora", "train.init_from=first", "data.chat_template=chatml"]
    for words in (first, *([*stage, *more.split(), f"run.dir={name}"] for name, more in variants.items())):
        launcher.Trainer(launcher.load_config([*common, *words])).run()
    return {name: [row["grad_norm"] for row in training_rows(name)] for name in variants}


@pytest.mark.slow
def test_a_lora_stage_with_trained_tokens_equals_that_of_a_cpu(tmp_path):
    write_data(tmp_path)
    save_model(tmp_path / "qwen2", "qwen2", hidden_size=64)
    variants = {"fp32": "precision=fp32", "bf16": "precision=bf16 offload=cpu"}
    found = on_ranks(2, _gradient_norms, tmp_path, variants, device="cuda", timeout=300)[0]
    expected = on_ranks(1, _gradient_norms, tmp_path, {"cpu": "precision=fp32"}, device="cpu")[0]["cpu"]
    assert found["fp32"] == pytest.approx(expected, rel=1e-4)
    assert found["bf16"] == pytest.approx(expected, rel=0.05)
