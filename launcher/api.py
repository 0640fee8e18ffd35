"""The Python API, which does what the command line does. Import these names from `launcher`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_pre_hook

from launcher.checkpoint.best import at_best
from launcher.common.errors import UsageError
from launcher.common.scheduler import adopt_tasks
from launcher.config.hydra.compose import load_stored_config
from launcher.config.hydra.run_or_model import check_has_data_to_score, load_run_or_model
from launcher.config.schema import Config
from launcher.exporting.export import export_run
from launcher.generation.model import LoadedModel, Prompt
from launcher.modeling.custom import plan_of
from launcher.parallel import fsdp
from launcher.parallel.branches import UnusedParameters
from launcher.parallel.compiler import Compiler
from launcher.parallel.fsdp_units import check_class_names
from launcher.parallel.mesh import Mesh
from launcher.parallel.parallelize import parallelize
from launcher.parallel.recompute import check_blocks
from launcher.parallel.world import World, join_world
from launcher.planner.auto import choose_mesh
from launcher.storage.files import Location
from launcher.storage.rundir import Result
from launcher.train import commands, run
from launcher.train.callbacks import Callback

if TYPE_CHECKING:  # it takes seconds to import
    from datasets import Dataset


@dataclass(frozen=True)
class Trainer:
    """Trains a run from Python. `dataset` and `eval_dataset` replace `data.path` and `data.eval_path`."""

    config: Config
    callbacks: Sequence[Callback] = ()
    dataset: "Dataset | None" = None
    eval_dataset: "Dataset | None" = None

    def run(self) -> Result:
        """Train in this process: alone, or as one of torchrun's ranks, all of which must call it."""
        _check_ranks(self.config)
        if hasattr(self.callbacks, "features"):
            raise UsageError(
                "Trainer's second argument is its callbacks; write Trainer(config, dataset=...)."
            )
        return run.run(self.config, self.callbacks, choose_mesh, datasets=(self.dataset, self.eval_dataset))


def evaluate(
    run_dir: str | Path,
    overrides: Sequence[str] = (),
    *,
    eval_dataset: "Dataset | None" = None,
    best: bool = False,
) -> dict[str, Any]:
    """Return `step`, `eval_loss` and the other metrics of a run or a model. Every rank must call it."""
    config = _config_of(run_dir, overrides, best)
    if eval_dataset is None:
        check_has_data_to_score(config)
    _check_ranks(config)
    return commands.evaluate(config, eval_dataset)


def load(
    run_or_model: str | Path, overrides: Sequence[str] = (), *, best: bool = False, raw: bool = False
) -> LoadedModel:
    """Load a run, a checkpoint, an export or a hub model, to generate with it. Call it from one process.

    With `raw`, a text is continued as it is, and never goes through the chat template.
    """
    return LoadedModel(_config_of(run_or_model, overrides, best), raw=raw).with_weights()


def generate(
    run_dir: str | Path, prompt: Prompt, overrides: Sequence[str] = (), *, best: bool = False, **sampling: Any
) -> Any:
    """Return `load(run_dir).generate(prompt)`: the text that follows a prompt or a list of messages."""
    return LoadedModel(_config_of(run_dir, overrides, best)).generate(prompt, **sampling)


def generate_file(
    run_dir: str | Path,
    prompts: str | Path,
    overrides: Sequence[str] = (),
    *,
    best: bool = False,
    **sampling: Any,
) -> list[dict[str, Any]]:
    """Return the records of the file `prompts`, with `generated` and `finish_reason` added.

    Call it from one process.
    """
    return list(LoadedModel(_config_of(run_dir, overrides, best)).answer_file(str(prompts), **sampling))


def export(run_dir: str | Path, folder: str | Path, overrides: Sequence[str] = (), **form: Any) -> Location:
    """Write a run as a Hugging Face folder, and return its location. Call it from one process.

    `form` takes `dtype`, `adapter`, `best` and `average`.
    """
    return export_run(load_stored_config(run_dir, overrides), folder, **form)


@dataclass(frozen=True)
class Share:
    """This process's place among those that share a batch."""

    rank: int
    ranks: int
    device: torch.device

    def rows(self, batch: Tensor) -> Tensor:
        """Return this rank's equal part of a global batch, on its device."""
        if len(batch) % self.ranks:
            raise UsageError(
                f"{self.ranks} ranks cannot share {len(batch)} sequences evenly; use a multiple."
            )
        return batch.chunk(self.ranks)[self.rank].to(self.device)


@contextmanager
def sharded(model: nn.Module, config: Config) -> Iterator[Share]:
    """Shard `model` in place for a loop of your own, with rank 0's weights. Every rank must enter it.

    Gradients are averaged over the ranks, as by DistributedDataParallel.
    """
    _check_ranks(config)
    plan = plan_of(model)
    with join_world(config.run) as world:
        shape = config.mesh.fit(world.size, world.per_node)
        if (
            shape.cp * shape.tp * shape.pp * shape.ep > 1
            or config.precision.fp8
            or config.offload.activations
        ):
            raise UsageError(
                "mesh.cp, mesh.tp, mesh.pp, mesh.ep, fp8 and offloaded activations need the trainer's own "
                "step; turn them off, or train the model with model=custom."
            )
        check_blocks(plan.blocks_of(model), config)
        check_class_names(model, plan, config.fsdp)
        # Not by default, since a user's loop may change its shapes at every step.
        compiler = Compiler() if config.train.compile is True else None
        _broadcast_weights(model, world)
        parallelize(model, plan, config, Mesh(shape, world), compiler=compiler)
        for module in model.modules():
            if isinstance(module, FSDPModule):  # torch's own divide factor goes wrong on some meshes
                module.set_all_reduce_hook(lambda gradient: gradient.div_(world.size))  # type: ignore[arg-type]
        model.register_forward_hook(_release_after_inference)
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        unused = UnusedParameters(world, [model], trainable)
        with register_optimizer_step_pre_hook(unused.before_step):
            yield Share(world.rank, world.size, world.device)


def _config_of(run_dir: str | Path, overrides: Sequence[str], best: bool) -> Config:
    config = load_run_or_model(run_dir, overrides)
    return at_best(config) if best else config


def _release_after_inference(model: nn.Module, args: Any, output: Any) -> None:
    if not torch.is_grad_enabled():
        fsdp.reshard(model)


def _broadcast_weights(model: nn.Module, world: World) -> None:
    """Give every rank the weights of rank 0. Collective."""
    for tensor in model.state_dict().values():
        if tensor.is_meta:
            raise UsageError("The model's weights are on the meta device; give them values first.")
        shared = tensor.cpu().contiguous()
        dist.broadcast(shared, src=0, group=world.host_group)
        tensor.copy_(shared)


def _check_ranks(config: Config) -> None:
    """Refuse a `run.nproc` that differs from the number of processes that are running."""
    adopt_tasks()
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if config.run.nproc not in (None, ranks):
        raise UsageError(
            f"run.nproc={config.run.nproc}, and the Python API starts no processes; "
            f"start the script with `torchrun --nproc-per-node {config.run.nproc}`, or set run.nproc=null."
        )
