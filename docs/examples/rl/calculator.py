"""A rollout function with a tool: after the model writes `add(3, 4)`, it is shown ` = 7`."""

import re
from typing import Any


def rollout(rollouts: list[Any], sampler: Any, calls: int = 3) -> None:
    for _ in range(calls):
        sampler.sample(rollouts, stop=[")"])
        rollouts = [one for one in rollouts if ")" in one.messages[-1]["content"] and sampler.room(one)]
        for one in rollouts:
            if call := re.search(r"add\((\d+), (\d+)\)", one.messages[-1]["content"]):
                sampler.supply(one, f" = {int(call[1]) + int(call[2])}")
        rollouts = [one for one in rollouts if sampler.room(one)]
    sampler.sample(rollouts)
