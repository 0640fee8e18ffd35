"""A multimodal checkpoint trains on text, and its export is the whole model again."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.weights import load_parameters
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.kernels.attention.tiled import soft_cap
from launcher.modeling.build import build_spec
from launcher.modeling.spec import allocate
from launcher.parallel.context import Layout
from launcher.train.run import run
from tests.models.families import MULTIMODAL, load_whole
from tests.models.zoo import VOCAB, load
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # peft's

BASE = "model=hf train.seq_len=32 train.global_batch=4 train.steps=2 schedule.warmup=0 precision=fp32"
LORA, ADDED = "lora.rank=4 optim.lr=0.03", "data.special_tokens=[mesh,ring,shard]"
QUICK = [f"gemma3 {LORA} lora.targets=[q_proj,lm_head]", f"gemma4 {ADDED}"]
SLOW = [
    *(kind for kind in MULTIMODAL if kind not in ("gemma3", "gemma4")),
    f"llama4 {LORA}",
    f"qwen3_5 {LORA}",
    "mistral3 model.pretrained=false",
    "phi3 mesh.tp=2",
    "deepseek_v2 mesh.pp=2",
]
TOKENS = torch.tensor([list(b"a mesh of ranks")])


def train_each(world, configs):
    for config in configs:
        run(config)


@pytest.fixture(scope="module")
def trained(families, corpus, tmp_path_factory):
    """Gives a case's run. The first of a list of cases to be asked for trains them all."""
    folders = {}

    def folder_of(case):
        if case not in folders:
            configs = {1: [], 2: []}
            for other in QUICK if case in QUICK else SLOW:
                kind, *words = other.split()
                folders[other] = tmp_path_factory.mktemp("run")
                words += [f"model.path={families[kind]}", f"run.dir={folders[other]}"]
                configs[1 + ("mesh." in other)].append(load_config([*BASE.split(), *corpus, *words]))
            for ranks in filter(configs.get, configs):
                on_ranks(ranks, train_each, configs[ranks], timeout=240)
        return folders[case]

    return folder_of


@torch.no_grad()
def logits_of_run(folder, tokens):
    config = load_stored_config(str(folder), [])
    checkpoint = find_checkpoint(config.resume)
    spec = build_spec(config, checkpoint.vocab_size)
    allocate(spec.network, torch.device("cpu"))
    load_parameters(dict(spec.network.named_parameters()), spec, checkpoint)
    hidden = spec.forward(spec.network.eval(), tokens, Layout.whole(torch.arange(tokens.shape[1])[None]))
    return soft_cap(spec.network.lm_head(hidden), spec.logit_softcap)


def stored(folder):
    return {key: x for file in Path(folder).glob("*.safetensors") for key, x in load_file(file).items()}


def assert_same_logits(model, tokens, expected):
    found = model(input_ids=tokens, use_cache=False).logits
    error = ((found - expected).abs().max() / expected.abs().max()).item()
    assert error < 1e-5


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)])
def test_an_export_is_the_whole_model_with_the_runs_logits(trained, families, tmp_path, case):
    kind, tokens = case.split()[0], TOKENS.clone()
    if ADDED in case:
        tokens[0, 3] = VOCAB + 1
    source, expected = families[kind], logits_of_run(trained(case), tokens)
    whole = launcher.export(trained(case), tmp_path / "whole")
    if "pretrained=false" in case:  # it has no other towers to give back
        assert_same_logits(load(whole), tokens, expected)
        return
    assert_same_logits(load_whole(whole), tokens, expected)

    before, after = stored(source), stored(whole)
    assert before.keys() == {key for key in after if key in before or "lm_head" not in key}
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed
    if kind in MULTIMODAL:
        assert all("language_model" in key or "lm_head" in key for key in changed)
        assert json.loads((whole / "preprocessor_config.json").read_text()) == {"do_resize": True}
    if LORA in case:
        adapter = launcher.export(trained(case), tmp_path / "adapter", adapter=True)
        assert_same_logits(peft.PeftModel.from_pretrained(load_whole(source), adapter), tokens, expected)


def spec_of(folder, *overrides, vocab_size=VOCAB):
    return build_spec(load_config([*BASE.split(), f"model.path={folder}", *overrides]), vocab_size)


def edited(folder, place, edit):
    file = Path(shutil.copytree(folder, place / "edited"), "config.json")
    config = json.loads(file.read_text())
    edit(config)
    file.write_text(json.dumps(config))
    return file.parent


def test_overrides_change_the_language_model_and_no_tower_is_built(families):
    spec = spec_of(families["gemma3"], "model.overrides.num_hidden_layers=1", "model.rope_theta=77")
    assert {name.split(".")[1] for name in spec.network.state_dict()} == {
        *("embed_tokens", "layers", "norm", "weight")
    }
    config = spec.hf_export.config
    assert (config["model_type"], config["text_config"]["num_hidden_layers"]) == ("gemma3", 1)
    assert config["text_config"]["rope_parameters"]["full_attention"]["rope_theta"] == 77


def test_a_model_that_treats_text_otherwise_than_its_language_model_is_refused(families, tmp_path):
    """Gemma 3's language model applies this cap, and the whole model does not."""
    folder = edited(
        families["gemma3"], tmp_path, lambda x: x["text_config"].update(final_logit_softcapping=1.0)
    )
    with pytest.raises(UsageError, match="on text it differs from its language model"):
        spec_of(folder)


def test_a_vocabulary_that_other_towers_continue_cannot_grow(families):
    with pytest.raises(UsageError, match="to its other towers"):
        spec_of(families["gemma3n"], vocab_size=VOCAB + 1)
