"""Several whole steps, clipping and optimizer included, against torch's optimizers in one plain process."""

import math
from unittest import mock

import pytest
import torch

from launcher.checkpoint.state import Progress
from launcher.modeling.build import build_spec
from launcher.optim import muon
from launcher.parallel.mesh import local
from launcher.train.step import TrainStep
from tests.parallel.cases import batch_for, build, configure, measure
from tests.ranks import on_ranks
from tests.reference import plain_loss, plain_network, relative_error

# With a large epsilon, Adam no longer hides the scale of the gradient.
RECIPE = "optim.lr=0.02 optim.eps=0.01 schedule=constant schedule.warmup=0 train.clip=0.5"
CASES = [
    "mesh=hsdp_cp",
    "mesh=fsdp_pp train.clip=100",  # above the norm, so it must change nothing
    "optim=muon mesh=hsdp",
    "optim=muon mesh=fsdp_tp fsdp.shard_dim=largest",
    "optim=muon mesh=fsdp_pp offload=cpu",
]


def update_error(world, config):
    model, network = build(world, config), plain_network(build_spec(config, 0))
    plain = dict(network.named_parameters())
    matrices = [p for name, p in plain.items() if "proj.weight" in name and config.optim.name == "muon"]
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    rest = [p for p in plain.values() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in rest]
    adamw = torch.optim.AdamW(groups, 0.02, (0.9, 0.95), 0.01)

    step, progress = TrainStep(model, config), Progress()
    for seed in range(3):
        rows, batch = batch_for(model, seed)
        step(batch, progress)
        network.zero_grad()
        plain_loss(network, rows).backward()
        assert 0.5 < torch.nn.utils.clip_grad_norm_(plain.values(), config.train.clip) < 100
        adamw.step()
        for matrix, momentum in zip(matrices, momenta, strict=True):
            direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
            update = muon.orthogonalise(direction, torch.float32) * 0.2 * math.sqrt(max(matrix.shape))
            matrix.data.mul_(1 - 0.02 * 0.1).sub_(0.02 * update)
    return max(relative_error(p, plain[name]) for name, p in model.parameters.items())


def steps_with_a_fault_on_one_rank(world, config):
    """The second of three steps has an infinite gradient in one shard of one replica."""
    model = build(world, config)
    step, progress, seen = TrainStep(model, config), Progress(loss_scale=1024.0), []
    moments = [tensor for state in step.optimizer.parts[0].state.values() for tensor in state.values()]
    backward, state = model.forward_backward, [*model.parameters.values(), *moments]

    def faulty(*args):
        loss = backward(*args)
        if progress.step == 1 and world.rank == world.size - 1:
            local(model.parameters["layers.0.mlp.up_proj.weight"].grad)[0] = torch.inf
        return loss

    with mock.patch.object(model, "forward_backward", faulty):
        for seed in range(3):
            before = [local(tensor).clone() for tensor in state]
            result = step(batch_for(model, seed)[1], progress)
            moved = not all(map(torch.equal, before, map(local, state)))
            seen.append((result.skipped, moved, progress.loss_scale, progress.skipped_in_a_row))
    return seen


def everything(world, configs, faulty):
    errors = {case: update_error(world, config) for case, config in configs.items()}
    return errors | {name: steps_with_a_fault_on_one_rank(world, config) for name, config in faulty.items()}


@pytest.fixture(scope="module")
def ranks():
    faulty = {name: configure(f"mesh=hsdp precision={name}") for name in ("fp32", "fp16")}
    return on_ranks(4, everything, {case: configure(f"{RECIPE} {case}") for case in CASES}, faulty)


@pytest.mark.parametrize("case", CASES)
def test_weights_after_three_steps_equal_one_plain_process(ranks, case):
    assert max(rank[case] for rank in ranks) < 1e-4


def test_all_ranks_skip_a_step_that_one_finds_non_finite(ranks):
    for rank in ranks:
        assert [(skipped, moved, streak) for skipped, moved, _, streak in rank["fp32"]] == [
            (False, True, 0),
            (True, False, 1),
            (False, True, 0),
        ]


def test_all_ranks_halve_the_loss_scale_together(ranks):
    for rank in ranks:
        assert rank["fp16"] == [(False, True, 1024, 0), (True, False, 512, 0), (False, True, 512, 0)]


def test_muon_equals_that_of_torch_but_for_its_bf16():
    torch.manual_seed(0)
    matrix = torch.nn.Parameter(torch.zeros(48, 32))
    matrix.grad = torch.randn(48, 32)
    torch.optim.Muon([matrix], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
    ours = -0.2 * math.sqrt(48) * muon.orthogonalise(matrix.grad, torch.float32)
    assert (ours - matrix).norm() / ours.norm() < 0.05


@pytest.mark.slow
def test_compiled_blocks_equal_one_plain_process():
    wide = "model.dim=256 model.ffn_dim=260 model.init_std=0.03"  # enough for the products' quick route
    for found in on_ranks(
        2, measure, configure(f"mesh=fsdp_cp train.compile=true recompute=selective {wide}")
    ):
        assert max(found[key] for key in ("loss", "norm", "gradients")) < 1e-5
