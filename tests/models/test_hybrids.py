"""Recurrent and convolutional layers, sinks and chunks, against plain transformers on each document alone."""

import sys

import pytest
import torch

import launcher
from launcher.common.errors import UsageError
from launcher.modeling.build import build_spec
from launcher.parallel.context import Layout
from launcher.verify.plain import PlainTrainer
from tests.inference.support import logits_in_turn
from tests.models.hybrids import HYBRIDS, WITH_EXPERTS, case_of, save_hybrids
from tests.models.test_export import (
    BASE,
    RUNS_PER_LAUNCH,
    TOKENS,
    _run_each,
    assert_same,
    logits_of,
    logits_of_run,
)
from tests.models.test_parity import assert_exact, comparisons, configure, plain_step, rows_for
from tests.models.test_refusals import prepare
from tests.models.zoo import GATED, VOCAB, load, save_model
from tests.parallel.cases import run_cases
from tests.ranks import on_ranks
from tests.reference import plain_network, relative_error

RING, ULYSSES = "mesh=fsdp_cp mesh.cp=2", "mesh=fsdp_cp mesh.cp=2 mesh.cp_method=ulysses"
MECHANISMS = ("qwen3_5_text", "nemotron_h", "gpt_oss", "llama4_text")
ON_TWO = [
    *(case_of(kind, RING) for kind in HYBRIDS),
    *(case_of(kind, f"{ULYSSES} recompute=selective") for kind in MECHANISMS),
]
# Four ranks divide neither six heads nor three groups.
ON_FOUR = [
    *(case_of(kind, f"{ULYSSES} mesh.cp=4") for kind in HYBRIDS if kind != "nemotron_h"),
    case_of("nemotron_h", "mesh=fsdp_cp mesh.cp=4 recompute=full"),
    case_of("qwen3_next", "mesh=hsdp_cp mesh.replicate=2 mesh.cp=2 fsdp.shard_dim=largest"),
    case_of("lfm2", "mesh=fsdp offload=all"),
    case_of("qwen3_5_text", f"{RING} lora.rank=3"),
    case_of("llama4_text", "mesh.tp=2 mesh.cp=2"),
]


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    return save_hybrids(tmp_path_factory.mktemp("hybrids"))


@pytest.fixture(scope="module")
def on_two(hybrids):
    return on_ranks(2, run_cases, comparisons(hybrids, ON_TWO), timeout=300)


@pytest.fixture(scope="module")
def on_four(hybrids):
    return on_ranks(4, run_cases, comparisons(hybrids, ON_FOUR), timeout=400)


@pytest.mark.parametrize("case", ON_TWO)
def test_loss_and_gradients_equal_plain_transformers(on_two, case):
    assert_exact(on_two, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_FOUR)
@pytest.mark.exhaustive
def test_they_equal_it_where_the_ranks_do_not_divide_the_heads(on_four, case):
    assert_exact(on_four, case)


@pytest.mark.parametrize("kind", MECHANISMS)
def test_the_plain_process_of_verify_equals_it_too(hybrids, kind):
    config = configure(hybrids, f"{kind} model=hf moe.balance=none")
    true_loss, expected = plain_step(config)
    trainer = PlainTrainer(build_spec(config, VOCAB), config, torch.device("cpu"), None)
    assert trainer.forward_backward(rows_for(config)) == pytest.approx(true_loss, rel=1e-5)
    for name, parameter in trainer.trainable.items():
        assert relative_error(parameter.grad, torch.tensor(expected[name.removeprefix("model.")])) < 1e-5


@pytest.mark.parametrize("kind", MECHANISMS)
def test_generation_has_the_logits_of_transformers(hybrids, kind):
    """A prompt, and then one token at a time, past a window and a chunk, beside a longer row."""
    spec = build_spec(configure(hybrids, f"{kind} model=hf"), VOCAB)
    plain_network(spec).eval()
    found = logits_in_turn(spec, TOKENS, 6)
    assert_same(found, logits_of(load(hybrids[kind], use_cache=False))[5:])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_exports_have_the_logits_of_their_runs(hybrids, corpus, tmp_path):
    commands = [
        [*corpus, *f"{BASE} {RING} model=hf model.path={path} run.dir={tmp_path / kind}".split()]
        + ["mesh.ep=2"] * (kind in WITH_EXPERTS)
        for kind, path in hybrids.items()
    ]
    for first in range(0, len(commands), RUNS_PER_LAUNCH):
        results = on_ranks(2, _run_each, commands[first : first + RUNS_PER_LAUNCH], timeout=300)[0]
        assert not [result for result in results if isinstance(result, Exception)]
    for kind, path in hybrids.items():
        found = logits_of(
            load(launcher.export(tmp_path / kind, tmp_path / f"{kind}-export"), use_cache=False)
        )
        assert_same(found, logits_of_run(tmp_path / kind))
        assert not torch.allclose(found, logits_of(load(path, use_cache=False)), atol=1e-3)


def test_short_documents_share_their_calls():
    lengths, shapes = [5, 1, 30, 7, 8, *[1] * 13], []
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def count(ones):
        shapes.append(tuple(ones.shape[:2]))
        return ones.cumsum(1)

    found = Layout.whole(positions).scan(count, [torch.ones(1, 64, 1)])
    assert torch.equal(found[..., 0], positions + 1.0)
    assert shapes == [(14, 1), (3, 8), (1, 30)]


def test_tensor_parallelism_is_refused_by_the_layers_name(hybrids):
    with pytest.raises(UsageError, match=r"Lfm2ShortConv layers; set mesh\.tp=1"):
        prepare(hybrids["lfm2"], tp=2)


def test_lora_leaves_out_the_layer_that_peft_refuses(hybrids):
    mixer = prepare(hybrids["falcon_h1"], "lora.rank=2").network.model.layers[0].mamba
    assert {name.partition(".")[0] for name, p in mixer.named_parameters() if p.requires_grad} == {"in_proj"}
    with pytest.raises(UsageError, match="peft takes no adapter on the out_proj of a falcon_h1"):
        prepare(hybrids["falcon_h1"], "lora.rank=2 lora.targets=[out_proj]")


def test_a_scan_of_an_unknown_kind_is_not_packed(tmp_path):
    jamba = {**GATED, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
    with pytest.raises(UsageError, match=r"jamba model .* data\.packing=none"):
        prepare(save_model(tmp_path, "jamba", **jamba))


def test_the_probe_finds_a_leak_below_its_tolerance(tmp_path, monkeypatch):
    folder = save_model(tmp_path, "qwen3_next", **WITH_EXPERTS["qwen3_next"])
    file = sys.modules[type(prepare(folder).network).__module__]
    routed = file.torch_chunk_gated_delta_rule

    def leaky(function, *args, **options):
        out, state = routed.route(function, *args, **options)
        return out + 1e-20 * out.cumsum(1), state

    monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", type(routed)(routed.function, leaky))
    with pytest.raises(UsageError, match=r"carries a state .* Qwen3NextGatedDeltaNet"):
        prepare(folder, "model.overrides.rms_norm_eps=1e-5")
