"""The command with which a run goes on soundly. It needs no torch, since a sweep prints it too."""

from launcher.config.keys import imports_code
from launcher.config.parse import flatten, parse_section
from launcher.config.schema import ScheduleConfig
from launcher.storage.rundir import RunDirectory, read_stored_config


def words_to_go_on(run: RunDirectory, *, completed: bool) -> list[str]:
    """A completed run is made twice as long, without a jump in its learning rate."""
    stored = read_stored_config(run.path)
    source, words = run.path, []
    if completed:
        steps = stored["train"]["steps"]
        words.append(f"train.steps={2 * steps}")
        schedule = parse_section(ScheduleConfig, stored["schedule"], "schedule.")
        if undecayed := run.checkpoints().get(schedule.last_stable_step(steps) or 0):
            source = undecayed
        elif schedule.name != "constant":
            words.append(f"schedule.rewarmup={schedule.rewarmup or schedule.advised_rewarmup(steps)}")
    if any(imports_code(key, value) for key, value in flatten(stored).items()):
        words.append("run.trust_code=true")
    return [f"resume={source}", *words]
