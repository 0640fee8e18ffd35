"""Finding the checkpoint with the lowest validation loss. The command line imports this, so no torch."""

from dataclasses import replace

from launcher.common.errors import UsageError
from launcher.config.hydra.run_or_model import is_run
from launcher.config.schema import Config
from launcher.storage.files import Location
from launcher.storage.results import best_steps, read_scores
from launcher.storage.rundir import locate


def at_best(config: Config) -> Config:
    """Return the config with `resume` pointing at its run's best checkpoint."""
    if not is_run(config):
        raise UsageError("--best chooses among a run's checkpoints; name a RUN_DIR first, or leave it out.")
    return replace(config, resume=str(best_folder(config.resume)))


def best_folder(path: str) -> Location:
    run, named = locate(path)
    if named:
        raise UsageError(f"--best chooses among a run's checkpoints; give {run.path}, or leave it out.")
    ranked, saved = best_steps(read_scores(run)), run.checkpoints()
    if not ranked:
        raise UsageError(f"--best uses the validation loss, and {run.path} has none; leave it out.")
    if ranked[0] not in saved:
        fix = "Train with checkpointing.keep_best=true"
        kept = [step for step in ranked if step in saved]
        if kept:
            fix += f", or name the best that is left, {saved[kept[0]]}"
        raise UsageError(f"The best step of {run.path} is {ranked[0]}, which has no checkpoint. {fix}.")
    return saved[ranked[0]]
