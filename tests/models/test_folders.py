"""A model folder means what it means to transformers, over families and layouts of the files."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import launcher
from launcher.cli.subcommands import config_to_score
from launcher.modeling.build import build_spec
from launcher.modeling.source import ModelFolder
from launcher.train.commands import evaluate
from launcher.train.run import run
from tests.models import layouts as lay
from tests.models.families import MULTIMODAL, save_family
from tests.models.hybrids import HYBRIDS
from tests.models.zoo import EXPERTS, GATED, VOCAB, save_model
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks
from tests.reference import relative_error
from tests.train.runs import attempt, config_of

pytestmark = pytest.mark.slow

TEXT = "Pears ripen off the tree."
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
SIDE_FILES = {"LICENSE": "Terms.", "USE_POLICY.md": "Rules.", "preprocessor_config.json": '{"size": 4}'}
SHAPES = {
    "gpt_oss": {**HYBRIDS["gpt_oss"], "hidden_size": 64, "intermediate_size": 96},
    "qwen3_moe": {**GATED, **EXPERTS, "num_experts": 4, "head_dim": 8},
}
BUILT_IN = ("llama", "qwen2", "qwen3")


def generated_cases():
    """Each layout that suits any family gets a random one. The others have the family that needs them."""
    rng, kinds = random.Random(0), [*BUILT_IN, "gpt2", "gemma2", "mixtral", "deepseek_v3", "gemma3"]
    general = [
        *(lay.sharded, lay.named_weights, lay.variant_beside, lay.stale_shards, lay.single_beside_index),
        *(lay.consolidated_beside, lay.pickled, lay.pickled_shards, lay.compiled_prefix, lay.unused_code),
        lay.value_head,
    ]
    cases = list(zip(rng.sample(kinds, len(kinds)) + rng.sample(kinds, 3), general, strict=True))
    of_llama = (lay.rotary_buffers, lay.versioned_config, lay.partial_rotary, lay.older_rope_keys)
    of_llama += (lay.tied_head_differs, lay.tied_head_differs_in_one_row, lay.fp8_by_tensor)
    cases += [("llama", layout) for layout in of_llama]
    cases += [("qwen2", lay.tied_head_stored), ("qwen2", lay.idle_window), ("gpt2", lay.mask_buffers)]
    cases += [(kind, lay.fp8) for kind in ("qwen3", "qwen3_moe", "gemma3")]
    cases += [("gpt_oss", lay.mxfp4), ("deepseek_v3", lay.as_deepseek), ("qwen3", lay.prediction_module)]
    return {
        f"{kind}-{layout.__name__}": (kind, layout, rng.choice(["hf", "llama"]) if kind in BUILT_IN else "hf")
        for kind, layout in cases
    }


CASES = generated_cases()


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Return a new folder in some layout, and the one from which transformers loads the same model."""
    root = tmp_path_factory.mktemp("folders")
    (root / "rows.jsonl").write_text(json.dumps({"text": TEXT}))

    def make(kind, layout=lay.sharded):
        if not (first := root / kind).exists():
            save_family(first, kind) if kind in MULTIMODAL else save_model(
                first, kind, **SHAPES.get(kind, {})
            )
            lay.edit_json(first / "generation_config.json", eos_token_id=[256, 10])
            for name, content in (SIDE_FILES | {"chat_template.jinja": TEMPLATE}).items():
                (first / name).write_text(content)
        folder = shutil.copytree(first, tmp_path_factory.mktemp(kind) / "model")
        torch.manual_seed(0)
        return folder, layout(folder) or folder

    make.rows = root / "rows.jsonl"
    return make


def load(folder, **options):
    is_multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, attn_implementation="eager", **options)


def training(folder, rows, run_dir, *more):
    steps = (
        "train.seq_len=32 train.global_batch=1 train.steps=1 data.eval_fraction=0 precision=fp32 optim.lr=0"
    )
    words = ["model=hf", f"model.path={folder}", "data=files", f"data.path={rows}", f"run.dir={run_dir}"]
    return launcher.load_config([*words, *steps.split(), "moe.balance=none", *more])


def scoring(folder, rows, *more):
    return config_to_score(
        [str(folder), "data=files", f"data.eval_path={rows}", "precision=fp32", *more], None
    )


def _each(world, jobs):
    return [attempt(*job).value for job in jobs]


def in_turn(*jobs):
    """Return the result or the refusal of each (function, config)."""
    return on_ranks(1, _each, jobs)[0]


@pytest.fixture(scope="module")
def outcomes(make):
    folders, jobs = {}, []
    for name, (kind, layout, code) in CASES.items():
        folder, _ = folders[name] = make(kind, layout)
        jobs.append((run, training(folder, make.rows, folder.parent / "run", f"model={code}")))
    results = in_turn(*jobs)
    assert not [result for result in results if isinstance(result, Exception)]
    return {name: (*folders[name], result.loss) for name, result in zip(CASES, results, strict=True)}


def loss_of(model):
    tokens = torch.tensor([[*TEXT.encode(), 256]])
    return torch.nn.functional.cross_entropy(model(input_ids=tokens).logits[0, :-1], tokens[0, 1:]).item()


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_that_of_the_model_which_transformers_loads(outcomes, name):
    _, plain, loss = outcomes[name]
    assert loss == pytest.approx(loss_of(load(plain)), rel=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_an_export_after_no_learning_equals_its_source(outcomes, name):
    folder, plain, _ = outcomes[name]
    out = launcher.export(folder.parent / "run", folder.parent / "out")
    source, exported = load(plain), load(out)
    torch.testing.assert_close(exported.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert loss_of(exported) == loss_of(source)
    assert exported.generation_config.eos_token_id == source.generation_config.eos_token_id == [256, 10]
    before, after = AutoTokenizer.from_pretrained(plain), AutoTokenizer.from_pretrained(out)
    assert after(TEXT).input_ids == before(TEXT).input_ids
    assert after.chat_template == before.chat_template == TEMPLATE
    assert {name: (out / name).read_text() for name in SIDE_FILES} == SIDE_FILES

    stored, written = lay.read_tensors(plain), lay.read_tensors(out)
    for key in stored:
        if any(part in key for part in ("mtp.", "v_head.", "model.layers.2.")):
            assert torch.equal(written[key], stored[key])
    settings = (out / "config.json").read_text()
    assert not [word for word in ("quantization", "transformers_weights", "auto_map") if word in settings]
    assert not {"hf_quant_config.json", "params.json", "config.4.0.0.json"} & {x.name for x in out.iterdir()}


def spec_of(folder, *more):
    config = launcher.load_config(["model=hf", f"model.path={folder}", "train.seq_len=32", *more])
    return build_spec(config, VOCAB)


def first_tensor(folder, *more):
    return spec_of(folder, *more).weights("lm_head.weight", (slice(0, 1), slice(0, 1)))


def biases_without_the_key(folder):
    keys = [f"model.layers.{layer}.self_attn.{x}_proj.bias" for layer in (0, 1) for x in "qkvo"]
    lay.add_tensors(folder, dict.fromkeys(keys, torch.ones(32)))


def fp8_without_scales(folder):
    lay.fp8(folder)
    lay.write(folder, {key: x for key, x in lay.take_tensors(folder).items() if "scale" not in key})


def fp8_with_another_block(folder):
    lay.fp8(folder)
    lay.configure(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})


def quantised(**settings):
    return lambda folder: lay.configure(folder, **settings)


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        (
            "llama",
            biases_without_the_key,
            r"8 tensors .*0\.self_attn\.k_proj\.bias.*1\.self_attn\.v_proj\.bias",
        ),
        ("llama", lay.fewer_layers_in_config, r"9 tensors .* model\.layers\.1\."),
        ("llama", lay.norms_without_a_place, r"k_norm.* model\.overrides"),
        ("llama", lay.unmerged_lora_layers, "lora_A"),
        ("qwen2", lay.classifier, r"model\.skip_tensors=\['score\.weight'\]"),
        ("llama", lay.no_head, r"needs lm_head\.weight"),
        ("llama", lay.variant_alone, r"has model\.fp16\.safetensors"),
        ("llama", lay.rank_files, "distributed checkpoint"),
        ("llama", lay.int8_without_config, "with bitsandbytes"),
        ("llama", fp8_without_scales, "in fp8 without its scales"),
        ("llama", fp8_with_another_block, "weight_block_size"),
        ("llama", quantised(quantization_config={"quant_method": "gptq"}), "with gptq"),
        ("llama", quantised(quantization={"bits": 4, "group_size": 64}), "with MLX"),
        (
            "llama",
            quantised(quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"}),
            "NVFP4",
        ),
        (
            "gemma3",
            lambda folder: lay.add_tensors(folder, {"language_model.model.layers.0.gain": torch.ones(1)}),
            r"1 tensor .*layers\.0\.gain",
        ),
    ],
)
def test_what_cannot_be_accounted_for_is_refused(make, kind, layout, message):
    with pytest.raises(launcher.UsageError, match=message):
        first_tensor(make(kind, layout)[0])


def test_tensors_are_left_out_where_the_user_says_so(make):
    expected = first_tensor(make("llama")[0])
    folder, _ = make("llama", biases_without_the_key)
    assert first_tensor(folder, "model.skip_tensors=['*.bias']") == expected
    assert first_tensor(make("llama")[0], "model.overrides.num_hidden_layers=1") == expected


def test_fp8_is_read_as_transformers_dequantises_it(make):
    """It takes only blocks that divide the matrices."""
    folder, _ = make("qwen3", lambda folder: lay.fp8(folder, (16, 8)))
    tensors = ModelFolder(launcher.load_config(["model=hf", f"model.path={folder}"]).model).read_tensors()
    found = {key: tensor.read(()) for key, tensor in tensors.items()}
    torch.testing.assert_close(found, dict(load(folder, dtype=torch.float32).state_dict()), rtol=0, atol=0)


def _errors_of_slices(world, config, expected):
    model = build(world, config)
    return {name: relative_error(p, torch.tensor(expected[name])) for name, p in model.parameters.items()}


def test_each_rank_dequantises_its_own_slice(outcomes):
    jobs = {}
    for name, mesh in [
        ("deepseek_v3-as_deepseek", "mesh.ep=2"),
        ("qwen3_moe-fp8", "fsdp.shard_dim=largest"),
        ("qwen3-fp8", "mesh.tp=2"),
        ("gpt_oss-mxfp4", "mesh.ep=2"),
        ("gpt_oss-mxfp4", "fsdp.shard_dim=largest"),
    ]:
        folder, plain, _ = outcomes[name]
        config = launcher.load_config(["model=hf", f"model.path={folder}", "train.seq_len=32", mesh])
        expected = {key: tensor.numpy() for key, tensor in load(plain).state_dict().items()}
        jobs[f"{name} {mesh}"] = _errors_of_slices, config, expected
    for errors in on_ranks(4, run_cases, jobs, timeout=200):
        assert errors.keys() == jobs.keys()
        assert not {(case, name) for case in errors for name, error in errors[case].items() if error}


def test_a_slice_may_begin_and_end_inside_a_block(outcomes):
    rng = random.Random(0)
    for name in ("deepseek_v3-as_deepseek", "gpt_oss-mxfp4"):
        folder, plain, _ = outcomes[name]
        weights = spec_of(folder).weights
        for key, whole in load(plain).named_parameters():
            region = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in whole.shape)
            assert torch.equal(weights(key, region), whole[region])


def test_a_narrow_export_keeps_in_fp32_what_transformers_does(outcomes, tmp_path):
    folder, plain, _ = outcomes["deepseek_v3-as_deepseek"]
    out = launcher.export(folder.parent / "run", tmp_path / "out", dtype="bf16")
    expected = load(plain, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(load(out).state_dict(), expected, rtol=0, atol=0)
    wide = {key for key, tensor in lay.read_tensors(out).items() if tensor.dtype == torch.float32}
    names = ("weight", "e_score_correction_bias")
    assert wide == {f"model.layers.{layer}.mlp.gate.{name}" for layer in (1, 2) for name in names}


def test_the_built_in_moe_keeps_its_routers_in_fp32_too(corpus, tmp_path):
    in_turn((run, config_of(corpus, f"model.experts=4 train.steps=1 run.dir={tmp_path / 'run'}")))
    out = launcher.export(tmp_path / "run", tmp_path / "out", dtype="bf16")
    stored, loaded = lay.read_tensors(out), load(out).state_dict()
    assert {key: x.dtype for key, x in stored.items() if key in loaded} == {
        key: x.dtype for key, x in loaded.items() if key in stored
    }
    assert stored["model.layers.0.mlp.gate.weight"].dtype == torch.float32


def test_prediction_layers_grow_with_the_vocabulary_or_are_not_announced(make, tmp_path):
    folder, _ = make("deepseek_v3", lay.prediction_layer)
    in_turn((run, training(folder, make.rows, tmp_path / "run", "data.special_tokens=[xx,yy,zz]")))
    grown = lay.read_tensors(launcher.export(tmp_path / "run", tmp_path / "grown"))
    assert grown["model.layers.2.shared_head.head.weight"].shape == grown["lm_head.weight"].shape == (260, 32)
    shutil.rmtree(folder)
    out = launcher.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0
    assert (out / "LICENSE").read_text() == "Terms."


@pytest.mark.exhaustive
def test_an_export_is_read_back_from_its_url(outcomes, make, s3, tmp_path):
    folder, _, loss = outcomes["llama-tied_head_differs"]
    url = f"{s3.url}/model"
    launcher.export(folder.parent / "run", url)
    scores = [(evaluate, scoring(path, make.rows)) for path in (url, folder)]
    scored, of_source, trained = in_turn(*scores, (run, training(url, make.rows, tmp_path / "run")))
    assert scored == of_source
    assert scored["eval_loss"] == trained.loss == pytest.approx(loss, rel=1e-6)
    out = launcher.export(tmp_path / "run", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert (out / "LICENSE").exists()

    (shard,) = (name for name in s3.files.ls(url) if name.endswith(".safetensors"))
    lay.write(out, lay.halved(lay.take_tensors(out)))
    s3.files.pipe_file(shard, Path(out / lay.SINGLE).read_bytes())  # of the same size
    assert first_tensor(url) == first_tensor(out)
