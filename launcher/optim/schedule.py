"""The learning-rate schedule, and the second warm-up after a resume that raises the learning rate."""

import logging
import math
from dataclasses import replace

from launcher.checkpoint.state import Checkpoint, Progress
from launcher.config.parse import parse_section
from launcher.config.schema import Config
from launcher.config.train import ScheduleConfig

log = logging.getLogger(__name__)

_SHARP = 1.5  # a change of the rate by this factor, either way, is worth a line in the log


def learning_rate(config: Config, step: int, progress: Progress | None = None) -> float:
    """Return the learning rate of `step`, counted from 1. Without `progress`, ignore any re-warm-up."""
    rate = _scheduled(config, step)
    if progress is None or progress.rewarmup_lr is None:
        return rate
    taken, floor = step - progress.rewarmup_step, progress.rewarmup_lr
    length = config.schedule.rewarmup or progress.rewarmup_steps
    if taken >= length or rate <= floor:
        return rate
    return floor + (rate - floor) * taken / length


def _scheduled(config: Config, step: int) -> float:
    schedule, steps, peak = config.schedule, config.train.steps, config.optim.peak_lr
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
    """Start a re-warm-up in `progress` if the resume makes the run longer and so raises its learning rate."""
    stored, step = checkpoint.config, progress.step
    before = replace(
        config,
        schedule=parse_section(ScheduleConfig, stored["schedule"], "schedule."),
        train=replace(config.train, steps=stored["train"]["steps"], _previous=None),
        optim=replace(config.optim, lr=stored["optim"]["lr"]),
    )
    if before == config:  # a re-warm-up that is under way goes on
        return
    # Both at the same step, so that the schedule's own slope is not taken for a change.
    old, new = learning_rate(before, step, progress), _scheduled(config, step)
    progress.rewarmup_lr = None
    if step == config.train.steps:
        return
    longer = replace(before, train=config.train)
    if new > old and (config.schedule.rewarmup or _scheduled(longer, step) > _scheduled(before, step)):
        progress.rewarmup_step, progress.rewarmup_lr = step, old
        progress.rewarmup_steps = config.schedule.rewarmup or before.schedule.default_rewarmup(step)
        end = step + progress.rewarmup_steps
        log.info("The learning rate climbs from %.2e to its schedule by step %d.", old, end)
    elif max(old, new) > min(old, new) * _SHARP:  # by the user's own change of the rate or the schedule
        log.info(
            "This resume changes the learning rate from %.2e to %.2e.", old, _scheduled(config, step + 1)
        )
