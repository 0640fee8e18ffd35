"""What a search such as Optuna is told of each trial: one number, which means the same in all of them."""

from collections.abc import Sequence

from launcher.common.errors import RunError, UsageError
from launcher.tracking.ranking import ACCURACY, Outcome, Scoring, choose_metric, obstacle


class SearchObjective:
    def __init__(self, samples: Sequence[Scoring], wanted: str) -> None:
        """Choose the metric by `samples` of the search space, since the later trials are not known yet."""
        if wanted == "none":
            raise UsageError("A search needs a metric to follow; set sweep.objective=auto.")
        try:
            self._metric = choose_metric(samples, wanted)
        except UsageError as error:
            raise UsageError(f"{error} A search cannot do without a ranking.") from None
        self._told: list[Scoring] = []

    def continue_study(self, earlier: Sequence[Outcome]) -> None:
        """Hold the new trials to those that a stored study remembers."""
        for outcome in earlier:
            if outcome.changed:
                raise UsageError(
                    f"{outcome.changed} has changed since the trials that this study remembers; "
                    "set another hydra.sweeper.study_name and another run.dir."
                )
            if outcome.scoring:
                self._told.append(outcome.scoring)

    def value(self, outcome: Outcome) -> float:
        """Return the number to minimise. RunError fails this trial, and UsageError ends the search."""
        scoring, metric = outcome.scoring, self._metric
        if scoring and not scoring.is_validated and metric == "eval_loss":
            metric = "loss"
        value = outcome.value(metric)
        if scoring is None or value is None:
            raise RunError(f"{outcome.run.path.name} has no {metric}.")
        if cause := obstacle([*self._told, scoring], metric):
            raise UsageError(
                f"The trial {outcome.run.path.name} does not compare with the earlier ones, because {cause}. "
                "Keep that key the same in all trials of a study."
            )
        self._told.append(scoring)
        return 1 - value if metric == ACCURACY else value
