"""Which of a run's checkpoints an export is made from."""

from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.common.messages import counted, say
from launcher.inference.best import best_folder
from launcher.storage.rundir import locate


def best_checkpoint(path: str) -> Checkpoint:
    return find_checkpoint(best_folder(path))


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
    chosen = [newest, *map(find_checkpoint, earlier[::-1][: count - 1])]
    if count > 1:  # they may lie far apart, since a run keeps its best and those before a phase
        say(f"Averaging the steps {', '.join(str(each.progress.step) for each in reversed(chosen))}.")
    return chosen
