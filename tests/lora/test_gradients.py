"""LoRA under TP and in pipelines against one process, and QLoRA against peft on bitsandbytes' layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.kernels.nf4 import Form
from launcher.modeling.spec import full_region
from tests.gradients import ROWS, adapter_value, assert_equal, of_module, on_meshes
from tests.models.zoo import loss_of_each_document_alone, save_model
from tests.ranks import on_ranks

KINDS = ("qwen2", "gemma2", "phi3", "deepseek_v3", "gpt2")
ENDS = "lora.targets=[embed_tokens,lm_head,q_proj,down_proj]"
SPLIT = [  # the model, its lora keys, and a mesh of four ranks
    ("qwen2", "", "mesh=fsdp_tp"),
    ("qwen2", "lora.token_ids=[3,200]", "mesh.pp=2 mesh.tp=2"),
    ("qwen2", "lora.modules_to_save=[lm_head,norm]", "mesh.tp=2 mesh.cp=2 recompute=selective"),
    ("gemma2", ENDS, "mesh=fsdp_tp"),
    ("gemma2", ENDS, "mesh.pp=2"),
    ("gemma2", "lora.targets=[lm_head]", "mesh.pp=2 mesh.tp=2"),
    ("phi3", "lora.token_ids=[7]", "mesh=fsdp_tp"),
    ("deepseek_v3", "", "mesh=fsdp_tp mesh.ep=2"),
    ("deepseek_v3", "lora.quantize=nf4", "mesh.pp=2 mesh.ep=2"),
    (None, "model.vocab_size=257 model.tie_embeddings=true lora.token_ids=[3]", "mesh=fsdp_tp"),
    (None, "model.experts=4 lora.quantize=nf4", "mesh=fsdp_ep mesh.ep=2 fsdp.shard_dim=largest"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: save_model(root / kind, kind) for kind in KINDS}


def line_of(folders, kind, *more):
    model = f"model=hf model.path={folders[kind]}" if kind else "model.dim=32 model.layers=2 model.ffn_dim=48"
    return " ".join([model, "lora.rank=3", *more])


@pytest.fixture(scope="module")
def split(folders):
    alone = on_ranks(1, on_meshes, [line_of(folders, *case[:2]) for case in SPLIT])[0]
    return list(
        zip(on_ranks(4, on_meshes, [line_of(folders, *case) for case in SPLIT])[0], alone, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(SPLIT)))
def test_a_split_model_has_the_gradient_of_one_process(split, number):
    assert_equal(*split[number])


def by_peft(folder):
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=four_bits, attn_implementation="eager"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear"))
    network = model.base_model.model.train()
    assert any(type(module).__name__ == "Linear4bit" for module in network.modules())
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            parameter.data = adapter_value(name, parameter.shape)
    return of_module(loss_of_each_document_alone(network, ROWS), network)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_qlora_equals_peft_on_a_4_bit_base(folders, ranks):
    kinds = {"qwen2": "", "gpt2": "recompute=selective train.micro_batch=1"}
    lines = [line_of(folders, kind, "lora.quantize=nf4", more) for kind, more in kinds.items()]
    for kind, found in zip(kinds, on_ranks(ranks, on_meshes, lines)[0], strict=True):
        assert_equal(found, by_peft(folders[kind]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.exhaustive
def test_mixed_precision_leaves_the_packed_bits_alone(folders, device):
    options = [
        "precision=bf16 offload=cpu",
        f"precision=bf16 train.compile={device == 'cuda'} recompute=selective",
    ]
    lines = [line_of(folders, "qwen2", "lora.quantize=nf4", more) for more in options]
    for found in on_ranks(2, on_meshes, lines, device=device)[0]:
        assert_equal(found, by_peft(folders["qwen2"]), 0.06)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 3), st.integers(1, 20), st.integers(1, 70), st.booleans(), st.data())
@pytest.mark.exhaustive
def test_any_region_has_the_values_of_bitsandbytes(experts, rows, columns, is_transposed, data):
    import bitsandbytes.functional as bnb

    def region_of(shape):
        starts = [data.draw(st.integers(0, size - 1)) for size in shape]
        return tuple(
            slice(at, data.draw(st.integers(at + 1, size))) for at, size in zip(starts, shape, strict=True)
        )

    def rounded(matrix):
        oriented = (matrix.T if is_transposed else matrix).contiguous()
        values = bnb.dequantize_4bit(*bnb.quantize_4bit(oriented, blocksize=64, quant_type="nf4"))
        return values.view_as(oriented).T if is_transposed else values.view_as(oriented)

    weight = torch.randn(experts or 1, rows, 2 * columns, generator=torch.Generator().manual_seed(rows))
    expected = torch.stack(list(map(rounded, weight)))
    weight, expected = (weight, expected) if experts else (weight[0], expected[0])
    form = Form(tuple(weight.shape), is_transposed)
    packed = form.pack(weight.__getitem__, full_region(form.packed_shape))
    shard, region = region_of(form.packed_shape), region_of(form.shape)
    assert form.pack(weight.__getitem__, shard).view(torch.int32).equal(packed[shard].view(torch.int32))
    assert form.unpack(packed, torch.float32).equal(expected)
    assert form.read(packed.__getitem__, region).equal(expected[region])
