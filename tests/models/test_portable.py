"""An export keeps what its source had, and is the same model under transformers 4.57 and 5."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import launcher
from launcher.config.hydra.compose import load_stored_config
from launcher.data.tokenize.tokenizer import open_tokenizer
from tests.models import reading
from tests.models.test_export import assert_same, logits_of_run
from tests.models.zoo import EXACT, save_model
from tests.train.runs import attempt

VERSION_4 = ["transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.2"]
BASE = "train.seq_len=32 train.global_batch=2 train.steps=1 schedule.warmup=0 precision=fp32"
TINY = "model.dim=32 model.layers=2 model.ffn_dim=64 model.init_std=0.2"
STRETCH = "factor:4,original_max_position_embeddings:8"
YARN, PLAN = f"model.rope_scaling={{rope_type:yarn,{STRETCH}}}", "data.special_tokens=['<plan>']"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0] * 4}

OFFLINE = {
    "old": "model=hf model.path=<old>",
    "old-grown": f"model=llama model.path=<old> {PLAN} {YARN}",
    "old-tokenizer": f"{TINY} data.tokenizer=<old>",
    "old-retokenised": "model=hf model.path=<old> data.tokenizer=bytes",
    "old-chatml": "model=hf model.path=<old> data.chat_template=chatml",
    "bias": f"{TINY} model.qkv_bias=true",
    "qwen2-bytes": "model=hf model.path=<qwen2> data.tokenizer=bytes",
}
RUNS = {
    **OFFLINE,
    **{kind: f"model=hf model.path=<{kind}> model.rope_theta=300" for kind in EXACT.keys() - {"gpt2"}},
    **{
        f"{kind}-yarn": f"model=hf model.path=<{kind}> {YARN}"
        for kind in ("qwen2", "gemma3_text", "gpt_neox")
    },
    **{kind: f"model=hf model.path=<{kind}> {PLAN}" for kind in ("bos", "spaced", "named")},
    "bytes-chatml": f"{TINY} data.chat_template=chatml {PLAN}",
    "gpt2": "model=hf model.path=<gpt2>",
    "longrope": "model=hf model.path=<longrope>",
    "local-theta": "model=hf model.path=<local-theta>",
    "untied": f"model=hf model.path=<qwen2> {PLAN} lora.rank=2 lora.targets=[lm_head] optim.lr=0.03",
    "built-in": f"{TINY} model.qk_norm=true model.qkv_bias=true model.rope_theta=300 {YARN}",
    "narrow-heads": f"{TINY} model.heads=3 model.kv_heads=3 model.head_dim=8",
    "smol": f"{TINY} model.qkv_bias=true data.tokenizer={SMOL} {PLAN}",
    "gpt2-tokenizer": f"{TINY} data.tokenizer={GPT2}",
}


def edit(path, *removed, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in removed} | changes))


def save_as_version_4_did(folder):
    """A Llama with the files and the keys of one that was published in 2024."""
    save_model(folder, "llama", vocab_size=300, bos_token_id=1, eos_token_id=2)
    scaling = {**EXACT["llama"]["rope_parameters"]}
    scaling.pop("rope_theta", None)
    older = {"rope_theta": 700.0, "rope_scaling": scaling, "torch_dtype": "bfloat16", "their_key": [1]}
    edit(folder / "config.json", "rope_parameters", "dtype", **older)
    edit(folder / "generation_config.json", eos_token_id=[7, 2], do_sample=True, temperature=0.6)

    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=41, show_progress=False)
    trained.train_from_iterator(["mesh rank shard ring step loss token row walk on open"], trainer)
    pieces = json.loads(trained.to_str())["model"]
    vocab = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *pieces["vocab"]]
    merges = [tuple(pair) for pair in pieces["merges"]]
    whole = Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocab)}, merges, byte_fallback=True))
    whole.add_special_tokens(list(special.values()))
    whole.decoder = decoders.ByteFallback()
    whole.post_processor = processors.TemplateProcessing("$A", "$A $B")
    whole.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").write_bytes(b"stands for sentencepiece's file")
    (folder / "tokenizer_config.json").unlink()
    settings = {
        "add_bos_token": False,
        "chat_template": TEMPLATE,
        "padding_side": "right",
        "their_setting": 3,
    }
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **special, **settings)
    edit(folder / "special_tokens_map.json", **special)
    edit(folder / "added_tokens.json")
    return folder


def with_first_token(source, folder, **settings):
    shutil.copytree(source, folder)
    whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 1)])
    whole.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", add_bos_token=True, **settings)
    return folder


@pytest.fixture(scope="module")
def export(zoo, corpus, tmp_path_factory):
    """From a run's name to the folder of its export, beside which the run is."""
    root = tmp_path_factory.mktemp("portable")
    local = {
        kind: {"rope_type": "default", "rope_theta": 50.0} for kind in EXACT["gemma3_text"]["layer_types"]
    }
    sources = zoo | {
        "old": save_as_version_4_did(root / "source"),
        "bos": with_first_token(root / "source", root / "bos-source", extra_special_tokens={}),
        "spaced": with_first_token(root / "source", root / "spaced-source", add_prefix_space=True),
        "named": with_first_token(
            root / "source",
            root / "named-source",
            tokenizer_class="GemmaTokenizer",
            extra_special_tokens={"image_token": "<0x01>"},
        ),
        "longrope": save_model(
            root / "phi3-source", "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=32
        ),
        "local-theta": save_model(root / "gemma-source", "gemma3_text", rope_parameters=local),
    }

    def export(name):
        folder, line = root / name, RUNS[name]
        for kind, source in sources.items():
            line = line.replace(f"<{kind}>", str(source))
        if not folder.exists():
            config = launcher.load_config([*corpus, *BASE.split(), *line.split(), f"run.dir={folder}-run"])
            assert attempt(launcher.Trainer(config).run).value.status == "completed"
            launcher.export(f"{folder}-run", folder)
        return folder

    return export


def stated(folder, name):
    return json.loads((folder / name).read_text())


def assert_is_the_run(found, folder):
    assert isinstance(found, dict), found
    run_dir = f"{folder}-run"
    tokenizer = open_tokenizer(load_stored_config(run_dir))
    assert found["bare"] == [ids.tolist() for ids in tokenizer.encode(reading.TEXTS)]
    assert found["ids"] == [tokenizer.bos_ids + ids for ids in found["bare"]]
    assert set(tokenizer.stop_ids) <= set(found["stops"])
    assert_same(torch.tensor(found["logits"]), logits_of_run(run_dir, reading.TOKENS)[:, :256])


@pytest.mark.parametrize("name", OFFLINE)
def test_transformers_5_reads_the_run(export, name):
    assert_is_the_run(reading.read(export(name)), export(name))


def test_an_export_keeps_what_its_source_had(export):
    folder = export("old")
    source = folder.with_name("source")
    assert {file.name for file in source.iterdir() if "safetensors" not in file.name} <= {
        file.name for file in folder.iterdir()
    }
    assert (folder / "tokenizer.model").read_bytes() == (source / "tokenizer.model").read_bytes()
    changed = {
        key: stated(folder, name).get(key)
        for name in (
            "config.json",
            "generation_config.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
        )
        for key, value in stated(source, name).items()
        if stated(folder, name).get(key, "missing") != value
    }
    assert changed == {"torch_dtype": "float32", "_from_model_config": None}


def test_every_file_has_what_the_run_changed(export):
    folder = export("old-grown")
    config, settings = stated(folder, "config.json"), stated(folder, "tokenizer_config.json")
    assert (config["vocab_size"], config["rope_theta"], config["rope_scaling"]["rope_type"]) == (
        301,
        700,
        "yarn",
    )
    assert stated(folder, "added_tokens.json") == {"<plan>": 300}
    assert settings["added_tokens_decoder"]["300"]["content"] == "<plan>"
    assert stated(folder, "special_tokens_map.json")["additional_special_tokens"] == ["<plan>"]


def test_a_new_template_replaces_the_sources_and_adds_its_stop_token(export):
    folder = export("old-chatml")
    template = stated(folder, "tokenizer_config.json")["chat_template"]
    assert "<|im_end|>" in template and template == (folder / "chat_template.jinja").read_text()
    stop = stated(folder, "added_tokens.json")["<|im_end|>"]
    assert stated(folder, "generation_config.json")["eos_token_id"] == [7, 2, stop]


def test_another_tokenizer_changes_the_token_ids_and_not_the_sampling(export):
    generation = stated(export("old-retokenised"), "generation_config.json")
    assert (generation["eos_token_id"], generation["bos_token_id"], generation["temperature"]) == (
        [256],
        None,
        0.6,
    )
    assert not (export("old-retokenised") / "tokenizer.model").exists()


def test_a_qwen2_that_no_llama_can_stand_for_is_told(corpus, tmp_path, caplog):
    shape = f"{TINY} model.heads=3 model.kv_heads=3 model.head_dim=8 model.qkv_bias=true"
    config = launcher.load_config([*corpus, *BASE.split(), *shape.split(), f"run.dir={tmp_path}/run"])
    attempt(launcher.Trainer(config).run)
    folder = launcher.export(tmp_path / "run", tmp_path / "out")
    assert "with PreTrainedTokenizerFast.from_pretrained" in caplog.text
    text = reading.TEXTS[0]
    assert PreTrainedTokenizerFast.from_pretrained(folder)(text).input_ids == list(text.encode())
    assert AutoTokenizer.from_pretrained(folder)(text).input_ids != list(text.encode())


@pytest.fixture(scope="module")
def under_version_4(export, pytestconfig, tmp_path_factory):
    target = pytestconfig.cache.mkdir("transformers-4") / "_".join(VERSION_4)
    if not target.exists():
        aside = target.with_name("partial")
        shutil.rmtree(aside, ignore_errors=True)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
        subprocess.run([*install, aside, *VERSION_4], check=True, timeout=600)
        aside.rename(target)
    result = tmp_path_factory.mktemp("version-4") / "found.json"
    environment = {**os.environ, "PYTHONPATH": str(target), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, reading.__file__, result, *map(export, RUNS)]
    subprocess.run(command, check=True, timeout=600, env=environment)
    return json.loads(result.read_text())


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(RUNS))
def test_transformers_4_and_5_both_read_the_run(export, under_version_4, name):
    four, five = under_version_4[name], reading.read(export(name))
    for found in (four, five):
        assert_is_the_run(found, export(name))
    assert four | {"logits": None} == five | {"logits": None}
