"""A sweep's settings, each with the mean and the spread of its seeds."""

import json
import math
import statistics
from dataclasses import dataclass
from typing import Any

import mpmath

from launcher.tracking.ranking import MAXIMISED, Ranking, brief

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Setting:
    values: dict[str, Any]  # of the swept keys but the seed
    scores: list[float]  # of its ranked jobs
    jobs: int

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


class Settings:
    """The settings of a sweep, best first. One with a failed seed comes last, as its mean would flatter
    it."""

    def __init__(self, ranking: Ranking) -> None:
        self.objective, self.keys = ranking.objective, [key for key in ranking.keys if key != "seed"]
        groups: dict[str, list[Any]] = {}
        for job in ranking.jobs:
            # A job that does not compare with the others is no further seed of their setting.
            if job.run.path.name not in ranking.notes:
                groups.setdefault(json.dumps([job.values[key] for key in self.keys]), []).append(job)
        sign = -1 if ranking.objective in MAXIMISED else 1
        self.settings = [
            Setting(
                {key: jobs[0].values[key] for key in self.keys},
                [job.objective for job in jobs if job.objective is not None],
                len(jobs),
            )
            for jobs in groups.values()
        ]
        self.settings.sort(
            key=lambda one: (len(one.scores) < one.jobs, one.mean is None, sign * (one.mean or 0))
        )

    @property
    def has_seeds(self) -> bool:
        return any(setting.jobs > 1 for setting in self.settings)

    def rows(self) -> list[list[Any]]:
        rows: list[list[Any]] = [["rank", "metric", "mean", "std", "seeds", "unranked", *self.keys]]
        for place, one in enumerate(self.settings, 1):
            counts = len(one.scores), one.jobs - len(one.scores)
            rows.append(
                [
                    place if one.scores else None,
                    self.objective,
                    one.mean,
                    one.std,
                    *counts,
                    *one.values.values(),
                ]
            )
        return rows

    def verdict(self) -> str | None:
        """Say whether the best two settings differ by more than their seeds do, by Welch's t-test."""
        best = [setting for setting in self.settings[:2] if setting.scores]
        if len(best) < 2:
            return None
        if min(len(setting.scores) for setting in best) < 2:
            return "The best two settings cannot be told apart without at least two seeds of each."
        first, second = best[0].scores, best[1].scores
        p = welch_p_value(first, second)
        gap = f"their means differ by {brief(abs(statistics.fmean(first) - statistics.fmean(second)))}"
        test = f"(Welch's t-test, p = {p:.2g})"
        if p < _SIGNIFICANCE:
            return f"The best two settings differ by more than their seeds do: {gap} {test}."
        return f"The best two settings cannot be told apart: {gap}, which the seeds could explain {test}."


def welch_p_value(first: list[float], second: list[float]) -> float:
    """Return the two-sided p-value of Welch's t-test."""
    variances = [statistics.variance(sample) / len(sample) for sample in (first, second)]
    gap, variance = statistics.fmean(first) - statistics.fmean(second), math.fsum(variances)
    if not variance:
        return float(gap == 0)
    freedom = variance**2 / (variances[0] ** 2 / (len(first) - 1) + variances[1] ** 2 / (len(second) - 1))
    return float(
        mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + gap**2 / variance), regularized=True)
    )
