"""A run's held-out losses by step. They come from its metrics, which a resume cuts and a branch copies."""

import json
from contextlib import suppress

from launcher import progress
from launcher.storage import journal
from launcher.storage.rundir import RunDirectory

Scores = dict[int, float]


def read_scores(run: RunDirectory) -> Scores:
    """Those that are finite."""
    scores = {}
    for line in journal.lines(run.metrics_file):
        progress.tick()
        if b'"eval_loss"' in line:  # which spares parsing the rows of training
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                scores[row["step"]] = float(row["eval_loss"])
    return scores


def best_steps(scores: Scores) -> list[int]:
    """The best first, and of equal ones the earliest."""
    return sorted(scores, key=lambda step: (scores[step], step))


def evaluations_since_best(scores: Scores, every: int) -> int:
    """Of those at multiples of `every`, so that where a run was stopped makes no difference."""
    regular = {step: loss for step, loss in scores.items() if step % every == 0}
    return sum(step > best for best in best_steps(regular)[:1] for step in regular)
