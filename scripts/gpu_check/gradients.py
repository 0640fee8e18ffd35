"""Compare the loss and gradients of one training step with one plain process, in fp32 on the CPU.

Usage: python -m scripts.gpu_check.gradients KIND [OVERRIDE...]. It leaves result.json in the working folder.
"""

import json
import logging
import math
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from launcher.common import compat
from launcher.config.hydra.compose import load_config
from launcher.config.schema import Config
from launcher.modeling.build import build_spec
from launcher.parallel.mesh import Mesh, local
from launcher.parallel.world import join_world
from launcher.train.building import load_weights
from launcher.train.model import ShardedModel, shard_model
from launcher.train.step import TrainStep
from launcher.train.teacher import open_teacher
from launcher.verify.compare import TOLERANCES
from launcher.verify.plain import PlainTrainer
from scripts.gpu_check.models import model_overrides, save_teacher
from scripts.gpu_check.routing import SameRouting
from tests.reference import part_of, random_rows

STEP = "train.seq_len=256 train.global_batch=4 train.micro_batch=2 train.compile=true"
_MOST_REROUTED = 0.1  # the share of tokens whose experts may be decided by rounding


@dataclass(frozen=True)
class Comparison:
    """Relative errors. That of a gradient is the norm of the difference over the norm of the true value."""

    loss_error: float
    loss_tolerance: float
    gradient_error: float  # of the worst parameter
    gradient_tolerance: float
    worst_parameter: str
    rerouted: float  # the share of tokens that the plain process would have sent to other experts
    graphs: int  # that Dynamo compiled

    @property
    def passed(self) -> bool:
        agrees = self.loss_error <= self.loss_tolerance and self.gradient_error <= self.gradient_tolerance
        return agrees and self.rerouted <= _MOST_REROUTED


def compare(config: Config, mesh: Mesh) -> Comparison:
    """Take one step on packed documents, and return this rank's errors. Collective."""
    rows = random_rows(config.train.global_batch, config.train.seq_len, 256)
    plain = PlainTrainer(build_spec(config, 0), config, torch.device("cpu"), None, open_teacher(config))
    model = shard_model(build_spec(config, 0), config, mesh, teacher=open_teacher(config))
    load_weights(model, None)
    _start_adapters(plain, model)

    routing = None
    if model.balancer and model.dtype != torch.float32 and mesh.world.size == 1:
        routing = SameRouting(model.balancer)
        model.batcher.is_fixed = True  # so that both take the tokens in the same order
    graphs_before = counters["stats"]["unique_graphs"]
    batch = model.batcher.cut(part_of(rows, model.batcher.rows), mesh.world.host_group)
    loss, _, _ = TrainStep(model, config).forward_backward(batch, step=1)
    with routing or nullcontext():
        true_loss = plain.forward_backward(rows)
    errors = _gradient_errors(plain, model)
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])

    tolerance = TOLERANCES["fp8" if config.precision.fp8 else str(model.dtype).removeprefix("torch.")]
    return Comparison(
        loss_error=abs(loss / true_loss - 1),
        loss_tolerance=tolerance.loss,
        gradient_error=errors[worst],
        gradient_tolerance=tolerance.gradient,
        worst_parameter=worst,
        rerouted=routing.rerouted_share() if routing else 0,
        graphs=counters["stats"]["unique_graphs"] - graphs_before,
    )


@torch.no_grad()
def _start_adapters(plain: PlainTrainer, model: ShardedModel) -> None:
    """Give LoRA's B matrices random values. At their initial zeros, the A matrices have no gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, whole in plain.trainable.items():
        if "lora_B" in name:
            whole.normal_(std=0.02, generator=generator)
            if name in model.parameters:
                local(model.parameters[name]).copy_(whole[compat.local_region(model.parameters[name])])


def _gradient_errors(plain: PlainTrainer, model: ShardedModel) -> dict[str, float]:
    expected = {name: p.grad for name, p in plain.trainable.items() if p.grad is not None}
    typical = torch.cat([gradient.flatten() for gradient in expected.values()]).square().mean().sqrt()
    errors = {}
    for name in expected.keys() & model.trainable.keys():
        found, whole = model.trainable[name].grad, expected[name]
        difference = local(found).cpu() - whole[compat.local_region(found)]
        # A gradient that is zero but for rounding, as a key's bias has, is measured against the others.
        floor = 0.01 * typical * math.sqrt(whole.numel())
        errors[name] = float(difference.norm() / whole.norm().maximum(floor))
    return errors


def main(kind: str, *overrides: str) -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("launcher").setLevel(logging.INFO)
    model = model_overrides(kind, 2, Path("model").absolute())
    if "objective=distill" in overrides:
        model.append(f"teacher.path={save_teacher(Path('teacher').absolute())}")
    config = load_config([*model, *STEP.split(), "run.device=cuda", *overrides])
    with join_world(config.run) as world:
        comparison = compare(config, Mesh(config.mesh.fit(1), world))
    Path("result.json").write_text(json.dumps(asdict(comparison)))
    if not comparison.passed:
        sys.exit(f"The step differs from the plain process: {comparison}")


if __name__ == "__main__":
    main(*sys.argv[1:])
