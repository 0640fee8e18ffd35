"""Runs whose vocabulary grows, and the advice on the way there. test_parity.py has their gradients."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

import launcher
from launcher.checkpoint.resume import find_checkpoint
from launcher.config.hydra.compose import load_config
from launcher.planner.blocks import spec_without_data
from tests.forked import run_forked
from tests.models.zoo import VOCAB, load, resized, save_model
from tests.ranks import on_ranks
from tests.support import result, training_rows
from tests.train.runs import attempt

BASE = "train.seq_len=32 train.global_batch=4 train.steps=2 schedule.warmup=0 log.every=1 precision=fp32"
TWO, THREE = "data.special_tokens=[mesh,ring]", "data.special_tokens=[mesh,ring,shard]"
STILL = "optim.lr=0 train.steps=1"


def train(*words):
    """In this process."""
    words = " ".join(map(str, words)).split()
    return attempt(lambda: launcher.Trainer(load_config([*BASE.split(), *words])).run())


def tables(run_dir):
    model = load(launcher.export(run_dir, run_dir.with_name(f"{run_dir.name}-export")))
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def _run_lines(world, lines):
    def run(line):
        return launcher.Trainer(world.run_on_rank0(lambda: load_config(line.split()))).run()

    return [attempt(run, line) for line in lines]


@pytest.fixture(scope="module")
def runs(zoo, corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("added")
    common = " ".join([BASE, *corpus])
    untied, tied = (f"{common} model=llama model.path={zoo[kind]}" for kind in ("llama", "qwen2"))
    lora = f"{tied} lora.rank=2 lora.targets=[embed_tokens,lm_head] optim.lr=0.03"
    lines = {
        "untied": f"{untied} {TWO}",
        "halted": f"{untied} {TWO} mesh=fsdp_tp train.stop_at=1",
        "untied-more": f"{untied} {THREE} {STILL} mesh=fsdp_tp train.init_from={root}/untied",
        "tied": tied,
        "tied-more": f"{tied} {THREE} {STILL} mesh=fsdp_pp train.init_from={root}/tied",
        "lora": lora,
        "lora-more": f"{lora} {THREE} {STILL} fsdp.shard_dim=largest train.init_from={root}/lora",
    }
    lines = [f"{line} run.dir={root / name}" for name, line in lines.items()]
    lines.append(f"resume={root}/halted mesh=fsdp_cp")
    for part in (lines[:4], lines[4:]):
        outcomes = on_ranks(2, _run_lines, part, timeout=300)[0]
        assert not [outcome.value for outcome in outcomes if isinstance(outcome.value, Exception)]
    return root


def test_a_grown_run_resumes_on_another_mesh_and_evaluates(runs):
    resumed, whole = ([row["loss"] for row in training_rows(runs / name)] for name in ("halted", "untied"))
    assert len(whole) == 2 and resumed == pytest.approx(whole, rel=1e-5)
    checkpoint = find_checkpoint(runs / "untied")
    assert checkpoint.vocab_size == VOCAB + 1
    scored = launcher.evaluate(runs / "halted")["eval_loss"]
    assert scored == pytest.approx(result(runs / "untied")["eval_loss"])


def test_an_export_writes_the_added_tokens_as_the_run_does(runs, tmp_path):
    folder = launcher.export(runs / "untied", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("mesh ring", return_tensors="pt")
    assert prompt.input_ids.tolist() == [[257, ord(" "), 258]]
    written = load(folder).generate(**prompt, max_new_tokens=4, do_sample=False)[0, 3:]
    assert tokenizer.decode(written) == launcher.generate(
        runs / "untied", "mesh ring", max_tokens=4, temperature=0
    )


@pytest.mark.parametrize("name", ["untied", "tied", "lora"])
def test_a_run_from_earlier_weights_grows_those(runs, tmp_path, name):
    expected = resized(load(launcher.export(runs / name, tmp_path / "before")), VOCAB + 2)
    found = load(launcher.export(runs / f"{name}-more", tmp_path / "after"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_a_vocabulary_never_shrinks_and_added_tokens_keep_their_ids(runs, corpus, tmp_path):
    train(*corpus, f"train.init_from={runs}/untied {STILL} data.special_tokens=[ring] run.dir={tmp_path}/a")
    assert find_checkpoint(tmp_path / "a").vocab_size == VOCAB + 1
    tokenizer = AutoTokenizer.from_pretrained(launcher.export(tmp_path / "a", tmp_path / "out"))
    assert tokenizer.convert_tokens_to_ids(["mesh", "ring"]) == [257, 258]


@pytest.mark.parametrize(("tokens", "rows"), [("[]", VOCAB), ("[a1]", VOCAB), ("[a1,b2,c3]", VOCAB + 2)])
@pytest.mark.parametrize("model", ["model=hf model.path=<>", "model.vocab_size=258 data.tokenizer=<>"])
def test_the_planned_model_grows_only_past_its_spare_rows(zoo, model, tokens, rows):
    words = [*model.replace("<>", zoo["llama"]).split(), f"data.special_tokens={tokens}", "train.seq_len=32"]
    assert spec_without_data(load_config(words)).network.lm_head.out_features == rows


def test_a_model_of_your_own_grows_if_its_constructor_can(zoo):
    words = f"model=custom model.vocab_size=257 data.tokenizer={zoo['llama']} {TWO}".split()
    grown = spec_without_data(load_config([*words, "model.target=tests.verify.models:Model"]))
    assert any(parameter.shape[0] == 259 for parameter in grown.network.parameters())
    with pytest.raises(launcher.UsageError, match="give its constructor a vocab_size"):
        spec_without_data(load_config([*words, "model.target=torch.nn.PReLU"]))


@pytest.fixture(scope="module")
def unresized(tmp_path_factory):
    """Overrides for a model whose tokenizer was given a token, and whose embedding was not."""
    root = tmp_path_factory.mktemp("unresized")
    tokenizer = AutoTokenizer.from_pretrained(save_model(root / "model", "llama", vocab_size=257))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<plan>"]})
    tokenizer.save_pretrained(root / "model")
    (root / "rows.jsonl").write_text((json.dumps({"text": "Go. <plan>walk"}) + "\n") * 40)
    return f"model.path={root}/model data=files data.path={root}/rows.jsonl"


def advised(pattern, outcome):
    text = str(outcome.value) if isinstance(outcome.value, Exception) else outcome.output
    found = re.search(pattern, text)
    assert found, text
    return found[0]


def test_the_refusal_of_a_token_beyond_the_model_leads_to_a_run(unresized, tmp_path):
    start = f"model=hf {unresized} run.dir={tmp_path}/run"
    cure = advised(r"data.special_tokens=\[.*\]", train(start))
    assert train(start, cure).value.status == "completed"


@pytest.mark.parametrize("kind", ["hf", "llama"])
@pytest.mark.parametrize("key", ["model.vocab_size", "model.overrides.vocab_size"])
def test_asking_for_a_larger_vocabulary_leads_to_a_run(unresized, tmp_path, kind, key):
    start = f"model={kind} {unresized} run.dir={tmp_path}/run"
    cure = advised(r"data.special_tokens=\['TOKEN'\]", train(start, f"{key}=258"))
    assert train(start, cure.replace("TOKEN", "<plan>")).value.status == "completed"
    assert find_checkpoint(tmp_path / "run").vocab_size == 258


@pytest.mark.parametrize("kind", ["hf", "llama"])
def test_without_published_weights_the_size_is_an_override(unresized, tmp_path, kind):
    start = f"model={kind} model.pretrained=false {unresized} run.dir={tmp_path}/run"
    cure = advised("model.overrides.vocab_size", train(start, "model.vocab_size=264"))
    train(start, f"{cure}=264")
    assert find_checkpoint(tmp_path / "run").vocab_size == 264


def test_a_resume_cannot_grow_and_its_advice_can(unresized, corpus, tmp_path):
    start = f"model=hf {unresized}", *corpus
    train(*start, f"run.dir={tmp_path}/a")
    added = "data.special_tokens=['<plan>'] train.steps=3"
    cure = advised(r"train.init_from=\S+\d", train(*start, added, f"run.dir={tmp_path}/a"))
    train(*start, added, cure, f"run.dir={tmp_path}/b")
    assert find_checkpoint(tmp_path / "b").vocab_size == 258


def test_new_rows_that_cannot_train_are_told_with_a_cure(unresized, corpus, tmp_path):
    start = f"model=hf {unresized} data.special_tokens=['<plan>'] optim.weight_decay=0"
    frozen = train(start, f"lora.rank=2 lora.token_ids=[] run.dir={tmp_path}/frozen")
    assert "cannot learn <plan>" in frozen.output
    cure = advised(r"lora.modules_to_save=\[.*\]", frozen)
    assert "cannot learn" not in train(start, cure, f"lora.rank=2 run.dir={tmp_path}/cured").output
    for before, after in zip(tables(tmp_path / "frozen"), tables(tmp_path / "cured"), strict=True):
        assert (after[257] - before[257]).abs().min() > 0
    held = train(start, f"train.freeze=[lm_head.*] run.dir={tmp_path}/held")
    assert "take lm_head out of train.freeze" in held.output
    known = train(
        start, f"data.special_tokens=['<|endoftext|>'] lora.rank=2 run.dir={tmp_path}/known", *corpus
    )
    assert known.value.status == "completed" and "cannot learn" not in known.output


@pytest.mark.usefixtures("no_gpus")
def test_verify_takes_added_tokens_and_a_lora_base_in_bf16(zoo, corpus):
    words = f"model=hf model.path={zoo['qwen2']} {THREE} train.seq_len=24 train.global_batch=4 verify.steps=2"
    lora = "lora.rank=2 lora.targets=[q_proj,embed_tokens] lora.modules_to_save=[lm_head] precision=bf16"
    assert "PASSED" in run_forked("verify", *corpus, *words.split(), *lora.split(), "run.nproc=2")
