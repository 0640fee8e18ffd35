"""What a run says as it begins and as it ends."""

import logging
import shlex
from dataclasses import replace

from launcher.checkpoint.resume import StartingPoint
from launcher.config.schema import Config
from launcher.inference.generate import generate_from_run
from launcher.storage.rundir import Result
from launcher.train.model import ShardedModel

log = logging.getLogger(__name__)


def log_start(config: Config, model: ShardedModel, start: StartingPoint) -> None:
    world, train, slicer = model.mesh.world, config.train, model.slicer
    ranks = _counted(world.size, f"{world.device.type} rank") + ", chosen by mesh=auto" * config.mesh.planned
    trained = sum(parameter.numel() for parameter in model.trainable.values())
    size = f"{trained:,} LoRA and {model.size - trained:,} frozen" if config.lora.rank else f"{model.size:,}"
    dtype = str(model.dtype).removeprefix("torch.") + " and fp8" * config.precision.fp8
    turns = f"{slicer.micro_rows} at a time, {_counted(slicer.count, 'time')} a step"
    for line in (
        f"Run:    {config.run.dir}",
        f"Mesh:   {model.mesh.shape.describe(config.mesh)} on {ranks}",
        f"Model:  {size} parameters, computing in {dtype}{', compiled' * (model.compiler is not None)}",
        f"Batch:  {_counted(train.global_batch, 'row')} of {train.seq_len} tokens; a rank takes {turns}",
        *start.notes,
    ):
        log.info("%s", line)


def log_summary(config: Config, result: Result) -> None:
    path, completed = str(config.run.dir), result.status == "completed"
    if config.log.sample and completed:
        sample = generate_from_run(replace(config, resume=path), "", max_tokens=config.log.sample)
        log.info("A sample of the model's text:\n\n%s\n", sample)
    ending = "Completed" if completed else f"Stopped by {result.reason} after"
    log.info("%s step %d. The run is in %s", ending, result.step, path)
    if config.checkpointing.mode != "none":
        more = f" train.steps={2 * result.step}" if completed else ""
        log.info("To go on: python -m launcher %s%s", shlex.quote(f"resume={path}"), more)


def _counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
