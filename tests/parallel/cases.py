"""Steps of one model and one batch under many configs, each measured against the plain process."""

from dataclasses import replace
from functools import cache

import torch
from torch.distributed.tensor import Shard

from launcher.config.hydra.compose import load_config
from launcher.modeling.build import build_spec
from launcher.modeling.spec import fill
from launcher.parallel.mesh import Mesh, local
from launcher.tracking.metrics import Metrics
from launcher.train.model import shard_model
from launcher.train.step import TrainStep
from launcher.train.vocabulary import fixed_vocab_size
from tests.reference import part_of, plain_loss, plain_network, random_rows, relative_error, squared_norms

# Nothing here divides evenly: not the row by the ring, the batch by the ranks, or the vocabulary by either.
BASE = [
    *("model.dim=32", "model.layers=2", "model.heads=4", "model.kv_heads=2", "model.ffn_dim=44"),
    *("model.vocab_size=101", "model.qk_norm=true", "model.qkv_bias=true", "model.init_std=0.1"),
    *("train.seq_len=37", "train.global_batch=5", "train.micro_batch=1", "precision=fp32"),
    "train.compile=false",
]


def last_dim_of_matrices(parameter):
    return Shard(-1) if parameter.ndim == 2 and parameter.shape[-1] == 32 else None


def always_second_dim(parameter):
    return Shard(1) if parameter.ndim == 2 else None


def configure(case):
    return load_config([*BASE, *(["model.layers=4"] if "pp" in case else []), *case.split()])


@cache
def mesh_of(shape, world):
    return Mesh(shape, world)


def build(world, config):
    mesh = mesh_of(config.mesh.fit(world.size), world)
    if config.train.compile:
        torch.compiler.reset()  # past eight variants of one function, Dynamo would leave it uncompiled
    model = shard_model(build_spec(config, fixed_vocab_size(config) or 0), config, mesh)
    fill(model.parameters, model.spec.weights)
    return model


def batch_for(model, seed=0):
    """The global rows, and this rank's batch of them."""
    train = model.config.train
    rows = random_rows(train.global_batch, train.seq_len, model.config.model.vocab_size, seed)
    return rows, model.batcher.cut(part_of(rows, model.batcher.rows), model.mesh.world.host_group)


_PLAIN = {}


def plain_step(config, rows):
    """The parameters, with their gradients, and the loss."""
    key = repr((config.model, config.train.global_batch, config.train.seq_len))
    if key not in _PLAIN:
        network = plain_network(build_spec(config, 0))
        (loss := plain_loss(network, rows)).backward()
        _PLAIN[key] = dict(network.named_parameters()), loss.item()
    return _PLAIN[key]


def measure(world, config):
    """The errors of this rank. A pass over other weights comes first, since it could leave them gathered."""
    model = build(world, config)
    rows, batch = batch_for(model)
    expected, true_loss = plain_step(config, rows)
    true_norm = torch.nn.utils.get_total_norm([p.grad for p in expected.values()]).item()
    found = {"weights": max(relative_error(p, expected[name]) for name, p in model.parameters.items())}

    for parameter in model.parameters.values():
        local(parameter).mul_(2)
    model.score(
        batch if config.mesh.pp != 1 else replace(batch, micro_batches=batch.micro_batches[:1]), Metrics()
    )
    for parameter in model.parameters.values():
        local(parameter).div_(2)

    loss, norm, _ = TrainStep(model, config).forward_backward(batch, 1)
    return found | {
        "loss": abs(loss / true_loss - 1),
        "norm": abs(norm / true_norm - 1),
        "gradients": max(relative_error(p.grad, expected[name].grad) for name, p in model.parameters.items()),
        "squares": {
            name: squared_norms(p.grad, expected[name].grad)
            for name, p in model.parameters.items()
            if p.ndim > 1
        },
        "batch_id": batch.id,
        "share": sum(local(p).numel() for p in model.parameters.values()) / model.size,
        "views": (model.mesh.fsdp.shape, model.mesh.batch.shape, model.mesh.cp.shape),
    }


def run_cases(world, jobs):
    """Each job is a function and its arguments. A failure names its case."""
    found = {}
    for case, (function, *args) in jobs.items():
        try:
            found[case] = function(world, *args)
        except Exception as error:
            raise AssertionError(f"in the case {case}") from error
    return found


def measure_all(world, configs):
    return run_cases(world, {case: (measure, config) for case, config in configs.items()})
