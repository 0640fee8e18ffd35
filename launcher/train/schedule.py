"""The learning rate, as a function of the step, and its climb after a resume that raised it."""

import logging
import math
from dataclasses import replace

from launcher.checkpoint.state import Checkpoint, Progress
from launcher.config.parse import parse_section
from launcher.config.schema import Config, ScheduleConfig

log = logging.getLogger(__name__)

_SHARP = 1.5  # a change of the rate by this factor, either way


def learning_rate(config: Config, step: int, progress: Progress | None = None) -> float:
    """For the update of `step`, counted from 1. Without `progress`, as if the run had no re-warm-up."""
    rate = _scheduled(config, step)
    if progress is None or progress.rewarmup_lr is None:
        return rate
    taken, floor = step - progress.rewarmup_step, progress.rewarmup_lr
    if taken >= config.schedule.rewarmup or rate <= floor:
        return rate
    return floor + (rate - floor) * taken / config.schedule.rewarmup


def _scheduled(config: Config, step: int) -> float:
    schedule, steps, peak = config.schedule, config.train.steps, config.optim.lr
    warmup, begin = schedule.warmup_steps(steps), schedule.decay_start(steps)
    if step <= warmup:
        return peak * step / warmup
    if schedule.name == "constant" or step <= begin:
        return peak
    progress = (step - begin) / (steps - begin)
    left = 1 - progress
    if schedule.name == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * left)


def resume_schedule(config: Config, checkpoint: Checkpoint, progress: Progress) -> None:
    """Where the resume changes the schedule, begin a re-warm-up in `progress`, or warn of a sharp change."""
    stored, step = checkpoint.config, progress.step
    before = replace(
        config,
        schedule=parse_section(ScheduleConfig, stored["schedule"], "schedule."),
        train=replace(config.train, steps=stored["train"]["steps"]),
        optim=replace(config.optim, lr=stored["optim"]["lr"]),
    )
    if before == config:  # a re-warm-up that is under way goes on
        return
    # Both at the same step, so that the schedule's own slope is not taken for a change.
    old, new = learning_rate(before, step, progress), _scheduled(config, step)
    progress.rewarmup_lr = None
    if step == config.train.steps:
        return
    jump = f"from {old:.2e} to {_scheduled(config, step + 1):.2e} in one step"
    if new > old and (steps := config.schedule.rewarmup):
        progress.rewarmup_step, progress.rewarmup_lr = step, old
        log.info("The learning rate climbs from %.2e to its schedule by step %d.", old, step + steps)
    elif new > old * _SHARP:
        log.warning(
            "This resume lifts the learning rate %s, which can undo training. To climb gradually, "
            "resume from %s with schedule.rewarmup=%d.",
            *(jump, checkpoint.path, before.schedule.advised_rewarmup(step)),
        )
    elif old > new * _SHARP:
        log.warning("This resume drops the learning rate %s.", jump)
