"""transformers' models on every mesh, with packed documents, against plain transformers on each alone."""

import peft
import pytest
import torch

from launcher.config.hydra.compose import load_config
from launcher.modeling.build import build_spec
from launcher.modeling.spec import fill
from launcher.parallel.mesh import local
from launcher.train.step import TrainStep
from launcher.train.vocabulary import fixed_vocab_size
from tests.models.zoo import EXACT, VOCAB, load, loss_of_each_document_alone, resized
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks
from tests.reference import part_of, plain_network, random_rows, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")  # peft's

BASE = "train.seq_len=37 train.global_batch=5 train.micro_batch=2 precision=fp32"
RING = "mesh=hsdp_cp mesh.replicate=2 mesh.cp=2"
ULYSSES = f"{RING} mesh.cp_method=ulysses"
TP = "mesh.tp=2 mesh.cp=2"
PADDED = f"model.overrides.pad_token_id={random_rows(5, 37, VOCAB).tokens[0, 3]}"
ADD_3, ADD_4 = "data.special_tokens=[xx,yy,zz]", "data.special_tokens=[ww,xx,yy,zz]"
ENDS = "lora.rank=3 lora.targets=[q_proj,embed_tokens,lm_head]"

# Every family takes the ring. The other ways to attend see only heads, scales, windows and soft caps.
ATTENTIONS = ("llama", "gemma2", "gpt2", "deepseek_v3")
CASES = [
    *(f"{kind} model=hf {RING}" for kind in EXACT),
    *(f"{kind} model=hf {mesh}" for kind in ATTENTIONS for mesh in ("mesh=fsdp", ULYSSES)),
    *(f"{kind} model=hf {TP}" for kind in ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_neox")),
    *(f"{kind} model=hf mesh=fsdp_tp" for kind in ("mistral", "granite", "cohere")),
    *(f"{kind} model=llama {mesh}" for kind in ("llama", "qwen2", "qwen3") for mesh in (RING, "mesh.pp=2")),
    "gemma2 model=hf mesh=fsdp_cp recompute=selective",
    "gpt2 model=hf mesh=fsdp_cp recompute=full fsdp.shard_dim=largest",
    "mixtral model=hf mesh=hsdp recompute=full fsdp.shard_dim=largest",
    "mixtral model=hf recompute=selective offload=all",
    "llama model=hf mesh=fsdp lora.rank=3",
    f"qwen2 model=hf {ULYSSES} lora.rank=3 lora.targets=[q_proj,mlp.up_proj] recompute=full",
    "gpt2 model=hf mesh=hsdp lora.rank=3 lora.alpha=5",
    f"qwen3 model=llama {RING} lora.rank=3 recompute=selective",
    # A padding token's row gets no gradient from its lookups.
    *(f"llama model=llama {PADDED} {mesh}" for mesh in ("mesh=fsdp", "mesh=fsdp_tp")),
    f"qwen2 model=llama {PADDED} mesh.pp=2",
    *(f"biased model=llama {mesh}" for mesh in (RING, TP)),
    # Qwen2's embedding is tied. Tensor parallelism divides a vocabulary of 260, and not one of 261.
    *(f"{kind} model=hf {ADD_3} {mesh}" for kind in ("llama", "qwen2") for mesh in (RING, TP)),
    *(f"{kind} model=llama {ADD_4} {mesh}" for kind in ("llama", "qwen2") for mesh in (TP, "mesh.pp=2")),
    f"gpt2 model=hf {ADD_4} mesh=fsdp fsdp.shard_dim=largest",
    f"llama model=hf {RING} {ENDS} {PADDED}",
    f"qwen2 model=llama mesh=fsdp {ENDS} {ADD_3}",
    f"gemma2 model=hf {ULYSSES} {ENDS} recompute=full",
    f"llama model=hf mesh=fsdp {ENDS} fsdp.wrap=size fsdp.wrap_min_params=1",
    "gpt2 model=hf mesh=hsdp lora.rank=3 lora.targets=[c_attn,wte,wpe,lm_head]",
    f"qwen2 model=hf {RING} lora.rank=3 lora.modules_to_save=[embed_tokens,lm_head] {ADD_3}",
    "qwen2 model=llama lora.rank=3 lora.targets=[v_proj,embed_tokens] lora.modules_to_save=[lm_head]",
    "qwen3 model=hf mesh=hsdp lora.rank=3 lora.modules_to_save=[norm,layers.1.mlp]",
]
OTHER_FAMILIES = [
    f"{kind} model=hf {mesh}" for kind in EXACT if kind not in ATTENTIONS for mesh in ("mesh=fsdp", ULYSSES)
]


def configure(zoo, case):
    kind, *overrides = case.split()
    return load_config([*BASE.split(), f"model.path={zoo[kind]}", *overrides])


def adapter_values(name, shape):
    """B starts at zero, which would leave A without a gradient to compare."""
    generator = torch.Generator().manual_seed(sum(name.removeprefix("model.").encode()))
    return torch.randn(shape, generator=generator) * 0.1


def rows_for(config):
    """With every added token among the inputs and the labels."""
    rows = random_rows(5, 37, VOCAB)
    added = range(VOCAB - 1, VOCAB - 1 + len(config.data.special_tokens))
    rows.tokens[0, 10 : 10 + len(added)] = rows.labels[0, 9 : 9 + len(added)] = added
    return rows


def plain_step(config):
    model, lora = load(config.model.path, **config.model.overrides), config.lora
    if config.data.special_tokens:
        model = resized(model, VOCAB - 1 + len(config.data.special_tokens))
    if lora.rank:
        targets = lora.targets or "all-linear"
        transposed = model.config.model_type == "gpt2"
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha or 6,
            target_modules=targets,
            fan_in_fan_out=transposed,
            modules_to_save=lora.modules_to_save,
        )
        model = peft.get_peft_model(model, settings).base_model.model
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = adapter_values(name, parameter.shape)
    (loss := loss_of_each_document_alone(model, rows_for(config))).backward()
    gradients = {name: p.grad.numpy() for name, p in model.named_parameters() if p.requires_grad}
    return loss.item(), {
        name.removeprefix("model.").replace(".modules_to_save.default", ""): gradient
        for name, gradient in gradients.items()
    }


def measure(world, config, true_loss, expected):
    model = build(world, config)
    adapters = {name: parameter for name, parameter in model.trainable.items() if "lora_" in name}
    fill(adapters, lambda name, region: adapter_values(name, adapters[name].shape)[region])
    batch = model.batcher.cut(part_of(rows_for(config), model.batcher.rows), world.host_group)
    loss, *_ = TrainStep(model, config).forward_backward(batch, 1)
    found = {name.removeprefix("model."): p.grad for name, p in model.trainable.items()}
    assert config.mesh.pp != 1 or found.keys() == expected.keys()
    errors = {
        name: relative_error(gradient, torch.tensor(expected[name])) for name, gradient in found.items()
    }
    return {"loss": abs(loss / true_loss - 1), **errors}


def first_weights(world, config):
    model = build(world, config)
    whole = dict(plain_network(build_spec(config, fixed_vocab_size(config))).named_parameters())
    errors = {name: relative_error(p, whole[name]) for name, p in model.parameters.items()}
    return {
        **errors,
        "share": max(0, sum(local(p).numel() for p in model.parameters.values()) / model.size - 0.6),
    }


RANDOM = [
    f"qwen2 model=hf mesh=fsdp {ENDS} {ADD_4}",
    f"llama model=llama {TP} {ADD_3}",
    "gpt2 model=hf model.pretrained=false mesh=hsdp lora.rank=2",
    "qwen2 model=hf model.pretrained=false mesh=fsdp_tp",
]


def comparisons(zoo, cases):
    jobs, plain = {}, {}
    for case in cases:
        config = configure(zoo, case)
        if (
            key := repr((config.model.path, config.model.overrides, config.lora, config.data.special_tokens))
        ) not in plain:
            plain[key] = plain_step(config)
        jobs[case] = measure, config, *plain[key]
    return jobs


@pytest.fixture(scope="module")
def errors(zoo):
    weights = {case: (first_weights, configure(zoo, case)) for case in RANDOM}
    return on_ranks(4, run_cases, comparisons(zoo, CASES) | weights)


@pytest.fixture(scope="module")
def other_errors(zoo):
    return on_ranks(4, run_cases, comparisons(zoo, OTHER_FAMILIES))


def assert_exact(errors, case):
    assert not {name: error for rank in errors for name, error in rank[case].items() if not error < 1e-5}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_plain_transformers(errors, case):
    assert_exact(errors, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHER_FAMILIES)
@pytest.mark.exhaustive
def test_the_other_families_equal_it_without_the_ring_too(other_errors, case):
    assert_exact(other_errors, case)


def test_a_frequent_tokens_lora_gradient_survives_bf16(zoo):
    network = plain_network(build_spec(configure(zoo, f"llama model=llama {ENDS}"), VOCAB)).bfloat16()
    layer, gradients = network.embed_tokens, []
    for count in (1, 1024):
        layer.zero_grad()
        layer(torch.full((1, count), 7)).sum().backward()
        gradients.append(layer.lora_embedding_A["default"].grad[:, 7] / count)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("case", RANDOM)
def test_random_and_added_first_weights_do_not_depend_on_the_mesh(errors, case):
    assert not {name: error for rank in errors for name, error in rank[case].items() if error != 0}
