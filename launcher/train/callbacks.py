"""Callbacks: a user's functions that the loop calls. docs/extending.md has the contract."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.components import Stateful
from launcher.common.errors import UsageError
from launcher.config.step import CallbackConfig
from launcher.config.targets import check_args, import_target
from launcher.train.step import StepResult

if TYPE_CHECKING:
    from launcher.train.loop import Loop

_HOOKS = ("on_start", "before_update", "after_eval", "after_save")


@dataclass(frozen=True)
class Callback:
    """Functions that the loop calls on every rank. `function` and `before_update` run each `every` steps."""

    function: Callable[["Loop", StepResult], None] | None = None  # after the update
    every: int = 1
    on_start: Callable[["Loop"], None] | None = lambda loop: None  # once, with the state loaded
    _: KW_ONLY
    before_update: Callable[["Loop"], None] | None = None  # with the gradients complete and not yet clipped
    after_eval: Callable[["Loop", dict[str, Any]], None] | None = None
    after_save: Callable[["Loop", Path], None] | None = None  # once the checkpoint is whole on disk
    state_dict: Callable[[], dict[str, Any]] | None = None  # what each checkpoint saves of it
    load_state_dict: Callable[[dict[str, Any]], object] | None = None  # on a resume, before `on_start`

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise UsageError(f"A callback's `every` is {self.every!r}; give a number of steps, 1 or more.")


def as_callback(given: Any) -> Callback:
    """Return a Callback for a function of the loop and the result, or for an object with hook methods."""
    if type(given) is Callback:
        return given
    hooks = {name: _method(given, name) for name in _HOOKS}
    function = _method(given, "after_step") or _method(given, "function")
    if function is None and callable(given):
        function = given
    if inspect.isclass(given) or not (function or any(hooks.values())):
        raise UsageError(
            f"{given!r} is not a callback; give a launcher.Callback, a function of (loop, result), "
            f"or an object with some of the methods after_step, {', '.join(_HOOKS)}."
        )
    hooks |= {name: _method(given, name) for name in ("state_dict", "load_state_dict")}
    return Callback(function, getattr(given, "every", 1), **hooks)


def stateful(callbacks: Sequence[Callback]) -> dict[str, Stateful]:
    """Return the callbacks that have state, by their class's name, with a number from the second on."""
    found, counts = {}, Counter[str]()
    for callback in callbacks:
        save, load = callback.state_dict, callback.load_state_dict
        if not (method := save or load):
            continue
        name = _owner_name(method)
        if not (save and load):
            raise UsageError(f"The callback {name} needs both state_dict and load_state_dict, or neither.")
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}_{counts[name]}"] = Stateful(save, load)
    return found


def _owner_name(method: Any) -> str:
    if isinstance(method, partial) and method.args:  # of a subclass of Callback
        return type(method.args[0]).__name__
    if inspect.ismethod(method):
        return type(method.__self__).__name__
    return "Callback"


def load_callback(entry: str | CallbackConfig) -> Callback:
    """Import the callback that an entry of the config's `callbacks` names.

    A class, or a function that takes no loop and result, is called with `args` to produce the callback.
    """
    if isinstance(entry, str):
        entry = CallbackConfig(entry)
    found = import_target("callbacks", entry.target)
    if inspect.isfunction(found) and len(_required(found) - entry.args.keys()) == 2:
        check_args("callbacks' args", found, 2, entry.args)
        found = partial(found, **entry.args)
    elif inspect.isfunction(found) or inspect.isclass(found):
        check_args("callbacks' args", found, 0, entry.args)
        found = found(**entry.args)
    elif entry.args:
        raise UsageError(f"callbacks has args for {entry.target}, which is already built; remove them.")
    callback = as_callback(found)
    return replace(callback, every=entry.every or callback.every)


def _method(given: Any, name: str) -> Any:
    """Return the method of that name, or None. In a subclass of Callback, a field would hide it."""
    method = getattr(type(given), name, None)
    if isinstance(given, Callback) and method is not getattr(Callback, name, None):
        return partial(method, given)  # type: ignore[arg-type, misc]
    return getattr(given, name, None)


def _required(function: Callable[..., Any]) -> set[str]:
    taken = inspect.signature(function).parameters.values()
    return {p.name for p in taken if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD}
