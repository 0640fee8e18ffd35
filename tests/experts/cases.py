"""Mixtures of experts on real ranks, against plain transformers on each document alone."""

import torch

from launcher.config.hydra.compose import load_config
from launcher.modeling.build import build_spec
from launcher.parallel.mesh import local
from launcher.train.step import TrainStep
from launcher.verify.plain import PlainTrainer
from tests.models.zoo import EXPERTS, GATED, VOCAB, load, loss_of_each_document_alone
from tests.parallel.cases import build, run_cases
from tests.reference import part_of, random_rows, relative_error

BASE = "train.seq_len=37 train.global_batch=5 train.micro_batch=2 precision=fp32 train.compile=false"
BUILT_IN = (
    "model.dim=32 model.layers=2 model.heads=4 model.kv_heads=2 model.experts=4 model.expert_dim=24 "
    f"model.vocab_size={VOCAB} model.init_std=0.1"
)
FAMILIES = {
    "qwen3_moe": {**GATED, **EXPERTS, "head_dim": 8, "num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": {**GATED, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {},
    "granitemoe": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2},
}


def rows():
    return random_rows(5, 37, VOCAB)


def configure(case, folders=None):
    kind, *overrides = case.split()
    model = BUILT_IN.split() if kind == "built-in" else ["model=hf", f"model.path={folders[kind]}"]
    return load_config([*BASE.split(), *model, *overrides])


def by_transformers(folder):
    model = load(folder, experts_implementation="eager")
    (loss := loss_of_each_document_alone(model, rows())).backward()
    return loss.item(), {name: p.grad.numpy() for name, p in model.named_parameters()}, {}


def by_one_process(config):
    """The loss, the gradients, and the weights and buffers after the update."""
    plain = PlainTrainer(build_spec(config, 0), config, torch.device("cpu"), None)
    loss = plain.forward_backward(rows())
    gradients = {name: p.grad.clone().numpy() for name, p in plain.trainable.items()}
    plain.update(plain.optim.lr)
    changed = {name: value for name, value in plain.network.state_dict().items() if "correction" in name}
    if config.optim.name == "muon":
        changed |= {name: plain.parameters[name].detach() for name in plain.momenta}
    return loss, gradients, {name: value.numpy() for name, value in changed.items()}


def measure(world, config, true_loss, gradients, after):
    model = build(world, config)
    batch = model.batcher.cut(part_of(rows(), model.batcher.rows), world.host_group)
    step = TrainStep(model, config)
    loss, norm, metrics = step.forward_backward(batch, 1)
    true_norm = torch.nn.utils.get_total_norm(list(map(torch.tensor, gradients.values()))).item()
    errors = {
        name: relative_error(p.grad, torch.tensor(gradients[name])) for name, p in model.trainable.items()
    }
    step._update(*torch.tensor([loss, 0.0], dtype=torch.float64, device=world.device), step.config.optim.lr)
    state = model.parameters | model.buffers()
    for name in after.keys() & state.keys():
        errors[f"{name} after the step"] = relative_error(state[name], torch.tensor(after[name])) / 10
    stacks = [p for name, p in model.parameters.items() if ".experts." in name]
    return {
        "errors": {"loss": abs(loss / true_loss - 1), "norm": abs(norm / true_norm - 1), **errors},
        "imbalance": metrics["moe_imbalance"],
        "held": sum(local(p).numel() for p in stacks) / max(1, sum(p.numel() for p in stacks)),
    }


def with_one_expert_in_use(world):
    """Every token goes to the experts of rank 0, so that the others get no row."""
    model = build(world, configure("built-in mesh.ep=4 model.active_experts=1 moe.balance=none"))
    for bias in model.buffers().values():
        bias[0] = 9
    batch = model.batcher.cut(part_of(rows(), model.batcher.rows), world.host_group)
    *_, metrics = TrainStep(model, model.config).forward_backward(batch, 1)
    return metrics["moe_imbalance"], bool(local(model.trainable["layers.0.mlp.experts.down_proj"].grad).any())


def measure_all(world, jobs, measure=measure):
    return run_cases(world, {case: (measure, *args) for case, args in jobs.items()})
