"""What a stage takes from its source, what it refuses, and what a run needs once its base model is gone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import launcher
from launcher.common.errors import UsageError
from launcher.storage.rundir import read_stored_config
from tests.models.zoo import load, save_model
from tests.preferences.support import WORDS
from tests.stages.support import SHORT, train, write_data
from tests.support import training_rows

TEXT = f"{SHORT} data=files data.path=text.jsonl"
TINY = "model.dim=16 model.layers=1 model.ffn_dim=32"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    return tmp_path


def save_word_tokenizer(folder, words):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*words, "<eos>"])}, "<eos>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def test_a_stage_keeps_the_tokenizer_and_refuses_what_contradicts_the_weights():
    save_word_tokenizer("words", WORDS)
    save_word_tokenizer("reversed", WORDS[::-1])
    train(TEXT, TINY, "data.tokenizer=words train.steps=1 optim.lr=0 run.dir=first")
    shutil.copytree("words", "copy")
    shutil.rmtree("words")
    for name, words in {"second": "", "with_a_copy": "data.tokenizer=copy"}.items():
        train(TEXT, words, f"train.init_from=first train.steps=1 run.dir={name}")
        assert training_rows(name)[0]["loss"] == pytest.approx(training_rows("first")[0]["loss"])
    for words, cause in {
        "data.tokenizer=reversed": "is not the one that",
        "data.tokenizer=bytes": "is not the one that",
        "model.dim=32": "model.dim is 32 now and was 16",
        "model=small": "now and was",
    }.items():
        error = train(TEXT, words, "train.init_from=first run.dir=refused").value
        assert isinstance(error, UsageError) and cause in str(error), words


def test_lora_continues_its_adapters_without_their_keys_and_gains_tokens(folder):
    base = f"recipe=lora model.path={save_model(folder / 'base', 'qwen2')} data.path=chats.jsonl {SHORT}"
    train(base, "lora.rank=2 lora.targets=[o_proj] data.chat_template=chatml optim.lr=0.03 run.dir=first")
    stage = f"recipe=lora data.path=chats.jsonl {SHORT} train.init_from=first optim.lr=0"
    assert "adapters continue" in train(stage, "data.special_tokens=[<new>] run.dir=second").output
    first, second = (read_stored_config(name)["lora"] for name in ("first", "second"))
    assert (second["rank"], second["targets"]) == (2, ["o_proj"])
    assert second["token_ids"] == [*first["token_ids"], 259]
    before, after = (load(launcher.export(name, f"{name}-export")) for name in ("first", "second"))
    tokens = torch.tensor([[257, 97, 258, 98]])
    assert torch.allclose(before(tokens).logits, after(tokens).logits[..., :259], atol=1e-5)
    assert launcher.export("second", "adapter", adapter=True).is_dir()

    assert "are merged" in train("train.init_from=first lora.rank=null run.dir=back").output
    assert read_stored_config("back")["lora"]["targets"] == []


def test_a_stage_that_was_killed_before_its_first_save_starts_again_with_its_untied_head():
    train(TEXT, TINY, "lora.rank=2 lora.targets=[lm_head] optim.lr=0.03 run.dir=first")
    train(TEXT, "train.init_from=first run.dir=second")
    losses = [row["loss"] for row in training_rows("second")]
    shutil.rmtree("second/checkpoints")
    Path("second/result.json").unlink()
    assert train("resume=second").value.status == "completed"
    assert [row["loss"] for row in training_rows("second")] == losses
    assert read_stored_config("second")["model"]["untie_head"]


def test_a_recipes_model_yields_to_the_source_and_its_rope_does_not():
    train(TEXT, TINY, "train.steps=1 run.dir=first")
    config = launcher.load_config(["recipe=long_context", "data.path=text.jsonl", "train.init_from=first"])
    assert (config.model.path, config.model.dim, config.model.rope_scaling["factor"]) == (None, 16, 4)


def test_a_full_fine_tune_needs_no_base_folder(folder):
    base = save_model(folder / "base", "deepseek_v3")  # its routers' biases are buffers
    settings = json.loads((folder / "base/config.json").read_text())
    (folder / "base/config.json").write_text(json.dumps(settings | {"num_nextn_predict_layers": 0}))
    (folder / "own.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    words = (
        f"recipe=sft model.path={base} data.path=chats.jsonl data.chat_template=own.jinja moe.balance=none"
    )
    train(SHORT, words, "train.stop_at=2 run.dir=run")
    shutil.copytree("run", "twin")
    train("resume=twin")
    before = launcher.export("run", "before")
    shutil.rmtree(base)
    (folder / "own.jinja").unlink()
    shutil.move("run", "moved")

    after = launcher.export("moved", "after")
    for export in (before, after):
        (export / "README.md").unlink()  # the card is named for the run's folder
    assert {file.name: file.read_bytes() for file in after.iterdir()} == {
        file.name: file.read_bytes() for file in before.iterdir()
    }
    assert any(t.any() for key, t in load_file(next(after.glob("*.safetensors"))).items() if "e_score" in key)
    train("resume=moved")
    assert training_rows("moved")[-1]["loss"] == training_rows("twin")[-1]["loss"]


def test_a_run_at_a_url_needs_no_base_folder_either(folder):
    base, url = save_model(folder / "base", "llama"), f"memory://{folder.name}/run"
    train(SHORT, f"recipe=sft model.path={base} data.path=chats.jsonl train.steps=1 run.dir={url}")
    before = load(launcher.export(url, "before")).state_dict()
    shutil.rmtree(base)
    torch.testing.assert_close(load(launcher.export(url, "after")).state_dict(), before)
