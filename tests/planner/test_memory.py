import pytest

from scripts.measure_memory import compare
from tests.models.zoo import save_model

# Some of the cases of scripts/measure_memory.py.
SMALL = "model.dim=128 model.ffn_dim=352 model.vocab_size=1024 model.layers=2 train.seq_len=128"
SETTINGS = [
    "mesh=ddp optim=muon",
    "precision=bf16 recompute=selective offload=cpu",
    "fsdp.reshard_after_forward=true fsdp.accumulate=sharded model.tie_embeddings=true",
    "mesh=fsdp_cp train.micro_batch=8",
    "mesh=fsdp_tp train.micro_batch=8",
    "mesh=fsdp_pp recompute=full",
    "lora.rank=4",
    "lora.rank=4 mesh=fsdp_tp train.micro_batch=8",
    "lora.rank=4 lora.quantize=nf4 model.dim=512 model.layers=6 train.global_batch=2 recompute=full",
    "model.experts=16 model.expert_dim=256 mesh=fsdp_ep train.micro_batch=2",
    # Few tokens, so that the frozen weights are most of it.
    "lora.rank=4 lora.targets=[q_proj,embed_tokens,lm_head] precision=bf16 train.global_batch=2 "
    "train.seq_len=8 model.layers=8 fsdp.reshard_after_forward=true",
]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_predicted_memory_is_within_a_tenth_of_the_measured_peak(tmp_path):
    sizes = {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 1024,
        "max_position_embeddings": 128,
    }
    teacher = f"objective=distill teacher.path={save_model(tmp_path, 'qwen3', **sizes)}"
    settings = [*SETTINGS, teacher, f"{teacher} train.micro_batch=1 model.dim=32 model.ffn_dim=32"]
    found = compare(2, [f"{SMALL} {setting}" for setting in settings])
    ratios = {setting: predicted / real for setting, (predicted, real) in zip(settings, found, strict=True)}
    assert 1 < ratios.pop(settings.pop()) < 1.15  # mostly the teacher, whose pass is counted from above
    assert ratios == pytest.approx(dict.fromkeys(settings, 1), abs=0.1)
