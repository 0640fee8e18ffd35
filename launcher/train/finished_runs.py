"""Protecting a finished run from commands that would only rewrite its record."""

from launcher.checkpoint.changes import changed_training_keys
from launcher.checkpoint.resume import StartingPoint, launch_that_saved
from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.storage.rundir import RunDirectory, locate
from launcher.train.loop import last_step

_EXTENDING_KEYS = ("train.steps", "train.epochs", "train.tokens", "eval.patience", "schedule.rewarmup")


def check_changes(config: Config, start: StartingPoint, validation: str) -> None:
    """Refuse settings that no step would use, and a new experiment in the directory of a finished run.

    `validation` is the hash of what this launch computes the validation loss on.
    """
    if (checkpoint := start.checkpoint) is None:
        return
    run, step = locate(checkpoint.path)[0].path, checkpoint.progress.step
    changes = changed_training_keys(checkpoint, config)
    is_over = _has_no_step_left(config, start)
    for key, (old, new) in changes.items():
        change = f"{key} is {new} now and was {old} in {run}"
        if is_over:
            raise UsageError(
                f"{change}, which is at step {step} and has no step left to use it. Set another run.dir "
                f"for a new run, or continue this one with resume={run} and a greater length."
            )
        is_asked_for = config.resume != "auto" or config.train.new_phase
        if start.is_complete and not is_asked_for and key not in _EXTENDING_KEYS:
            raise UsageError(
                f"{change}, which has finished. Set another run.dir for a new run, or continue this one with "
                f"the change by adding resume={run}."
            )
    if (
        step >= last_step(config)
        and launch_that_saved(checkpoint).get("validation", validation) != validation
    ):
        raise UsageError(
            f"The validation data or the objective's code are not those of {run}, which is at step {step} "
            f"and has no step left. To score it anew, use `python -m launcher eval {run}` with the new data."
        )


def is_idle(config: Config, start: StartingPoint, directory: RunDirectory) -> bool:
    """Return True if this launch takes no step, in the directory of a run that ended where it begins."""
    if not (start.checkpoint and start.ended and _has_no_step_left(config, start)):
        return False
    return locate(start.checkpoint.path)[0].path.resolve() == directory.path.resolve()


def _has_no_step_left(config: Config, start: StartingPoint) -> bool:
    assert start.checkpoint
    if start.checkpoint.progress.step >= last_step(config):
        return True
    stored = start.checkpoint.config["eval"]
    is_as_patient = (stored.get("patience"), stored["every"]) == (config.eval.patience, config.eval.every)
    return start.ended is not None and start.ended.reason == "eval.patience" and is_as_patient
