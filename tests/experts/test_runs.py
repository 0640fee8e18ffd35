"""Whole runs of mixtures: resuming on other meshes, exports, LoRA and refusals."""

from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.weights import load_parameters
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.exporting.export import export_run
from launcher.modeling.build import build_spec
from launcher.modeling.spec import allocate
from launcher.parallel.context import Layout
from launcher.planner.cluster import Cluster
from launcher.planner.memory import peak_memory
from launcher.planner.search import Planner
from launcher.train.run import run as run_one
from launcher.verify.plain import PlainTrainer
from tests.experts.cases import configure, rows
from tests.models.zoo import load
from tests.ranks import on_ranks
from tests.reference import part_of
from tests.support import training_rows
from tests.train.runs import train

pytestmark = pytest.mark.slow

MIXTURE = "model=tiny_moe model.expert_dim=24 optim.lr=0.01 schedule.warmup=0 data.eval_fraction=0.001"
WAYS = {
    "loss": f"{MIXTURE} moe.weight=0.1 model.qk_norm=true",
    "bias": f"{MIXTURE} moe.balance=bias moe.weight=0.02 model.shared_experts=2 model.qkv_bias=true",
    "single": f"{MIXTURE} model.active_experts=1 model.tie_embeddings=false optim=muon",
}
TOKENS = torch.randint(256, (2, 19), generator=torch.Generator().manual_seed(0))


def logits_of_run(folder):

    config, checkpoint = load_config([f"resume={folder}"]), find_checkpoint(str(folder))
    spec = build_spec(config, checkpoint.vocab_size)
    allocate(spec.network, torch.device("cpu"))
    load_parameters(dict(spec.network.named_parameters()), spec, checkpoint)
    hidden = spec.forward(spec.network.eval(), TOKENS, Layout.whole(torch.arange(19).expand(2, -1)))
    return spec.network.lm_head(hidden) * spec.logit_scale


def export(run, out, **options):
    return str(export_run(load_config([f"resume={run}"]), out, **options))


def succeed(*args, **options):
    outcomes = train(*args, **options)
    for outcome in outcomes:
        assert not isinstance(outcome.value, Exception), outcome.value
    return outcomes


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    succeed([], *(f"{words} run.dir={root}/{way}-alone" for way, words in WAYS.items()))
    first = "mesh.ep=4 mesh.cp=2 train.micro_batch=1 train.stop_at=2"
    succeed(
        [],
        *(f"{words} {first} run.dir={root}/{way}" for way, words in WAYS.items()),
        *(f"resume={root}/{way} mesh.cp=1 mesh.pp=2 mesh.ep=2 train.stop_at=4" for way in WAYS),
        ranks=4,
    )
    succeed([], *(f"resume={root}/{way} mesh.pp=1" for way in WAYS))  # the stored `ep` does not fit
    return root


@pytest.mark.parametrize("way", WAYS)
def test_a_run_goes_on_with_another_ep_as_one_process_does(runs, way):
    found, expected = (
        [
            [row[key] for key in ("loss", "grad_norm", "moe_imbalance")]
            for row in training_rows(run)
            if "loss" in row
        ]
        for run in (runs / way, runs / f"{way}-alone")
    )
    assert len(found) == 6
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_an_export_gives_the_runs_logits(runs, way, tmp_path):
    model = load(export(runs / way, tmp_path / "out"))
    torch.testing.assert_close(model(TOKENS).logits, logits_of_run(runs / way), atol=1e-5, rtol=0)
    assert model.model.layers[0].mlp.gate.e_score_correction_bias.any() == (way == "bias")


def test_the_balancing_loss_of_one_row_is_transformers(families):
    config = configure(
        "qwen3_moe model.overrides.output_router_logits=true model.overrides.router_aux_loss_coef=0.5",
        families,
    )
    plain, row = PlainTrainer(build_spec(config, 0), config, torch.device("cpu"), None), part_of(rows(), [0])
    model = load(families["qwen3_moe"], experts_implementation="eager")
    out = model(torch.from_numpy(row.tokens), output_router_logits=True)
    balancing = sum(load_balancing_loss_func((logits,), 4, 2) for logits in out.router_logits) / 2
    loss = torch.nn.functional.cross_entropy(out.logits[0], torch.from_numpy(row.labels[0])) + 0.5 * balancing
    loss.backward()
    assert plain.forward_backward(row) == pytest.approx(loss.item(), rel=1e-6)
    name = "model.layers.0.mlp.gate.weight"
    torch.testing.assert_close(plain.parameters[name].grad, model.get_parameter(name).grad)


LORA = {
    "qwen3_moe": "",
    "granitemoe": "lora.dropout=0.1",
    "deepseek_v3": "lora.targets=[gate_proj,up_proj]",
    "mixtral": "lora.targets=[w2,gate]",
}


@pytest.fixture(scope="module")
def tuned(families, tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")

    base = "model=hf train.seq_len=32 train.global_batch=4 train.steps=3 mesh.ep=2"
    base += " schedule.warmup=0 optim.lr=0.02 data.eval_fraction=0"
    lines = [f"{base} model.path={families[kind]} run.dir={root}/{kind}" for kind in LORA]
    lines += [f"{line}-lora lora.rank=2 {words}" for line, words in zip(lines, LORA.values(), strict=True)]
    on_ranks(2, run_all, [load_config([*line.split(), "run.device=cpu"]) for line in lines])
    return root


def run_all(world, configs):
    for config in configs:
        run_one(config)


@pytest.mark.parametrize("kind", LORA)
def test_a_published_mixture_exports_under_its_own_names(tuned, families, kind, tmp_path):

    def names(folder):
        return {key for file in Path(folder).glob("*.safetensors") for key in load_file(file)}

    out = export(tuned / kind, tmp_path / "out")
    assert names(out) == names(families[kind])
    torch.testing.assert_close(load(out)(TOKENS).logits, logits_of_run(tuned / kind), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", LORA)
def test_lora_on_experts_is_pefts_merged_or_as_an_adapter(tuned, families, kind, tmp_path):
    run = tuned / f"{kind}-lora"
    expected, base = logits_of_run(run), load(families[kind])
    assert (expected - base(TOKENS).logits).abs().max() > 1e-2
    adapted = peft.PeftModel.from_pretrained(base, export(run, tmp_path / "adapter", adapter=True))
    for model in (adapted, load(export(run, tmp_path / "merged"))):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_lora_trains_as_many_parameters_as_pefts_all_linear(families, kind):
    ours = build_spec(configure(f"{kind} lora.rank=2", families), 0).network
    theirs = peft.get_peft_model(load(families[kind]), peft.LoraConfig(r=2, target_modules="all-linear"))
    assert (
        sum(p.numel() for p in ours.parameters() if p.requires_grad)
        == theirs.get_nb_trainable_parameters()[0]
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("qwen3_moe moe.balance=bias", "no bias that an export could keep; use moe.balance=loss"),
        ("qwen3_moe moe.weight=0.1", "nothing balances here; add moe.balance=loss"),
        ("qwen3_moe lora.rank=2 lora.targets=[gate_proj]", "name both gate_proj and up_proj"),
        ("built-in model.active_experts=4", "choose among the 4 of model.experts"),
        ("built-in model.experts=null", "model.expert_dim has no effect without experts"),
        ("built-in model.experts=null model.expert_dim=null moe.balance=loss", "no experts to balance"),
    ],
)
def test_what_cannot_be_done_is_refused(families, case, message):
    with pytest.raises(UsageError, match=message):
        build_spec(configure(case, families), 0)


def test_the_planner_knows_experts():
    config = load_config(["model=qwen3_30b_a3b", "model.layers=2", "mesh=fsdp_ep", "train.seq_len=4096"])
    cluster = Cluster.from_plan(replace(config.plan, device="h100"), 16, torch.device("cpu"))
    planner = Planner(config, cluster, {f"mesh.{name}" for name in vars(config.mesh)})
    shapes = planner.shapes(16)
    assert [shape.ep for shape in shapes] == [2, 4, 8, 16]
    memories = [peak_memory(planner.strategy(config, shape))[0] for shape in shapes]
    assert memories[0].peak > memories[-1].peak
    assert {memory.optimizer for memory in memories} == {round(8 * planner.partition.size / 16)}
    # MFU counts the 8 experts of 128 that a token uses, and not the embedding.
    active = planner.partition.size - planner.partition.expert_size * 120 // 128 - 151936 * 2048
    assert planner.spec.flops().per_token == pytest.approx(6 * active, rel=1e-4)


def test_a_mesh_that_cannot_spread_the_experts_is_refused(tmp_path):
    lines = ["mesh=fsdp_ep", f"{MIXTURE} model.experts=3 mesh.ep=2", f"{MIXTURE} mesh=ddp mesh.ep=2"]
    found = train([], *(f"{line} run.dir={tmp_path}/{n}" for n, line in enumerate(lines)), ranks=2)
    causes = (
        "has no experts that can be spread",
        "does not divide the model's 3 experts",
        "the 1 rank that shard",
    )
    for outcome, cause in zip(found, causes, strict=True):
        assert cause in str(outcome.value)
