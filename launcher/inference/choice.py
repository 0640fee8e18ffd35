"""Which of a run's checkpoints an export is made from."""

from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.errors import UsageError
from launcher.messages import counted
from launcher.storage.rundir import locate
from launcher.storage.scores import best_steps, read_scores


def best_checkpoint(path: str) -> Checkpoint:
    run, named = locate(path)
    if named:
        raise UsageError(f"--best chooses among a run's checkpoints; give {run.path}, or leave it out.")
    ranked, saved = best_steps(read_scores(run)), run.checkpoints()
    if not ranked:
        raise UsageError(f"--best goes by the held-out loss, and {run.path} has none; leave it out.")
    if ranked[0] not in saved:
        cure = "Train with checkpointing.keep_best=true"
        if kept := [step for step in ranked if step in saved]:
            cure += f", or export the best that is left, {saved[kept[0]]}"
        raise UsageError(f"The best step of {run.path} is {ranked[0]}, which has no checkpoint. {cure}.")
    return find_checkpoint(saved[ranked[0]])


def last_checkpoints(path: str, count: int) -> list[Checkpoint]:
    """The newest first: the one that `path` names, and those before it."""
    newest = find_checkpoint(path)
    run, _ = locate(newest.path)
    earlier = [folder for step, folder in run.checkpoints().items() if step < newest.progress.step]
    if len(earlier) + 1 < count:
        raise UsageError(
            f"--average {count} needs as many checkpoints, and {run.path} has "
            f"{counted(len(earlier) + 1, 'checkpoint')} up to step {newest.progress.step}; "
            "average fewer, or train with a larger checkpointing.keep."
        )
    return [newest, *map(find_checkpoint, earlier[::-1][: count - 1])]
