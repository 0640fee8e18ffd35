"""Whole runs with a user's code, stopped on one mesh and resumed on another, against plain torch loops."""

import json
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

import launcher
from launcher.modeling.build import build_spec
from tests.extending import user
from tests.extending.plain import TermLayout, documents_of, train_plainly
from tests.ranks import on_ranks
from tests.reference import plain_network
from tests.support import ROOT, training_rows
from tests.train.runs import config_of, train

EXAMPLE = ROOT / "docs/examples/research/my.py"
COMMON = (
    "model.layers=4 model.init_std=0.1 train.seq_len=37 train.global_batch=5 train.micro_batch=1 "
    "train.steps=4 data.packing=fit schedule=constant schedule.warmup=0 train.compile=false"
)
FOCAL = (
    f"objective=custom objective.target={EXAMPLE}:focal objective.args.gamma=2 "
    "optim=custom optim.target=torch.optim.SGD optim.args.momentum=0.9 optim.lr=0.3 optim.weight_decay=0.01 "
    "optim.groups=[{match:embed_tokens.*,lr_scale:0.1}] train.freeze=[layers.0.*] "
    f"callbacks=[{EXAMPLE}:EmbeddingGradient]"
)
DOCUMENTS = (
    f"objective=custom objective.target={user.TARGET}.by_document optim.lr=0.05 "
    f"optim=custom optim.target={user.TARGET}.Lamb model.tie_embeddings=false "
    "train.freeze=[embed_tokens.*,layers.0.*,layers.1.*]"
)
ROUTED = (
    f"model.target={user.TARGET}.Routed objective.z_loss=0.01 optim.lr=0.01 optim.eps=0.01 "
    f"callbacks=[{{target:{user.TARGET}.Shift,args:{{rate:0.1}}}}] "
    "optim.groups=[{match:*.gain,weight_decay:0.5},{match:layers.1.*,lr_scale:2}]"
)
HSDP_CP = "mesh=hsdp_cp mesh.replicate=2 mesh.shard=auto mesh.cp=2"
FRUGAL = "fsdp.reshard_after_forward=true fsdp.accumulate=sharded"
# The recipe, the mesh of its first two steps, and that of the rest.
CASES = {
    "focal tp, pipeline": (FOCAL, "mesh=fsdp_tp", "mesh=fsdp_pp"),
    "focal pipeline, hsdp_cp": (FOCAL, "mesh=fsdp_pp mesh.pp_schedule=interleaved offload=cpu", HSDP_CP),
    "documents ring, frozen stage": (DOCUMENTS, "mesh=fsdp_cp", "mesh=fsdp_pp mesh.cp=2"),
    "documents frozen stage, tp": (
        DOCUMENTS,
        "mesh=fsdp_pp",
        "mesh=fsdp_tp mesh.cp=2 mesh.cp_method=ulysses",
    ),
    "routed hsdp_cp, pipeline": (ROUTED, f"{HSDP_CP} {FRUGAL} recompute=full", "mesh=fsdp_pp"),
    "routed tp, fsdp": (
        ROUTED,
        "mesh=fsdp_tp recompute=selective",
        f"mesh=fsdp fsdp.wrap=FeedForward {FRUGAL}",
    ),
}


def focal_by_transformers(config, steps, vocab_size):
    shape = config.model
    settings = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=shape.dim,
        intermediate_size=shape.ffn_dim,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        rms_norm_eps=1e-5,
        tie_word_embeddings=bool(shape.tie_embeddings),
    )
    network, first = transformers.LlamaForCausalLM(settings), plain_network(build_spec(config, vocab_size))
    groups = []
    for name, parameter in network.named_parameters():
        parameter.data.copy_(first.get_parameter(name.removeprefix("model.")))
        parameter.requires_grad_(not name.startswith("model.layers.0."))
        rates = {"lr": 0.03 if "embed" in name else 0.3, "weight_decay": 0 if "norm" in name else 0.01}
        groups.append({"params": [parameter], **rates})

    def measure(documents):
        logprob = torch.cat([d.scores(network(d.tokens[None]).logits[0])[0] for d in documents])
        loss = -((1 - logprob.exp()) ** 2) * logprob
        return {"loss": loss.mean(), "confidence": logprob.exp().mean(), "cross_entropy": -logprob.mean()}

    return network, train_plainly(network, torch.optim.SGD(groups, momentum=0.9), steps, measure)


def run_document(network, document):
    layout = TermLayout(torch.arange(len(document.tokens))[None])
    return *document.scores(network.lm_head(network(document.tokens[None], layout))[0]), layout.terms


def documents_plainly(config, steps, vocab_size):
    network = plain_network(build_spec(config, vocab_size))
    trained = [
        p for name, p in network.named_parameters() if not name.startswith(("emb", "layers.0", "layers.1"))
    ]
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0} for p in trained]

    def measure(documents):
        documents = [d for d in documents if (d.labels >= 0).any()]
        logprobs, logsumexps, _ = zip(*(run_document(network, d) for d in documents), strict=True)
        loss = torch.stack([logprob.mean().square() for logprob in logprobs]).mean()
        labels = torch.cat([d.labels for d in documents])
        positions = torch.cat([torch.arange(len(d.labels)) for d in documents])
        numbers = torch.cat([torch.full_like(d.labels, d.number) for d in documents])
        means = {"position": positions, "even": labels % 2 == 0, "document": numbers}
        found = {name: values[labels >= 0].float().mean() for name, values in means.items()}
        return {"loss": loss + 0.01 * torch.cat(logsumexps).square().mean(), **found}

    return network, train_plainly(network, user.Lamb(groups, 0.05, 0.1), steps, measure)


def routed_plainly(config, steps, vocab_size):
    network, groups = plain_network(build_spec(config, vocab_size)), []
    for name, parameter in network.named_parameters():
        rates = {
            "lr": 0.02 if name.startswith("layers.1.") else 0.01,
            "weight_decay": 0.1 * (parameter.ndim > 1),
        }
        groups.append({"params": [parameter], **({"weight_decay": 0.5} if "gain" in name else rates)})

    def measure(documents):
        logprobs, logsumexps, terms = zip(*(run_document(network, d) for d in documents), strict=True)
        probe = torch.cat([values[0] for found in terms for _, values, _ in found]).mean()
        found = {
            "cross_entropy": -torch.cat(logprobs).mean(),
            "z_loss": 0.01 * (torch.cat(logsumexps) ** 2).mean(),
        }
        return {"loss": sum(found.values()) + 0.3 * config.model.layers * probe, "probe": probe, **found}

    def shift(row):
        for block in network.layers.values():
            block.shift += 0.1 * row["probe"]

    optimizer = torch.optim.AdamW(groups, 0.01, (0.9, 0.95), 0.01)
    return network, train_plainly(network, optimizer, steps, measure, shift)


@cache
def expected(corpus, recipe):
    config = config_of(corpus, f"{COMMON} {recipe}")
    plainly = {FOCAL: focal_by_transformers, DOCUMENTS: documents_plainly, ROUTED: routed_plainly}[recipe]
    network, rows = plainly(config, *on_ranks(1, documents_of, config, device="cpu")[0])
    return {name.removeprefix("model."): tensor for name, tensor in network.state_dict().items()}, rows


def run_cases(corpus, folder, cases, ranks, device="cpu"):
    commands = []
    for number, (recipe, first, second) in enumerate(cases.values()):
        commands.append(f"{COMMON} {recipe} {first} train.stop_at=2 run.dir={folder}/{number}")
        commands.append(f"resume={folder}/{number} run.trust_code=true {second}")
    outcomes = train(corpus, *commands, ranks=ranks, device=device)
    return {case: (folder / str(n), outcomes[2 * n : 2 * n + 2]) for n, case in enumerate(cases)}


def check_case(corpus, recipe, folder, outcomes):
    assert [getattr(outcome.value, "status", outcome) for outcome in outcomes] == ["stopped", "completed"]
    weights, rows = expected(tuple(corpus), recipe)
    for found, row in zip(training_rows(folder), rows, strict=True):
        if found["step"] % 2:
            row = {name: value for name, value in row.items() if name != "embedding_grad_norm"}
        assert {name: found.get(name) for name in row} == pytest.approx(row, rel=2e-5)

    export = launcher.export(folder, folder / "export", ["run.trust_code=true"])
    for file in export.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            torch.testing.assert_close(tensor, weights[name.removeprefix("model.")], rtol=1e-4, atol=2e-6)
    assert json.loads((folder / "checkpoints/step_00000004/state.json").read_text())["progress"]["rows"] == 20


QUICK_CASES = ["focal tp, pipeline", "routed hsdp_cp, pipeline"]


@pytest.fixture(scope="module")
def run_of(corpus, tmp_path_factory):
    """The quick cases share a launch, and the others a second."""

    @cache
    def launch(quick):
        cases = {name: case for name, case in CASES.items() if (name in QUICK_CASES) == quick}
        return run_cases(corpus, tmp_path_factory.mktemp("runs"), cases, 4)

    return lambda case: launch(case in QUICK_CASES)[case]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case if case in QUICK_CASES else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_metrics_and_weights_equal_a_plain_loop(corpus, run_of, case):
    check_case(corpus, CASES[case][0], *run_of(case))


@pytest.mark.slow
def test_held_out_metrics_are_the_same_on_every_mesh(run_of):
    for recipe, names in ((FOCAL, {"eval_confidence", "eval_cross_entropy"}), (ROUTED, {"eval_probe"})):
        folders = [run_of(case)[0] for case in CASES if CASES[case][0] == recipe]
        first, *others = (json.loads((f / "metrics.jsonl").read_text().splitlines()[-1]) for f in folders)
        assert first.keys() - {"eval_bits_per_byte"} == {
            "step",
            "eval_loss",
            "eval_tokens",
            "eval_accuracy",
            *names,
        }
        assert others == [pytest.approx(first, rel=1e-5)] * len(others)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.exhaustive
def test_on_four_gpus(corpus, tmp_path):
    cases = {
        "focal": (FOCAL, "mesh=hsdp_cp mesh.replicate=2", "mesh=fsdp_tp mesh.pp=2 offload=cpu"),
        "routed": (ROUTED, "mesh=hsdp_cp", "mesh=fsdp_tp mesh.pp=2"),
    }
    for case, found in run_cases(corpus, tmp_path, cases, 4, "cuda").items():
        check_case(corpus, cases[case][0], *found)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.exhaustive
def test_compiled_and_recomputed(corpus, tmp_path):
    options = "train.compile=true recompute=selective"
    cases = {"routed": (ROUTED, f"mesh=fsdp_tp {options}", "mesh=fsdp")}
    check_case(corpus, ROUTED, *run_cases(corpus, tmp_path, cases, 2, "cuda")["routed"])
