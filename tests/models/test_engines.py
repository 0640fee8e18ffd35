"""What an export does for the loaders of vLLM, SGLang and llama.cpp, and what it warns of."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import launcher
from tests.models.test_export import STRETCH, TINY, assert_same, index_of, logits_of, logits_of_run
from tests.models.zoo import load, save_model
from tests.train.runs import attempt

BASE = "train.seq_len=32 train.global_batch=2 train.steps=1 schedule.warmup=0 precision=fp32"
MOE = f"{TINY} model.experts=4 model.active_experts=2 model.expert_dim=16 model.tie_embeddings=true"
HEAD_LORA = "lora.rank=2 lora.targets=[lm_head]"
LLAMA3 = f"model.rope_scaling={{rope_type:llama3,{STRETCH}}}"


def yarn(option):
    return f"model.rope_scaling={{rope_type:yarn,{STRETCH},{option}}}"


@pytest.fixture
def train_and_export(corpus, tmp_path):
    def train_and_export(overrides, name="first"):
        """Return the export's folder, having checked that transformers computes the run's logits from it."""
        run_dir = tmp_path / name / "run"
        config = launcher.load_config([*corpus, *BASE.split(), *overrides.split(), f"run.dir={run_dir}"])
        assert attempt(launcher.Trainer(config).run).value.status == "completed"
        folder = launcher.export(run_dir, tmp_path / name / "export")
        assert_same(logits_of(load(folder)), logits_of_run(run_dir))
        return folder

    return train_and_export


def stored(folder, key):
    return load_file(folder / index_of(folder)[key])[key]


@pytest.mark.parametrize(
    ("kind", "lora", "head", "embedding"),
    [
        (None, "", "lm_head", "model.embed_tokens"),
        ("mixtral", "lora.rank=2 lora.targets=[q_proj]", "lm_head", "model.embed_tokens"),
        ("gpt_neox", "", "embed_out", "gpt_neox.embed_in"),
    ],
)
def test_a_tie_that_an_engine_ignores_is_exported_as_two_matrices(
    train_and_export, tmp_path, kind, lora, head, embedding
):
    overrides = MOE
    if kind:
        overrides = f"model=hf model.path={save_model(tmp_path / kind, kind, tie_word_embeddings=True)}"
    folder = train_and_export(f"{overrides} {lora}")
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
    assert torch.equal(stored(folder, f"{head}.weight"), stored(folder, f"{embedding}.weight"))


@pytest.mark.parametrize("model", [TINY, "model=hf model.path=<gemma3_text>"])
def test_yarns_amplitude_is_also_under_the_key_that_sglang_reads(train_and_export, zoo, model):
    model = model.replace("<gemma3_text>", zoo["gemma3_text"])
    folder = train_and_export(f"{model} {yarn('attention_factor:1.5')}")
    rope = load(folder).config.rope_parameters
    rope = rope.get("full_attention", rope)
    assert rope["attn_factor"] * (1 + 0.1 * math.log(4)) == pytest.approx(1.5)
    if model == TINY:  # the built-in decoder refuses keys that it does not know
        train_and_export(f"model=llama model.path={folder}", "second")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (f"model=hf model.path=<gemma2> {HEAD_LORA}", "vLLM, SGLang, llama.cpp"),
        ("model=hf model.path=<gemma2>", None),
        (f"{TINY} model.qk_norm=true {LLAMA3}", "ignores llama3 RoPE scaling in a qwen3"),
        (f"{TINY} {LLAMA3}", None),
        (f"{TINY} {yarn('beta_fast:8')}", "ignores YaRN's beta_fast"),
        (f"{TINY} {yarn('beta_fast:32')}", None),
    ],
)
def test_an_export_warns_of_an_engine_that_would_misread_it(
    train_and_export, zoo, caplog, overrides, warning
):
    train_and_export(overrides.replace("<gemma2>", zoo["gemma2"]))
    messages = [record.getMessage() for record in caplog.records if record.name.endswith(".configs")]
    assert [warning in message for message in messages] == ([True] if warning else [])
