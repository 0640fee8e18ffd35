"""The summaries that a run prints at its start and at its end."""

import gc
import logging
import shlex
from dataclasses import asdict, replace

from launcher.batching.micro_batcher import MicroBatcher
from launcher.checkpoint.resume import StartingPoint
from launcher.common.messages import counted, duration
from launcher.config.schema import Config, describe_learning_rate
from launcher.generation.model import LoadedModel
from launcher.modeling.lora.updates import TOKEN_UPDATE
from launcher.modeling.moe import MoeSpec
from launcher.modeling.spec import ModelSpec
from launcher.parallel.world import World
from launcher.storage.rundir import Result, RunDirectory
from launcher.train.model import ShardedModel
from launcher.train.resume_hint import resume_arguments

log = logging.getLogger(__name__)


def log_start(config: Config, model: ShardedModel, start: StartingPoint, length: list[str]) -> None:
    world = model.mesh.world
    ranks = counted(world.size, f"{world.device.type} rank")
    if config.mesh.planned:
        ranks += ", chosen by mesh=auto"
    size = f"{model.size:,}"
    if frozen := model.size - model.trained_size:
        size = f"{model.trained_size:,} {'LoRA' if config.lora.rank else 'trained'} and {frozen:,} frozen"
    compute = str(model.dtype).removeprefix("torch.")
    if config.precision.fp8:
        compute += " and fp8"
    if model.compiler:
        compute += ", compiled"
    for line in (
        f"Run:    {config.run.dir}",
        f"Mesh:   {model.mesh.shape.describe(config.mesh)} on {ranks}",
        f"Model:  {size} parameters{_describe_quantized(model.spec)}, computing in {compute}",
        *_describe_teacher(model),
        *_describe_batches(model.batcher, start.checkpoint.progress.step + 1 if start.checkpoint else 1),
        *length,
        f"Optim:  {config.optim.name}, {describe_learning_rate(config, model.spec.width)}",
        *_describe_trained_tokens(config, model),
        *_describe_experts(model.spec.moe),
        *start.notes,
    ):
        log.info("%s", line)


def _describe_quantized(spec: ModelSpec) -> str:
    return f", {spec.quantized_size():,} of them in 4 bits" if spec.quantized else ""


def _describe_teacher(model: ShardedModel) -> list[str]:
    if not model.teacher:
        return []
    teacher = model.teacher.teacher
    return [f"Teacher: {teacher.name}, {teacher.size:,} parameters{_describe_quantized(teacher.spec)}"]


def _describe_batches(batcher: MicroBatcher, first_step: int) -> list[str]:
    def describe(step: int) -> str:
        own, config = batcher.of_step(step), batcher.config
        if config.objective.samples_rollouts:
            samples = counted(config.objective.samples_per_prompt, "sample")
            prompts = counted(own.global_batch, "prompt")
            return f"{prompts}, each with {samples} of up to {config.rollout.max_tokens} tokens"
        split = f"micro-batch {own.micro_rows}, gradient accumulation {own.count}"
        return f"{counted(own.global_batch, 'sequence')} of {own.seq_len} tokens; {split}"

    later = [entry.step for entry in batcher.config.train.batch_ramp if entry.step > first_step]
    return [f"Batch:  {describe(first_step)}", *(f"        from step {n:,}, {describe(n)}" for n in later)]


def _describe_trained_tokens(config: Config, model: ShardedModel) -> list[str]:
    if not any(name.endswith(TOKEN_UPDATE) for name in model.names):
        return []
    tokens = counted(len(config.lora.token_ids or ()), "token")
    return [f"LoRA:   also trains the rows of {tokens} (lora.token_ids)"]


def _describe_experts(moe: MoeSpec | None) -> list[str]:
    if moe is None:
        return []
    balance = f"moe.balance={moe.balance}"
    if moe.weight:
        balance += f" with moe.weight={moe.weight:g}"
    if moe.reason:
        balance += f", {moe.reason}"
    return [f"Experts: {moe.active} of {moe.experts} per token; {balance}"]


def log_summary(config: Config, result: Result, world: World, seconds: dict[str, float]) -> None:
    """Print how the run ended, a sample of its text if asked for, and how to resume it. Collective."""
    path, completed = str(config.run.dir), result.status == "completed"
    if config.log.sample and completed:
        gc.collect()  # the trained model's memory
        sample = LoadedModel(replace(config, resume=path), world).generate("", max_tokens=config.log.sample)
        log.info("A sample of the model's text:\n\n%s\n", sample)
    shown = {name: value for name, value in seconds.items() if value >= 0.05}
    log.info("Time:   %s", ", ".join(f"{name} {duration(value)}" for name, value in shown.items()))
    if completed:
        log.info("Completed step %d. The run is in %s", result.step, path)
    else:
        log.info("Stopped by %s after step %d. The run is in %s", result.reason, result.step, path)
    if result.best_step not in (None, result.step):
        best = "validation reward was highest" if config.objective.rewards else "validation loss was lowest"
        log.info("The %s at step %d.", best, result.best_step)
        if world.is_main and result.best_step in RunDirectory(path).checkpoints():
            log.info("To export that step: python -m launcher export %s OUT_DIR --best", shlex.quote(path))
        if completed:
            log.info("More steps on the same data may overfit.")
    if result.reason == "eval.patience":
        log.info("It has not improved in eval.patience=%d evaluations.", config.eval.patience)
    elif config.checkpointing.mode != "none" and world.is_main:
        arguments = resume_arguments(RunDirectory(path), asdict(config), completed=completed)
        log.info("To resume: python -m launcher %s", shlex.join(arguments))
