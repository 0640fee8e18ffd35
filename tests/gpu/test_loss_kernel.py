"""The compiled loss: its numbers with a padded vocabulary, and the machine code of its Triton kernels."""

import ast
import os
import re
import runpy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from launcher.kernels.loss import Logits, LossOptions, Vocabulary
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

VOCABULARY = 10001  # odd, as after adding a token


def errors_and_sources(world, folder):
    """Run the loss on several numbers of tokens, against torch's cross-entropy on the CPU."""
    torch.manual_seed(0)
    errors = []
    for tokens in (300, 33, 17):  # Inductor chooses its kernels for the first
        hidden, weight, bias = (
            torch.randn(tokens, 16),
            torch.randn(VOCABULARY, 16) / 4,
            torch.randn(VOCABULARY),
        )
        bias -= 30  # so that a logit of padding, which is 0, would outweigh all the others
        labels = torch.randint(VOCABULARY, (tokens,))
        labels[0] = VOCABULARY - 1
        on_gpu = [x.to(world.device, torch.bfloat16).requires_grad_() for x in (hidden, weight, bias)]
        plain = [x.detach().float().cpu().requires_grad_() for x in on_gpu]
        true_loss = F.cross_entropy(F.linear(*plain), labels)
        head = Vocabulary(*on_gpu[1:], VOCABULARY)
        logits = Logits(on_gpu[0], head, labels.to(world.device), LossOptions(compile=True))
        with mock.patch.dict(os.environ, SIMULATED_GPU_TRITON=str(folder)):
            loss, _ = logits.cross_entropy(1 / tokens)
        found = loss, *torch.autograd.grad(loss, on_gpu)
        for ours, true in zip(found, (true_loss, *torch.autograd.grad(true_loss, plain)), strict=True):
            errors.append(((ours.float().cpu() - true).norm() / true.norm()).item())
    return errors, [path.read_text() for path in folder.iterdir()]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return on_ranks(1, errors_and_sources, tmp_path_factory.mktemp("triton"), device="simulated")[0]


def ptx_of(kernel, folder):
    """Compile one of Inductor's kernels for an H100, with the signature and alignment that it declares."""
    import triton
    from triton.backends.compiler import GPUTarget

    declared = re.search(r"'signature': (\{.*?\}).*'configs': \[(\{.*?\})\]", kernel)
    signature, alignment = map(ast.literal_eval, declared.groups())
    imports, name = kernel[: kernel.index("triton_helpers.set_driver")], re.search(r"def (\w+)", kernel)[1]
    (file := folder / f"{name}.py").write_text(imports + kernel[kernel.index("@triton.jit") :])
    blocks = {"XBLOCK": 1, "R0_BLOCK": 2048}
    source = triton.compiler.ASTSource(runpy.run_path(str(file))[name], signature, blocks, alignment)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_a_padded_vocabulary_changes_no_number(compiled):
    errors, _ = compiled
    assert max(errors) < 0.02


def test_one_kernel_reads_the_logits_twice_and_sixteen_bytes_at_a_time(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    _, (source,) = compiled
    (kernel,) = re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", source, re.DOTALL)
    assert kernel.count("for r0_offset") == 2
    ptx = ptx_of(kernel, tmp_path)
    # Each of 128 threads takes 16 logits of a block, which is two vectors in each pass.
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)) == 4
    assert len(re.findall(r"st\.global\S*\.v4\.b32", ptx)) == 2
