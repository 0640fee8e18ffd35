"""A run's held-out losses by step. They come from its metrics, which a resume cuts and a branch copies."""

import json
from bisect import bisect_left
from contextlib import suppress

from launcher.common import progress
from launcher.storage import journal
from launcher.storage.rundir import RunDirectory, read_rows

Scores = dict[int, float]


def phase_starts(run: RunDirectory) -> list[int]:
    """For each phase after the first, the step after which it began."""
    return [{}, *read_rows(run.starts_file)][-1].get("phases", [])


def ranking_starts(run: RunDirectory) -> list[int]:
    """Return the steps after which a new phase, other validation data or another objective began."""
    last = [{}, *read_rows(run.starts_file)][-1]
    return sorted({*last.get("phases", []), *last.get("rankings", [])})


def read_scores(run: RunDirectory) -> Scores:
    """Return the validation losses that compare with that of the newest checkpoint."""
    rankings = scores_by_ranking(run)
    if saved := run.checkpoints():
        return rankings[bisect_left(ranking_starts(run), max(saved))]
    return rankings[-1]


def scores_by_ranking(run: RunDirectory) -> list[Scores]:
    """Return the finite validation losses, in groups of those that compare with each other."""
    starts = ranking_starts(run)
    scores: list[Scores] = [{} for _ in range(len(starts) + 1)]
    for line in journal.lines(run.metrics_file):
        progress.tick()
        if b'"eval_loss"' in line:  # which spares parsing the rows of training
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                scores[bisect_left(starts, row["step"])][row["step"]] = float(row["eval_loss"])
    return scores


def best_steps(scores: Scores) -> list[int]:
    """The best first, and of equal ones the earliest."""
    return sorted(scores, key=lambda step: (scores[step], step))


def evaluations_since_best(scores: Scores, every: int) -> int:
    """Of those at multiples of `every`, so that where a run was stopped makes no difference."""
    regular = {step: loss for step, loss in scores.items() if step % every == 0}
    return sum(step > best for best in best_steps(regular)[:1] for step in regular)
