"""The learning rate, as a function of the step: there is no state to save."""

import math

from launcher.config.schema import Config


def learning_rate(config: Config, step: int) -> float:
    """For the update of `step`, counted from 1."""
    schedule, steps, peak = config.schedule, config.train.steps, config.optim.lr
    if step <= schedule.warmup:
        return peak * step / schedule.warmup
    begin = schedule.warmup
    if schedule.name == "wsd":
        begin = max(begin, steps - round(steps * schedule.decay_fraction))
    if schedule.name == "constant" or step <= begin:
        return peak
    progress = (step - begin) / (steps - begin)
    left = 1 - progress
    if schedule.name == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * left)
