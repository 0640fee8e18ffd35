"""The state that callbacks keep, saved from their `state_dict()` and restored on any mesh."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.checkpoint import forms
from launcher.checkpoint.buffers import digest_of
from launcher.checkpoint.tensors import Reader
from launcher.common.errors import UsageError
from launcher.parallel.mesh import plain
from launcher.parallel.world import World


@dataclass(frozen=True)
class Stateful:
    """The two methods with which a callback saves and restores its state."""

    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[dict[str, Any]], object]


class CallbackStates:
    """The ranks' states are joined into one, so each pipeline stage may hold entries of its own."""

    def __init__(self, callbacks: Mapping[str, Stateful], weights: Mapping[str, Tensor]) -> None:
        """`callbacks` go by the names under which they are saved. `weights` are this rank's parameters."""
        self.callbacks, self.weights = callbacks, weights

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        """Return the tensors to save, and the form of each callback's state. Collective."""
        if not self.callbacks:
            return {}, {}
        tensors: dict[str, Tensor] = {}
        own = world.together(partial(self._encode, tensors))
        digests = {key: digest_of(t) for key, t in tensors.items() if not isinstance(t, DTensor)}
        joined: dict[str, Any] = {}
        seen: dict[str, str] = {}
        for states, found in world.gather((own, digests)):
            for name, form in states.items():
                joined[name] = _join(joined.get(name, form), form, name)
            for key, digest in found.items():
                if seen.setdefault(key, digest) != digest:
                    raise _differs(key)
        return tensors, joined

    def load(self, reader: Reader, name: str, form: Any) -> None:
        """Restore each callback that the checkpoint knows. One that is new to the run starts afresh."""
        for owner, callback in self.callbacks.items():
            if owner in (form or {}):
                tensors: dict[str, Tensor] = {}
                allocate = partial(self._allocate, reader, name, tensors)
                state = forms.decode(self._own_part(form[owner]), allocate)
                if tensors:
                    reader.load({name: tensors})
                callback.load_state_dict(state)

    def _encode(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        states = {
            name: forms.encode(callback.state_dict(), name, tensors, "A callback")
            for name, callback in self.callbacks.items()
        }
        for key, tensor in tensors.items():
            if isinstance(tensor, DTensor) and getattr(self._weight_of(key), "shape", None) != tensor.shape:
                raise UsageError(
                    f"A callback's state {key} is sharded, and no other mesh could tell how to shard it. "
                    "Keep it under the name of the parameter whose shape it has, or save its full_tensor()."
                )
            tensors[key] = tensor.detach()
        return states

    def _weight_of(self, key: str) -> Tensor | None:
        """Return the parameter whose name is part of that key, if this rank has it."""
        names = [name for name in self.weights if f".{name}." in f"{key}."]
        return self.weights[max(names, key=len)] if names else None

    def _own_part(self, form: Any) -> Any:
        """Leave out the sharded tensors of parameters that another pipeline stage holds."""
        if not (isinstance(form, dict) and "dict" in form):
            return form
        return {"dict": [[name, self._own_part(item)] for name, item in form["dict"] if self._is_own(item)]}

    def _is_own(self, form: Any) -> bool:
        if not isinstance(form, dict) or "dict" in form:
            return True
        if "tensor" in form:
            return form["place"] != "mesh" or self._weight_of(form["tensor"]) is not None
        return all(self._is_own(item) for items in form.values() for item in items)

    def _allocate(
        self, reader: Reader, prefix: str, tensors: dict[str, Tensor], form: dict[str, Any]
    ) -> Tensor:
        key = form["tensor"]
        stored = reader.tensors[f"{prefix}.{key}"]
        if form["place"] == "mesh":
            weight = self._weight_of(key)
            assert weight is not None
            tensors[key] = torch.empty_like(plain(weight), dtype=stored.properties.dtype)
        else:
            tensors[key] = torch.empty(stored.size, dtype=stored.properties.dtype)
        return tensors[key]


def _join(first: Any, second: Any, key: str) -> Any:
    """Return one form with the entries of both. Where both have a value, it must be the same."""
    if all(isinstance(form, dict) and "dict" in form for form in (first, second)):
        entries = dict(first["dict"])
        for name, item in second["dict"]:
            entries[name] = _join(entries.get(name, item), item, f"{key}.{name}")
        return {"dict": [list(entry) for entry in entries.items()]}
    if repr(first) != repr(second):  # by their text, so that two NaNs agree
        raise _differs(key)
    return first


def _differs(key: str) -> UsageError:
    return UsageError(
        f"A callback's state {key} differs between ranks, so no other mesh could resume it. "
        "Keep the same value on every rank, such as one from the step's result."
    )
