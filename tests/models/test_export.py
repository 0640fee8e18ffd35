"""Runs that start from a published model, and what transformers makes of their exports."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import launcher
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.checkpoint.weights import load_parameters
from launcher.config.hydra.compose import load_stored_config
from launcher.exporting import export
from launcher.modeling.build import build_spec
from launcher.modeling.spec import allocate
from launcher.train.run import run
from tests.forked import run_forked
from tests.inference.support import logits_in_turn
from tests.models.zoo import EXACT, load, save_model
from tests.ranks import on_ranks
from tests.support import training_rows
from tests.train.runs import attempt

pytestmark = pytest.mark.slow

BASE = "train.seq_len=32 train.global_batch=4 train.steps=2 schedule.warmup=0 log.every=1 precision=fp32"
TINY = "model.dim=32 model.layers=2 model.ffn_dim=64 model.init_std=0.2"
STRETCH = "factor:4,original_max_position_embeddings:8"
LORA, ADDED = "lora.rank=4 optim.lr=0.03", "data.special_tokens=[mesh,ring,shard]"
RUNS = {
    **{kind: f"model=hf model.path=<{kind}>" for kind in EXACT},
    "hf-yarn": f"model=hf model.path=<gemma3_text> model.rope_scaling={{rope_type:yarn,{STRETCH}}}",
    "hf-random": "model=hf model.path=<qwen3> model.pretrained=false",
    "loaded-yarn": f"model=llama model.path=<qwen2> model.rope_scaling={{rope_type:yarn,{STRETCH}}}",
    "loaded-mistral": "model=llama model.path=<mistral> model.overrides.sliding_window=32",
    "built-in": f"{TINY} mesh=fsdp_tp model.rope_scaling={{rope_type:llama3,{STRETCH}}}",
    "built-in-bias": f"{TINY} mesh=fsdp_pp model.qkv_bias=true model.tie_embeddings=false",
    "built-in-both": f"{TINY} model.qkv_bias=true model.qk_norm=true model.rope_theta=500",
    "lora": "model=hf model.path=<llama> lora.rank=4 lora.alpha=12 optim.lr=0.03",
    "lora-gpt2": "model=hf model.path=<gpt2> lora.rank=4 optim.lr=0.03 mesh=fsdp_cp",
    "lora-built-in": "model=llama model.path=<qwen2> lora.rank=4 lora.targets=[v_proj] optim.lr=0.03",
    "lora-ends": f"model=hf model.path=<gemma2> {LORA} lora.targets=[q_proj,embed_tokens,lm_head]",
    "lora-head": f"model=hf model.path=<gpt2> {LORA} lora.targets=[c_fc,lm_head] lora.modules_to_save=[ln_f]",
    "lora-saved": f"model=llama model.path=<qwen2> {LORA} lora.modules_to_save=[embed_tokens,norm] {ADDED}",
    "lora-grown": f"model=hf model.path=<llama> {LORA} lora.targets=[embed_tokens,lm_head] {ADDED}",
    "lora-router": f"model=hf model.path=<deepseek_v3> {LORA} lora.modules_to_save=[gate] "
    "lora.targets=[o_proj]",
    "grown": f"model=hf model.path=<qwen2> {ADDED}",
    "built-in-narrow-heads": f"{TINY} model.heads=3 model.kv_heads=3 model.head_dim=8",
}
# A checkpoint holds whole tensors, so two ranks are for each kind of weight and of mesh, not for each family.
SHARDED = {
    "qwen2",
    "gpt2",
    "mixtral",
    "built-in",
    "built-in-bias",
    "lora",
    "lora-gpt2",
    "lora-saved",
    "halted",
}
RUNS_PER_LAUNCH = 5  # a run's gloo groups last as long as the launch, and their threads wake every 10 ms
TOKENS = list(b"a mesh of ranks")


def _run_each(world, commands):
    return [
        attempt(run, world.run_on_rank0(partial(launcher.load_config, words))).value for words in commands
    ]


@pytest.fixture(scope="module")
def runs(zoo, corpus, tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("runs"), {1: [], 2: []}
    for name, line in {**RUNS, "halted": f"{RUNS['lora']} train.stop_at=1"}.items():
        for kind, folder in zoo.items():
            line = line.replace(f"<{kind}>", folder)
        words = [*corpus, *BASE.split(), *line.split(), f"run.dir={root / name}"]
        commands[2 if name in SHARDED else 1].append(words)
    moved = shutil.copytree(zoo["llama"], root / "moved")
    commands[2].append([f"resume={root / 'halted'}", f"model.path={moved}", "mesh=fsdp_cp"])
    for ranks, lines in commands.items():
        for first in range(0, len(lines), RUNS_PER_LAUNCH):
            results = on_ranks(ranks, _run_each, lines[first : first + RUNS_PER_LAUNCH])[0]
            assert not [result for result in results if isinstance(result, Exception)]
    return root


def logits_of_run(run_dir, tokens=TOKENS):
    """Token by token, as `generate` makes them."""
    config, checkpoint = load_stored_config(run_dir), find_checkpoint(run_dir)
    spec = build_spec(config, checkpoint.vocab_size)
    allocate(spec.network, torch.device("cpu"))
    load_parameters(dict(spec.network.named_parameters()), spec, checkpoint)
    spec.network.eval()
    return logits_in_turn(spec, tokens, 1)


def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0]


def assert_same(found, expected):
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


def index_of(folder):
    return json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]


@pytest.mark.parametrize("name", RUNS)
def test_exported_logits_equal_the_runs(runs, zoo, tmp_path, name):
    folder = launcher.export(runs / name, tmp_path / "out")
    found = logits_of(load(folder))
    assert_same(found, logits_of_run(runs / name))
    if name in zoo:
        assert index_of(folder).keys() == index_of(zoo[name]).keys()
        assert not torch.allclose(found, logits_of(load(zoo[name])), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith("lora")])
def test_peft_loads_the_adapter(runs, tmp_path, name):
    folder = launcher.export(runs / name, tmp_path / "out", adapter=True)
    expected, config = logits_of_run(runs / name), load_stored_config(runs / name)
    assert not torch.allclose(expected[:, :256], logits_of(load(config.model.path))[:, :256], atol=1e-2)
    assert_same(
        logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager")),
        expected,
    )
    held = Reader(find_checkpoint(runs / name).path).tensors
    assert all(
        any(part in key for part in ["lora_", "token_update", *config.lora.modules_to_save]) for key in held
    )


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", ["lora-grown", "lora-saved"])
def test_merged_weights_equal_pefts(runs, tmp_path, name):
    adapter = launcher.export(runs / name, tmp_path / "adapter", adapter=True)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().state_dict()
    found = load(launcher.export(runs / name, tmp_path / "merged")).state_dict()
    torch.testing.assert_close({key: found[key] for key in expected}, dict(expected))


@pytest.mark.parametrize(
    ("name", "is_tied"), [("lora-built-in", True), ("lora-ends", False), ("grown", True)]
)
def test_a_tie_ends_only_where_lora_parts_the_two(runs, tmp_path, name, is_tied):
    folder = launcher.export(runs / name, tmp_path / "out")
    assert load(folder).config.tie_word_embeddings == is_tied
    assert ("lm_head.weight" not in index_of(folder)) == is_tied


def test_lora_resumes_on_another_mesh_from_a_moved_base(runs):
    resumed, whole = ([row["loss"] for row in training_rows(runs / name)] for name in ("halted", "lora"))
    assert resumed == pytest.approx(whole, rel=1e-5)


def test_another_base_is_noticed(runs, tmp_path):
    other = save_model(tmp_path / "other", "llama", seed=1)
    with pytest.raises(launcher.UsageError, match="frozen weights"):
        launcher.export(runs / "lora", tmp_path / "out", [f"model.path={other}"])
    with pytest.raises(launcher.UsageError, match="frozen weights"):
        launcher.generate(runs / "lora", "a", [f"model.path={other}"])
    other = save_model(tmp_path / "another", "llama", rms_norm_eps=0.5)
    with pytest.raises(launcher.UsageError, match=r"rms_norm_eps is 0\.5 now"):
        launcher.export(runs / "llama", tmp_path / "out", [f"model.path={other}"])
    with pytest.raises(launcher.UsageError, match=r"lora\.rank is 4 now .* train\.init_from"):
        launcher.generate(runs / "llama", "a", ["lora.rank=4"])
    assert not (tmp_path / "out").exists()


def test_the_folder_is_sharded_and_whole(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", (1, 2**31))
    folder = launcher.export(runs / "built-in", tmp_path / "out")
    assert set(index_of(folder).values()) == {file.name for file in folder.glob("*.safetensors")}
    assert len(set(index_of(folder).values())) > 4
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    assert model.dtype == torch.float32
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [tokenizer.eos_token_id]
    prompt = tokenizer("a mesh", return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, 6:]
    ours = launcher.generate(runs / "built-in", "a mesh", max_tokens=8, temperature=0)
    assert tokenizer.decode(written, skip_special_tokens=True) == ours


def test_the_command_overwrites_nothing(runs, tmp_path):
    run_forked("export", runs / "built-in", tmp_path / "out", "--dtype", "bf16")
    assert load(tmp_path / "out").dtype == torch.bfloat16
    with pytest.raises(launcher.UsageError, match="overwrites nothing"):
        launcher.export(runs / "llama", tmp_path / "out")
    with pytest.raises(launcher.UsageError, match="Only LoRA"):
        launcher.export(runs / "llama", tmp_path / "adapter", adapter=True)


def test_a_failed_export_leaves_nothing(runs, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "save_file", full_disk)
    with pytest.raises(launcher.RunError, match="No space left"):
        launcher.export(runs / "built-in", tmp_path / "out")
    assert not list(tmp_path.iterdir())
