"""Whole runs of QLoRA: each objective on any mesh, exports, and stages that start from another run."""

import pytest
import torch

import launcher
from launcher.storage.rundir import read_records
from tests.forked import run_forked
from tests.models.zoo import load, save_model
from tests.ranks import on_ranks
from tests.rl.support import HERE, prompts, write
from tests.support import training_rows

pytestmark = pytest.mark.slow

STEPS = (
    "train.steps=3 train.global_batch=6 train.seq_len=48 schedule=constant schedule.warmup=0 optim.eps=0.01 "
    "optim.lr=0.05 train.compile=false precision=fp32 log.every=1"
)
TOKENS = torch.arange(40, 60)[None]


def _run_each(world, lines):
    for line in lines:
        config = world.run_on_rank0(lambda line=line: launcher.load_config(line.split()))
        launcher.Trainer(config).run()


def train(*lines, ranks=1, device="cpu"):
    on_ranks(ranks, _run_each, [f"{line} run.device={device}" for line in lines], device=device)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), "qwen2")


@pytest.fixture(scope="module")
def recipes(base, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pairs = write(
        folder / "pairs.jsonl", [{"prompt": f"{n}", "chosen": "1", "rejected": "2"} for n in range(99)]
    )
    model, lora = f"model=hf model.path={base} {STEPS}", "lora.rank=2 lora.quantize=nf4 lora.token_ids=[]"
    experts = save_model(folder / "experts", "mixtral", num_local_experts=6)
    return {
        "full": f"{model} {' '.join(corpus)}",
        "sft": f"{model} {lora} {' '.join(corpus)}",
        "dpo": f"{model} {lora} objective=dpo data=files data.path={pairs} data.packing=none",
        "grpo": f"{model} {lora} model.path={experts} objective=grpo objective.rewards=[{HERE}:remainder] "
        f"objective.beta=0.1 objective.group_size=2 rollout.max_tokens=6 data=files data.chat=false "
        f"data.path={write(folder / 'prompts.jsonl', prompts(40))} data.eval_fraction=0",
    }


@pytest.fixture(scope="module")
def alone(recipes, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    train(*(f"{line} run.dir={root / name}" for name, line in recipes.items()))
    return root


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_that_resumes_on_another_mesh_equals_one_process(recipes, alone, tmp_path, device):
    meshes = {
        "sft": "mesh.pp=2",
        "dpo": "mesh=fsdp_cp offload=cpu",
        "grpo": "mesh=fsdp_ep rollout.gather=each_token",
    }
    starts = [
        f"{recipes[name]} {mesh} train.stop_at=2 run.dir={tmp_path / name}" for name, mesh in meshes.items()
    ]
    train(*starts, ranks=2, device=device)
    train(
        *(f"resume={tmp_path / name} mesh=fsdp rollout.gather=auto run.trust_code=true" for name in meshes),
        ranks=3,
        device=device,
    )
    for name in meshes:
        for row, wanted in zip(training_rows(tmp_path / name), training_rows(alone / name), strict=True):
            assert row["batch_id"] == wanted["batch_id"] and row.get("logprob_difference", 0) < 1e-5
            assert row["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=1e-4), name


def eval_loss(run):
    return read_records(run / "metrics.jsonl")[-1]["eval_loss"]


def test_both_exports_are_the_model_that_was_trained(base, corpus, alone, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    merged = launcher.export(alone / "sft", tmp_path / "merged")
    adapter = launcher.export(alone / "sft", tmp_path / "adapter", adapter=True)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits)
    # In eval mode, bitsandbytes takes a bf16 kernel on some processors.
    expected = peft.PeftModel.from_pretrained(quantised, adapter).train()(TOKENS).logits
    torch.testing.assert_close(load(merged)(TOKENS).logits, expected, atol=1e-5, rtol=1e-4)
    on_full_base = peft.PeftModel.from_pretrained(load(base), adapter)(TOKENS).logits
    assert (on_full_base - expected).abs().max() > 0.01

    scoring = [*corpus, "train.seq_len=48", "run.device=cpu"]
    for model, more in ((merged, []), (adapter, []), (adapter, ["lora.rank=2"])):
        found = launcher.evaluate(model, [*scoring, *more])["eval_loss"]
        assert found == pytest.approx(eval_loss(alone / "sft"), rel=1e-5)
    sampling = {"max_tokens": 8, "temperature": 0}
    texts = {launcher.load(model).generate("mesh", **sampling) for model in (alone / "sft", merged)}
    assert (
        f"{texts.pop()}"
        in run_forked("generate", alone / "sft", "mesh", "--max-tokens=8", "--temperature=0", "offload=cpu")
        and not texts
    )


def test_a_stage_quantises_the_run_that_it_starts_from(recipes, corpus, alone, tmp_path):
    export = launcher.export(alone / "full", tmp_path / "export")
    stage = f"{recipes['sft']} train.init_from={alone / 'full'} run.dir={tmp_path / 'stage'}"
    train(
        f"{recipes['sft']} model.path={export} run.dir={tmp_path / 'expected'}",
        f"{stage} train.stop_at=2",
        ranks=2,
    )
    train(
        f"resume={tmp_path / 'stage'}",
        f"{recipes['full']} train.init_from={tmp_path / 'stage'} optim.lr=0 run.dir={tmp_path / 'next'}",
    )
    expected = pytest.approx(eval_loss(tmp_path / "expected"), rel=1e-5)
    assert eval_loss(tmp_path / "stage") == expected and eval_loss(tmp_path / "next") == expected
    ours, theirs = (
        load(launcher.export(tmp_path / name, tmp_path / f"{name}.hf")) for name in ("stage", "expected")
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)
    texts = {
        launcher.load(tmp_path / name).generate("mesh", temperature=0, max_tokens=8)
        for name in ("stage", "expected")
    }
    assert len(texts) == 1
