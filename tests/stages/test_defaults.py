"""Training with default settings is sound: the learning rate, the batch, dropout, stop tokens and routers."""

import math
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.common.errors import UsageError
from launcher.config.schema import default_learning_rate
from launcher.storage.rundir import read_stored_config
from tests.forked import run_forked
from tests.models.zoo import load, save_model
from tests.preferences.support import write
from tests.ranks import on_ranks
from tests.stages.support import SHORT, read_json, train, write_data
from tests.support import training_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("words", "small", "of_8b"),
    [
        ("model=hf model.path=a/b model.pretrained=false", 2.1e-3, 3e-4),
        ("model=hf model.path=a/b", 1e-4, 1e-5),
        ("recipe=lora data.path=x", 1e-3, 2e-4),
        ("recipe=dpo data.path=x", 5e-6, 5e-7),
        ("recipe=dpo data.path=x lora.rank=8", 5e-5, 1e-5),
    ],
)
def test_the_default_learning_rate_follows_the_model_and_the_method(words, small, of_8b):
    config = launcher.load_config(words.split())
    assert [default_learning_rate(config, width) for width in (576, 4096)] == [small, of_8b]


def test_a_stated_shape_has_its_rate_at_once_and_a_published_model_as_it_starts(folder):
    rates = [launcher.load_config([f"model={name}"]).optim.lr for name in ("tiny", "llama3_8b", "llama3_70b")]
    assert rates == [3e-3, 3e-4, 1.5e-4]
    assert launcher.load_config(["run.dir=lr-${optim.lr}"]).run.dir == "lr-0.003"

    published = f"model=hf model.path={save_model(folder / 'base', 'llama')}"
    output = train(SHORT, published, "data=files data.path=text.jsonl schedule=constant run.dir=run").output
    assert "peak learning rate 0.0001, the default for full fine-tuning" in output
    assert training_rows("run")[0]["lr"] == read_stored_config("run")["optim"]["lr"] == 1e-4
    with pytest.raises(UsageError, match=r"run\.dir refers to optim\.lr"):
        launcher.load_config([*published.split(), "run.dir=lr-${optim.lr}"])


def test_a_key_that_is_replaced_in_python_wins_over_the_recipes_other_one():
    config = launcher.load_config(["recipe=sft", "data.path=x", "schedule=wsd", "schedule.decay_steps=9"])
    assert replace(config.train, steps=7).length_key == "steps"
    assert replace(replace(config.train, seq_len=8), tokens=999).length_key == "tokens"
    assert replace(config.train, seq_len=8).epochs == 3
    assert replace(config.train, global_batch=4).min_epoch_steps is None
    assert replace(config.schedule, decay_fraction=0.5).decay_steps is None


def test_the_fine_tuning_batch_is_sized_to_the_data_unless_it_is_set(folder):
    chats = [{"prompt": f"Add {n} and 1.", "completion": f"It is {n + 1}."} for n in range(200)]
    write(folder / "short.jsonl", chats)
    words = f"recipe=sft model.path={save_model(folder / 'base', 'llama')} data.path=short.jsonl"
    words += " data.eval_fraction=0 train.stop_at=1"
    for name, (more, batch, steps) in {
        "default": ("", 10, 60),
        "packed": ("train.seq_len=96", 5, 60),
        "set": ("train.global_batch=16", 16, 1),
    }.items():
        train(words, more, f"run.dir={name}")
        stored = read_stored_config(name)["train"]
        assert (stored["global_batch"], stored["steps"]) == (batch, pytest.approx(steps, rel=0.1)), name
    assert train(words, "train.stop_at=2 run.dir=default").value.step == 2
    previews = [run_forked("preview", *start.split(), "--step", "2") for start in (words, "default")]
    assert previews[0] == previews[1]


def test_dpo_begins_at_ln_2_whatever_dropout_the_model_has(folder):
    base = save_model(folder / "base", "gpt2", attn_pdrop=0.0, resid_pdrop=0.3, embd_pdrop=0.3)
    train(
        SHORT, f"recipe=dpo model.path={base} data.path=pairs.jsonl train.seq_len=64 optim.lr=0 run.dir=run"
    )
    assert [row["loss"] for row in training_rows("run")] == pytest.approx([math.log(2)] * 3, abs=1e-6)


def test_a_frozen_router_keeps_its_bias(folder):
    base = save_model(folder / "base", "deepseek_v3", num_hidden_layers=3)
    words = f"recipe=sft model.path={base} data.path=chats.jsonl {SHORT}"
    train(words, "train.freeze=[*.1.mlp.gate.*] run.dir=run")
    before, after = (model.model.layers for model in (load(base), load(launcher.export("run", "out"))))
    biases = [[layer.mlp.gate.e_score_correction_bias for layer in layers[1:]] for layers in (before, after)]
    assert [torch.equal(*pair) for pair in zip(*biases, strict=True)] == [True, False]
    error = train(words, "train.freeze=[*.mlp.gate.*] moe.balance=bias run.dir=refused").value
    assert isinstance(error, UsageError)


def save_base_with_unused_tokens(folder, kind):
    """Return a model whose last tokens share one row, as those that a base model never saw do."""
    model = load(save_model(folder, kind, vocab_size=264))
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        table[257:] = table[257].clone()
    for file in folder.glob("model*"):
        file.unlink()
    model.save_pretrained(folder)
    return folder


def _train_on_ranks(world, *words):
    return train(*words).value


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"], ids=["untied", "tied and scaled"])
def test_lora_learns_the_stop_token_of_a_new_template_as_peft_would_apply_it(folder, kind):
    base = save_base_with_unused_tokens(folder / "base", kind)
    write(folder / "few.jsonl", [{"prompt": word, "completion": "ok"} for word in "abcd"])
    words = f"{SHORT} recipe=lora model.path={base} data.path={folder}/few.jsonl data.chat_template=chatml"
    train(words, "optim.lr=0.02 train.steps=50 run.dir=run")
    answers = launcher.generate_file("run", "few.jsonl", temperature=0, max_tokens=8)
    assert [(row["generated"], row["finish_reason"]) for row in answers] == [("ok", "stop")] * 4

    merged = load(launcher.export("run", "merged"))
    assert merged.config.tie_word_embeddings == (kind != "llama")
    adapted = peft.PeftModel.from_pretrained(load(base), launcher.export("run", "adapter", adapter=True))
    tokens = torch.tensor([[257, 97, 258, 10, 257, 111, 107, 258]])
    assert torch.allclose(merged(tokens).logits, adapted(tokens).logits, atol=1e-4)

    on_ranks(2, _train_on_ranks, words, f"optim.lr=0.02 train.steps=50 train.stop_at=3 run.dir={folder}/two")
    norms = [[row["grad_norm"] for row in training_rows(name)[:3]] for name in ("two", "run")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_lora_trains_the_tokens_of_a_models_own_template_only_if_they_are_unlearnt(folder):
    base = save_base_with_unused_tokens(folder / "base", "llama")
    words = f"{SHORT} data.path=chats.jsonl train.steps=1"
    for name, rate in {"unlearnt": 0, "learnt": 0.1}.items():
        train(
            words,
            f"recipe=sft model.path={base} data.chat_template=chatml optim.lr={rate} run.dir={name}-sft",
        )
        launcher.export(f"{name}-sft", name)
        train(words, f"recipe=lora model.path={name} run.dir={name}-lora")
    assert read_stored_config("unlearnt-lora")["lora"]["token_ids"] == [256, 257, 258]
    adapter = launcher.export("learnt-lora", "adapter", adapter=True)
    assert read_json(adapter / "adapter_config.json")["trainable_token_indices"] is None
    assert all("lora_" in key for key in load_file(adapter / "adapter_model.safetensors"))
