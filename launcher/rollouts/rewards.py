"""Calling the reward functions, in parallel and with a time limit, and checking what they return.

A call gets one whole group, so a function that compares its inputs gives the same rewards on any mesh.
"""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from queue import Empty, SimpleQueue
from threading import Thread
from types import SimpleNamespace
from typing import Any

import numpy as np

from launcher.common import progress
from launcher.common.errors import BatchError, UsageError, describe_exception
from launcher.config.rollout import BUILT_IN_REWARDS, RewardConfig
from launcher.config.schema import Config
from launcher.config.targets import import_callable
from launcher.rollouts import builtin_rewards
from launcher.rollouts.rollout import Group

_POLL_SECONDS = 0.2
_FIX = "Fix the function, or have it return None where it does not apply."


class Reward:
    """One entry of `objective.rewards`, imported."""

    def __init__(self, entry: RewardConfig) -> None:
        target, self.weight, self.args = entry.target, entry.weight, entry.args
        is_built_in = target in BUILT_IN_REWARDS
        found: Any = (
            getattr(builtin_rewards, target) if is_built_in else import_callable("objective.rewards", target)
        )
        self.name = entry.name or target.replace(":", ".").rpartition(".")[2]
        try:
            if inspect.isclass(found):
                found, self.args = found(**entry.args), {}
            self.signature = inspect.signature(found)
            self.signature.bind_partial(**self.args)
        except TypeError as error:
            raise UsageError(f"The args of the reward {self.name} do not fit it: {error}.") from None
        self.function: Callable[..., Any] = found
        self.is_async = inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(
            type(found).__call__
        )

    def arguments(self, group: Group, state: SimpleNamespace) -> dict[str, Any]:
        """Return the keyword arguments for a group: as many of trl's as the function takes."""
        names = dict.fromkeys(name for one in group for name in one.columns)
        given: dict[str, Any] = {name: [one.columns.get(name) for one in group] for name in names}
        given |= {
            "prompts": [one.prompt for one in group],
            "completions": [
                one.text if isinstance(one.prompt, str) else _messages(one.messages) for one in group
            ],
            "completion_ids": [one.completion_ids for one in group],
            "trainer_state": state,
        }
        parameters = self.signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}
        given = deepcopy(given) | self.args  # so that no function can change what is trained on
        try:
            self.signature.bind(**given)
        except TypeError as error:
            offered = ", ".join(["prompts", "completions", "completion_ids", *names])
            raise UsageError(
                f"The reward {self.name} cannot be called: {error}. It gets {offered}, and its args."
            ) from None
        return given


def _messages(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return turns or [{"role": "assistant", "content": ""}]


@dataclass
class _Call:
    """A reward function's call for one group."""

    reward: Reward
    group: Group
    arguments: dict[str, Any]
    result: Future[Any] = field(default_factory=Future)
    began: float = math.inf

    def run(self) -> None:
        if not self.result.set_running_or_notify_cancel():
            return
        self.began = time.monotonic()
        try:
            value = self.reward.function(**self.arguments)
            if inspect.iscoroutine(value):
                asyncio.run_coroutine_threadsafe(self._await(value), _event_loop())
            else:
                self.result.set_result(value)
        except (Exception, SystemExit) as error:
            self.result.set_exception(error)

    async def _await(self, coroutine: Any) -> None:
        try:
            self.result.set_result(await coroutine)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.result.set_exception(error)

    def failure(self, what: str, index: int | None = None, fix: str = _FIX) -> BatchError:
        """Return the error for this call. `index` is that of the sample at fault, if it is known."""
        one = self.group[index or 0]
        which = "Its completion" if index is not None else f"The first of its {len(self.group)} completions"
        return BatchError(
            f"The reward {self.reward.name} {what}.\nThe prompt: {one.prompt!r:.600}\n"
            f"{which}: {one.text!r:.600}\nThe columns: {one.columns!r:.600}\n{fix}"
        )

    def values(self) -> list[float | None]:
        """Return what the finished call gave, or raise BatchError."""
        if error := self.result.exception():
            fix = "Set objective.reward_threads=0." if "main thread" in str(error) else _FIX
            raise self.failure(f"raised {describe_exception(error)}", fix=fix)
        values = self.result.result()
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(self.group):
            raise self.failure(
                f"returned {values!r:.200}, and must return a list of {len(self.group)} numbers"
            )
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise self.failure(f"returned {value!r:.200}, which is not a finite number", index)
        return [None if value is None else float(value) for value in values]


class Rewards:
    """All reward functions of a run."""

    def __init__(self, config: Config) -> None:
        self.config, self.last_step = config.objective, config.train.steps
        self.functions: dict[str, Reward] = {}
        for reward in map(Reward, config.objective.reward_entries):
            if reward.name in self.functions:
                raise UsageError(
                    f"Two rewards are named {reward.name}; give one a `name` in objective.rewards."
                )
            self.functions[reward.name] = reward

    def score(self, groups: Sequence[Group], steps_done: int) -> None:
        """Fill in the rewards of each rollout. Raises BatchError if a function fails or hangs."""
        state = SimpleNamespace(global_step=steps_done, max_steps=self.last_step)
        by_function = [
            [_Call(reward, group, reward.arguments(group, state)) for group in groups]
            for reward in self.functions.values()
        ]
        calls = [call for own in by_function for call in own]
        try:
            for own in filter(None, by_function):
                self._start(own)
            self._wait_for(calls)
        finally:
            for call in calls:
                call.result.cancel()
        for call in calls:
            for rollout, value in zip(call.group, call.values(), strict=True):
                rollout.rewards[call.reward.name] = value
                if value is not None:
                    rollout.reward = (rollout.reward or 0.0) + call.reward.weight * value

    def _start(self, calls: list[_Call]) -> None:
        """Start one function's calls, on daemon threads so that a hung one cannot keep the job alive."""
        queue: SimpleQueue[_Call] = SimpleQueue()

        def work() -> None:
            with suppress(Empty):
                while True:
                    queue.get_nowait().run()
                    progress.tick()

        for call in calls:
            queue.put(call)
        if calls[0].reward.is_async or not self.config.reward_threads:
            work()
            return
        for _ in range(min(len(calls), self.config.reward_threads)):
            Thread(target=work, name="reward", daemon=True).start()

    def _wait_for(self, calls: list[_Call]) -> None:
        limit = self.config.reward_timeout
        while calls:
            wait([call.result for call in calls], _POLL_SECONDS, FIRST_EXCEPTION)
            progress.tick()  # the time limit here takes the watchdog's place
            running = []
            for call in calls:
                if call.result.done():
                    call.values()
                elif time.monotonic() - call.began > limit:
                    raise call.failure(
                        f"has not returned in {limit:g} s",
                        fix="Fix the function, or raise objective.reward_timeout.",
                    )
                else:
                    running.append(call)
            calls = running


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop of the async rewards. It lasts, since a client's connections belong to one loop."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


def advantages(group: Group, kind: str) -> list[float]:
    """Return each sample's advantage. One with no reward has 0, and takes no part in the others'."""
    rewards = np.array([np.nan if one.reward is None else one.reward for one in group])
    scored = rewards[~np.isnan(rewards)]
    if not has_signal(group):
        return [0.0] * len(group)
    centred = np.nan_to_num(rewards - scored.mean())
    if kind == "group_std":
        centred /= scored.std(ddof=1) + 1e-4
    elif kind == "leave_one_out":
        centred *= len(scored) / (len(scored) - 1)
    return centred.tolist()


def has_signal(group: Group) -> bool:
    """Return True if the group's rewards differ, so that it has something to teach."""
    return len({one.reward for one in group} - {None}) > 1
