"""A reward that `verify` adds to an RL run, so that every group has a gradient to compare."""

from collections.abc import Sequence


def tie_breaker(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    return [(sum(ids) + index) % 7 / 7 for index, ids in enumerate(completion_ids)]
