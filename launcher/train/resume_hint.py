"""The command that resumes a run. This module needs no torch, since a sweep prints the command too."""

from typing import Any

from launcher.config.keys import imports_code
from launcher.config.parse import flatten, parse_section
from launcher.config.schema import TrainConfig
from launcher.config.train import ScheduleConfig
from launcher.storage.results import phase_starts
from launcher.storage.rundir import RunDirectory, read_stored_config


def resume_arguments(run: RunDirectory, stored: dict[str, Any], *, completed: bool) -> list[str]:
    """Return the arguments that resume a run, whose config is `stored`.

    A completed run is made twice as long, without a jump in its learning rate.
    """
    source, arguments = run.path, []
    if completed:
        train = parse_section(TrainConfig, stored["train"], "train.")
        steps, key = train.steps, train.length_key
        longer = 2 * getattr(train, key)
        if steps == 1:  # twice a small part of one step may still be one step
            key, longer = "steps", 2
        arguments.append(f"train.{key}={longer}".removesuffix(".0"))
        schedule = parse_section(ScheduleConfig, stored["schedule"], "schedule.")
        if (stable := schedule.last_stable_step(steps)) and _would_decay_again(run, stable):
            source = run.checkpoint(stable)
    if any(imports_code(key, value) for key, value in flatten(stored).items()):
        arguments.append("run.trust_code=true")
    return [f"resume={source}", *arguments]


def _would_decay_again(run: RunDirectory, step: int) -> bool:
    """Return True if a resume from that step would go through the WSD schedule's decay again.

    A resume takes its checkpoint's config, which may be of another schedule or of an earlier phase.
    """
    if step not in run.checkpoints() or step <= max(phase_starts(run), default=0):
        return False
    return read_stored_config(str(run.checkpoint(step)))["schedule"]["name"] == "wsd"
