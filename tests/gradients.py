"""The loss and the whole gradients of one batch on a mesh, to compare with another implementation."""

import zlib
from itertools import chain

import pytest
import torch

from launcher.common import compat
from launcher.config.hydra.compose import load_config
from launcher.modeling.lora.updates import ADAPTER_ENDINGS
from launcher.parallel.mesh import local
from launcher.train.building import build_model, fit_mesh, load_weights
from launcher.train.step import TrainStep
from launcher.train.teacher import open_teacher
from tests.reference import part_of, random_rows

ROWS = random_rows(4, 24, 257)


def adapter_value(name, shape):
    """A value that is not zero, so that both factors have a gradient."""
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _on_mesh(world, line):
    words = f"train.seq_len=24 train.global_batch=4 precision=fp32 train.compile=false {line}".split()
    config = world.run_on_rank0(lambda: load_config(words))
    model = build_model(config, world, fit_mesh(config, world), 257, teacher=open_teacher(config, world))
    load_weights(model, None)
    for name, parameter in model.trainable.items():
        if name.endswith(ADAPTER_ENDINGS):
            local(parameter).copy_(adapter_value(name, parameter.shape)[compat.local_region(parameter)])
    batch = model.batcher.cut(part_of(ROWS, model.batcher.rows), world.host_group)
    loss, norm, _ = TrainStep(model, config).forward_backward(batch, 1)
    parts = [
        (name, p.shape, compat.local_region(p), local(p.grad).cpu())
        for name, p in model.trainable.items()
        if p.grad is not None and local(p).numel()
    ]
    gradients = {}
    for name, shape, region, part in chain(*world.all_gather_object(parts)):
        gradients.setdefault(name, torch.zeros(shape))[region] = part
    return loss, norm, gradients


def on_meshes(world, lines):
    found = [_on_mesh(world, line) for line in lines]
    return found if world.is_main else None


def of_module(loss, module):
    """The same three results for a plain module."""
    loss.backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    return loss.item(), torch.nn.utils.get_total_norm(gradients.values()).item(), gradients


def assert_equal(found, expected, tolerance=2e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert found[1] == pytest.approx(expected[1], rel=tolerance)
    assert found[2].keys() == expected[2].keys()
    for name, gradient in expected[2].items():
        error = (found[2][name] - gradient).norm() / gradient.norm().clamp(min=0.01 * expected[1])
        assert error < tolerance, name
