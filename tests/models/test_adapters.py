"""peft adapters as `model.path`, merged and continued, against peft itself."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import launcher
from launcher.config.hydra.compose import load_stored_config
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.modeling.build import build_spec
from launcher.parallel.context import Layout
from launcher.train.commands import evaluate
from launcher.train.run import run
from tests.data.test_network import files_of
from tests.forked import run_forked
from tests.models import layouts as lay
from tests.models.families import load_whole
from tests.models.test_folders import TEXT, in_turn, loss_of, scoring
from tests.models.zoo import load
from tests.ranks import on_ranks
from tests.reference import plain_network
from tests.released.support import STORED
from tests.support import training_rows
from tests.train.runs import attempt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.tensor([list(b"a mesh of ranks")])
ALL, QV = {"target_modules": "all-linear"}, {"target_modules": ["q_proj", "v_proj"]}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CONTINUED = {
    "all-linear": ("llama", ALL),
    "regex": ("llama", {"target_modules": r".*\.0\..*(q|up)_proj"}),
    "some-layers": ("llama", {**QV, "layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "rslora": ("llama", {**QV, "use_rslora": True}),
    "patterns": (
        "llama",
        {**QV, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"0\.self_attn.q_proj": 1}},
    ),
    "saved": ("llama", {**QV, "modules_to_save": ["norm", "lm_head"]}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-ends": ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-saved": ("qwen2", {**QV, "modules_to_save": ["lm_head"]}),
    "tokens": ("llama", {**QV, "trainable_token_indices": {"embed_tokens": [97, 32], "lm_head": [101]}}),
    "tied-tokens": ("qwen2", {**QV, "trainable_token_indices": [97, 32]}),
    "grown": ("qwen2", {**QV, "vocab_size": 264}),
    "shrunk": ("llama", {**QV, "vocab_size": 257, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "experts-by-old-names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "transposed-experts": ("gpt_oss", {**QV, "target_parameters": [f"1.{name}" for name in STACKS]}),
    "multimodal": ("gemma3", QV),
}
ONLY_MERGED = {
    "use_dora": ("llama", {**ALL, "use_dora": True}),
    "use_dora-conv1d": ("gpt2", {"target_modules": ["c_fc"], "use_dora": True}),
    "bias": ("qwen2", {**QV, "bias": "all"}),
    "ensure_weight_tying": (
        "qwen2",
        {**QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


def save_adapter(folder, base, vocab_size=None, **options):
    """Return peft's model, with random values wherever training on text would change them."""
    torch.manual_seed(0)
    model = load_whole(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM", **options})
    model = peft.get_peft_model(model, settings).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "vision" not in name:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model


def spec_of(folder, *more):
    return build_spec(
        launcher.load_config(["model=hf", f"model.path={folder}", "train.seq_len=32", *more]), 0
    )


def assert_computes(spec, model):
    network = plain_network(spec).eval()
    hidden = spec.forward(network, TOKENS, Layout.whole(torch.arange(TOKENS.shape[1])[None]))
    torch.testing.assert_close(network.lm_head(hidden), model(input_ids=TOKENS).logits, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", CONTINUED | ONLY_MERGED)
def test_an_adapter_computes_what_it_does_in_peft(families, tmp_path, name):
    kind, options = (CONTINUED | ONLY_MERGED)[name]
    model = save_adapter(tmp_path, families[kind], **options)
    assert_computes(spec_of(tmp_path), model)
    if name in ONLY_MERGED:
        with pytest.raises(launcher.UsageError, match=rf"{name.partition('-')[0]}=.*lora\.save_base=true"):
            spec_of(tmp_path, "lora.rank=4")
        assert_computes(spec_of(tmp_path, "lora.rank=2", "lora.save_base=true"), model)
        return
    spec = spec_of(tmp_path, "lora.rank=4")
    assert_computes(spec, model)
    if "tokens" not in name and name != "multimodal":  # a run trains both ends' rows, and no tower
        ours = sum(p.numel() for p in spec.network.parameters() if p.requires_grad)
        assert ours == model.get_nb_trainable_parameters()[0]


def test_the_built_in_decoder_takes_an_adapter_in_a_pickle(families, tmp_path):
    model = save_adapter(tmp_path, families["qwen2"], **ALL, modules_to_save=["norm"])
    file = tmp_path / "adapter_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    for more in ([], ["lora.rank=4"]):
        assert_computes(spec_of(tmp_path, "model=llama", *more), model)


def test_an_adapter_from_when_each_expert_was_a_layer(families, tmp_path):
    save_adapter(tmp_path, families["mixtral"], **QV)
    lay.edit_json(tmp_path / "adapter_config.json", target_modules=["w1", "w2", "w3"])
    merged, factors = shutil.copytree(families["mixtral"], tmp_path / "merged"), {}
    tensors = lay.take_tensors(merged)
    for key in [key for key in tensors if ".experts." in key]:
        a, b = torch.randn(4, tensors[key].shape[1]) / 9, torch.randn(len(tensors[key]), 4) / 9
        module = f"base_model.model.{key.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        tensors[key] += 3 * b @ a
    lay.write(merged, tensors)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    for more in ([], ["lora.rank=4"]):
        assert_computes(spec_of(tmp_path, *more), load(merged))


@pytest.fixture(scope="module")
def adapter(families, tmp_path_factory):
    """A folder with no tokenizer, and peft's model."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(folder, families["llama"], **QV, lora_dropout=0.1, modules_to_save=["norm"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type=SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication="),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens="),
        ({"lora_bias": True}, "lora_bias=true"),
        ({"use_the_next_idea": True}, "use_the_next_idea=true"),
        ({"r": 8}, "do not fit r=8"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its target_modules leave out"),
        ({"base_model_name_or_path": "/gone"}, r"Cannot open /gone, the base .* model\.base"),
    ],
)
def test_other_options_are_refused_by_name(adapter, tmp_path, changes, message):
    folder = shutil.copytree(adapter[0], tmp_path / "copy")
    lay.edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(launcher.UsageError, match=message):
        spec_of(folder)


def test_a_base_that_has_moved_is_named(adapter, families, tmp_path):
    folder = shutil.copytree(adapter[0], tmp_path / "copy")
    lay.edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone", a_new_option=None)
    assert_computes(spec_of(folder, f"model.base={families['llama']}"), adapter[1])
    with pytest.raises(launcher.UsageError, match="is none"):
        spec_of(families["llama"], f"model.base={families['llama']}")


def test_a_recipes_keys_yield_and_the_users_win_or_are_refused(adapter):
    folder, model = adapter
    lora = spec_of(folder, "recipe=lora", "data.path=x").lora
    assert (lora.rank, lora.alpha, lora.dropout, lora.targets) == (4, 12, 0.1, ["q_proj", "v_proj"])
    spec = spec_of(
        folder, "lora.rank=4", "lora.alpha=2", "lora.dropout=0", "lora.targets=[q_proj,v_proj,up_proj]"
    )
    assert (spec.lora.alpha, spec.lora.dropout) == (2, 0)
    assert_computes(spec, model)
    for words in ("lora.rank=16", "lora.targets=[q_proj]", "lora.modules_to_save=[lm_head]"):
        with pytest.raises(launcher.UsageError, match=rf"{words.partition('=')[0]} (is 16|leaves out)"):
            spec_of(folder, "recipe=lora", "data.path=x", words)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    file = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    file.write_text(json.dumps({"text": TEXT}))
    return file


def command(path, rows, run_dir, *more):
    steps = (
        "train.seq_len=32 train.global_batch=2 train.steps=3 data.eval_fraction=0 precision=fp32 log.every=1"
    )
    words = [f"model.path={path}", f"data.path={rows}", f"run.dir={run_dir}", "schedule.warmup=0"]
    return ["recipe=lora", *words, *steps.split(), "optim.lr=0.01", *more]


def test_an_adapter_beside_the_weights_is_applied_as_by_transformers(families, rows, tmp_path):
    folder = shutil.copytree(families["llama"], tmp_path / "model")
    save_adapter(folder, folder, **ALL)
    scores = in_turn(
        (evaluate, scoring(folder, rows)), (evaluate, scoring(folder, rows, "model.use_adapter=false"))
    )
    expected = [loss_of(load(folder)), loss_of(load(families["llama"]))]
    assert [score["eval_loss"] for score in scores] == pytest.approx(expected, rel=1e-6)
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)


def _train_each(world, commands):
    return [attempt(run, world.run_on_rank0(lambda: launcher.load_config(words))).value for words in commands]  # noqa: B023


TRAINED = ("patterns", "tied-tokens", "grown", "tied-ends", "experts")


@pytest.fixture(scope="module")
def runs(families, rows, tmp_path_factory):
    """Each adapter trains on for three steps on two ranks. `halted` does so in two launches."""
    root, models, commands = tmp_path_factory.mktemp("continued"), {}, []
    for name in TRAINED:
        kind, options = CONTINUED[name]
        models[name] = save_adapter(root / name, families[kind], **options)
        commands.append(command(root / name, rows, root / f"run-{name}", "moe.balance=none"))
    halted = command(root / "patterns", rows, root / "halted")
    commands += [[*halted, "train.stop_at=1"], halted]
    commands.append(command(root / "tied-ends", rows, root / "whole", "lora.rank=null", "optim.lr=0"))
    results = on_ranks(2, _train_each, commands, timeout=300)[0]
    assert not [result for result in results if isinstance(result, Exception)]
    return root, models


@pytest.mark.parametrize("name", TRAINED)
def test_training_continues_and_its_exports_load_in_peft_and_here(runs, tmp_path, name):
    root, models = runs
    losses = [row["loss"] for row in training_rows(root / f"run-{name}")]
    assert losses[0] == pytest.approx(loss_of(models[name]), rel=1e-5)
    assert losses[2] < losses[0]
    merged = load(launcher.export(root / f"run-{name}", tmp_path / "merged"))
    assert loss_of(merged) < losses[2]
    out = launcher.export(root / f"run-{name}", tmp_path / "adapter", adapter=True)
    base = load(json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"])
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    assert loss_of(peft.PeftModel.from_pretrained(base, out)) == pytest.approx(loss_of(merged), rel=1e-5)
    for more in ([], ["lora.rank=4"]):
        assert_computes(spec_of(out, *more), merged)


def test_a_continued_adapter_resumes_generates_and_is_planned(runs, rows):
    root, _ = runs
    whole, resumed = ([row["loss"] for row in training_rows(root / x)] for x in ("run-patterns", "halted"))
    assert resumed == whole
    assert load_stored_config(root / "halted").lora.rank == 4
    texts = [
        launcher.generate(root / x, "Pears", max_tokens=4, temperature=0) for x in ("run-patterns", "halted")
    ]
    assert texts[0] == texts[1]
    assert "GiB" in run_forked("plan", *command(root / "patterns", rows, root / "planned"))


def test_a_run_of_the_merged_model_needs_the_adapter_no_more(runs, tmp_path):
    root, models = runs
    moved = (root / "tied-ends").rename(tmp_path / "moved")
    try:
        out = launcher.export(root / "whole", tmp_path / "out")
    finally:
        moved.rename(root / "tied-ends")
    assert not (out / "adapter_config.json").exists()
    assert loss_of(load(out)) == pytest.approx(loss_of(models["tied-ends"]), rel=1e-5)
    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == list(TEXT.encode())


def test_a_later_stage_starts_from_the_continued_adapter(runs, rows, tmp_path):
    source = runs[0] / "run-tied-ends"
    stages = {"same": [], "other": ["lora.rank=2"], "whole": ["lora.rank=null"]}
    words = ["recipe=lora", f"train.init_from={source}", f"data.path={rows}", "train.seq_len=32"]
    words += ["train.steps=1", "train.global_batch=1", "data.eval_fraction=0", "precision=fp32"]
    configs = [launcher.load_config([*words, f"run.dir={tmp_path / x}", *more]) for x, more in stages.items()]
    expected = loss_of(load(launcher.export(source, tmp_path / "out")))
    assert [result.loss for result in in_turn(*((run, x) for x in configs))] == pytest.approx([expected] * 3)


def test_an_adapter_on_the_hub_is_pinned_with_its_base(hub, families, rows, tmp_path):
    model = save_adapter(tmp_path / "adapter", families["llama"], **QV)
    lay.edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="someone/base")
    base = files_of(families["llama"]) | {"LICENCE.txt": b"Terms."}
    commits = hub.push("someone/adapter", files_of(tmp_path / "adapter")), hub.push("someone/base", base)
    words = command("someone/adapter", rows, tmp_path / "run", "train.steps=1", "optim.lr=0")
    assert launcher.Trainer(launcher.load_config(words)).run().loss == pytest.approx(loss_of(model))
    assert load_stored_config(tmp_path / "run").model.pins == [
        f"someone/{name}@main:{commit}" for name, commit in zip(("adapter", "base"), commits, strict=True)
    ]
    for name in ("someone/adapter", "someone/base"):
        hub.push(name, {"README.md": b"Withdrawn."})
    hub.new_node()
    out = launcher.export(tmp_path / "run", tmp_path / "out")
    assert loss_of(load(out)) == pytest.approx(loss_of(model))
    assert (out / "LICENCE.txt").read_text() == "Terms."


def test_an_adapter_with_its_own_tokenizer_stops_as_its_base_does(families, tmp_path):
    base = shutil.copytree(families["llama"], tmp_path / "base")
    lay.edit_json(base / "generation_config.json", eos_token_id=[256, 10])
    save_adapter(tmp_path / "adapter", base, **QV)
    AutoTokenizer.from_pretrained(base, chat_template="{{ messages }}").save_pretrained(tmp_path / "adapter")
    tokenizer = open_tokenizer(launcher.load_config(["model=hf", f"model.path={tmp_path / 'adapter'}"]))
    assert (tokenizer.is_chat, tokenizer.stop_ids) == (True, [256, 10])


def test_a_released_run_stays_the_model_that_it_began_as(tmp_path, monkeypatch):
    """That release ignored an adapter beside the base's weights, and tensors that had no place."""
    for name in ("lora", "llama"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    overrides = ["model.path=llama", "run.nproc=null"]
    before = lay.read_tensors(launcher.export("lora", "before", overrides))
    save_adapter(tmp_path / "llama", tmp_path / "llama", **ALL, use_dora=True)
    lay.add_tensors(tmp_path / "llama", {"score.weight": torch.ones(1, 4)})
    after = lay.read_tensors(launcher.export("lora", "after", overrides))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
