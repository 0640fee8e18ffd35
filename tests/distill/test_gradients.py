"""The loss and the gradient on real ranks, against transformers' whole logits and against trl's loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from launcher.data.sequences import IGNORE
from launcher.kernels import loss as fused
from launcher.kernels.divergence import Divergence
from launcher.kernels.loss import Logits, Vocabulary
from tests.gradients import ROWS, assert_equal, of_module, on_meshes
from tests.models.zoo import load, save_model
from tests.ranks import on_ranks

# Each side has a softcap or a scale, a tie, experts, and a vocabulary that is padded further.
MODELS = {
    "gemma2": {"vocab_size": 263},
    "granite": {"vocab_size": 258, "hidden_size": 48, "num_hidden_layers": 3},
    "mixtral": {"vocab_size": 272, "num_local_experts": 4},
    "gpt2": {"vocab_size": 257},
}
HSDP_CP = "mesh=hsdp_cp mesh.replicate=2 mesh.shard=auto mesh.cp=2"
# The student, the teacher, the objective's keys, and the mesh.
CASES = [
    ("gemma2", "granite", {}, HSDP_CP),
    ("gemma2", "granite", {"divergence": "reverse_kl", "temperature": 2.0, "ce_weight": 0.5}, "mesh=fsdp_tp"),
    ("granite", "gemma2", {"divergence": "jsd", "temperature": 0.7}, "mesh=fsdp_tp mesh.cp=2"),
    ("granite", "mixtral", {"ce_weight": 2.0}, "mesh=fsdp_tp train.micro_batch=1 teacher.offload=true"),
    ("gemma2", "granite", {"divergence": "jsd", "teacher_share": 0.2}, "mesh.pp=2 mesh.tp=2"),
    ("granite", "gpt2", {"divergence": "reverse_kl"}, f"{HSDP_CP} train.micro_batch=1 recompute=full"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: save_model(root / kind, kind, seed, **MODELS[kind]) for seed, kind in enumerate(MODELS)}


def line_of(folders, student, teacher, keys, mesh):
    own = " ".join(f"objective.{key}={value}" for key, value in keys.items())
    models = f"model=hf model.path={folders[student]} teacher.path={folders[teacher]}"
    return f"objective=distill {models} {own} {mesh}"


def labelled_logits(model):
    parts = []
    for tokens, positions in zip(ROWS.tokens, ROWS.positions, strict=True):
        for document in np.split(tokens, np.flatnonzero(positions == 0)[1:]):
            parts.append(model(torch.from_numpy(document)[None], use_cache=False).logits[0])
    return torch.cat(parts)[ROWS.labels.ravel() != IGNORE]


def by_trl(student, teacher, divergence="forward_kl", temperature=1.0, teacher_share=0.5):
    from trl.experimental.gkd import GKDTrainer

    beta, size = (
        {"forward_kl": 0, "reverse_kl": 1, "jsd": teacher_share}[divergence],
        min(student.shape[1], teacher.shape[1]),
    )
    summed = GKDTrainer.generalized_jsd_loss(
        student[:, :size].double(), teacher[:, :size].double(), None, beta, temperature, "sum"
    )
    return summed / len(student)


def expected_of(student, teacher, ce_weight=0.0, **keys):
    logits, labels = labelled_logits(student), torch.from_numpy(ROWS.labels[ROWS.labels != IGNORE])
    loss = by_trl(logits, labelled_logits(teacher).detach(), **keys)
    return of_module(loss + ce_weight * F.cross_entropy(logits, labels), student)


@pytest.fixture(scope="module")
def found(folders):
    return on_ranks(4, on_meshes, [line_of(folders, *case) for case in CASES])[0]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_mesh_gives_trls_loss_and_gradient_on_whole_logits(folders, found, number):
    student, teacher, keys, _ = CASES[number]
    assert_equal(found[number], expected_of(load(folders[student]), load(folders[teacher]), **keys))


@pytest.mark.slow
def test_experts_lora_and_a_quantised_teacher_do_not_depend_on_the_mesh(folders):
    cases = [
        ("mixtral", "granite", "", "mesh=fsdp_ep mesh.ep=2"),
        ("mixtral", "mixtral", "teacher.quantize=nf4", "mesh=fsdp_ep mesh.ep=4"),
        ("gemma2", "granite", "lora.rank=4 lora.token_ids=[3,200]", "mesh=fsdp_tp"),
        ("gemma2", "gpt2", "lora.rank=4 lora.quantize=nf4 teacher.quantize=nf4", HSDP_CP),
    ]
    alone = on_ranks(1, on_meshes, [line_of(folders, *case[:2], {}, case[2]) for case in cases])[0]
    shared = on_ranks(4, on_meshes, [line_of(folders, *case[:2], {}, " ".join(case[2:])) for case in cases])[
        0
    ]
    for one, other in zip(shared, alone, strict=True):
        assert_equal(one, other, 1e-4)
    assert 1e-4 < alone[1][0] < 0.1 * alone[0][0]  # a model differs a little from its quantised self


@pytest.mark.slow
@pytest.mark.exhaustive
def test_so_do_gpus_with_a_compiled_loss(folders):
    meshes = ["mesh=fsdp train.micro_batch=1 teacher.offload=true", "mesh=fsdp_tp train.compile=true"]
    cases = [(*CASES[1][:3], mesh) for mesh in meshes]
    for found in on_ranks(2, on_meshes, [line_of(folders, *case) for case in cases], device="cuda")[0]:
        assert_equal(
            found, expected_of(load(folders["gemma2"]), load(folders["granite"]), **CASES[1][2]), 1e-4
        )


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize("has_heads", [(True, True), (True, False), (False, True)])
def test_the_loss_goes_through_the_tokens_in_chunks(kind, has_heads, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(fused._LOGITS_AT_ONCE, "cpu", 1)
    multiply, chunks = fused.Projection.multiply, []
    monkeypatch.setattr(
        fused.Projection, "multiply", lambda *args: chunks.append(multiply(*args)) or chunks[-1]
    )
    labels, sides, whole, leaves = torch.randint(40, (300,)), [], [], []
    for width, size, has_head in zip((8, 12), (45, 40), has_heads, strict=True):
        own = [torch.randn(shape, requires_grad=True) for shape in ((300, width), (size, width), (size,))]
        leaves.append(own)
        whole.append(F.linear(*own))
        sides.append(
            Logits(own[0], Vocabulary(*own[1:], size), labels)
            if has_head
            else Logits(whole[-1], None, labels)
        )
    loss = Divergence(kind, 1.5, 0.3, 0.25)(*sides, 1 / 300)[0]
    expected = by_trl(whole[0], whole[1].detach(), kind, 1.5, 0.3) + 0.25 * F.cross_entropy(whole[0], labels)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and max(map(len, chunks)) == 128
    gradients = [torch.autograd.grad(3 * value, leaves[0], retain_graph=True) for value in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)
