"""A step of a published model on real ranks, against plain transformers on each document alone."""

from functools import cache

import torch

from launcher.config.hydra.compose import load_config
from launcher.train.step import TrainStep
from tests.experts import cases
from tests.experts.cases import BASE, rows
from tests.models.families import load_whole
from tests.models.zoo import loss_of_each_document_alone
from tests.parallel.cases import build
from tests.reference import part_of, relative_error


@cache
def by_transformers(folder):
    model = load_whole(folder)
    (loss := loss_of_each_document_alone(model, rows())).backward()
    gradients = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    return loss.item(), {name.replace("language_model.", ""): value for name, value in gradients.items()}


def job(case, folders):
    kind, *overrides = case.split()
    words = [*BASE.split(), "model=hf", f"model.path={folders[kind]}", "moe.balance=none", *overrides]
    return load_config(words), *by_transformers(folders[kind])


def measure(world, config, true_loss, gradients):
    model = build(world, config)
    batch = model.batcher.cut(part_of(rows(), model.batcher.rows), world.host_group)
    loss, norm, _ = TrainStep(model, config).forward_backward(batch, 1)
    true_norm = torch.nn.utils.get_total_norm(list(map(torch.tensor, gradients.values()))).item()
    errors = {
        name: relative_error(p.grad, torch.tensor(gradients[name])) for name, p in model.trainable.items()
    }
    return {"loss": abs(loss / true_loss - 1), "norm": abs(norm / true_norm - 1), **errors}


def measure_all(world, jobs):
    return cases.measure_all(world, jobs, measure)


def assert_exact(ranks, case):
    wrong = {name: error for rank in ranks for name, error in rank[case].items() if not error < 1e-5}
    assert not wrong, (case, wrong)
