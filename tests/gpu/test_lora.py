"""On GPUs, LoRA on the embedding and the head is peft's, over a base that is held in the compute dtype."""

import pytest
import torch

from tests.models.test_parity import ADD_3, ENDS, comparisons
from tests.models.zoo import save_model
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks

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
