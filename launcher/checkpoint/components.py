"""Saving and restoring the model's buffers, the optimizer's state and the callbacks' state.

Nested state of any structure is stored as a form: JSON that holds the plain values, and refers to each tensor
by its key in the checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from launcher.checkpoint.tensors import Reader, Tree, flatten
from launcher.common.errors import RunError, UsageError
from launcher.parallel.mesh import local, plain
from launcher.parallel.world import World

Buffers = dict[str, Tensor]
Form = dict[str, Any]

_CONTAINERS = {"list": list, "tuple": tuple}


class BufferState:
    """Tracks the buffers that training changes. The others come from the constructor, and are not saved."""

    def __init__(self, current: Callable[[], Buffers]) -> None:
        """Build this before loading. `current` is called each time, since a model may replace a buffer."""
        self.current = current
        self.first = {name: _digest(buffer) for name, buffer in current().items()}

    def changed(self, world: World) -> Buffers:
        """Return the buffers that have changed. Collective.

        One that differs between ranks is refused, since DCP would keep any one rank's.
        """
        buffers = self.current()
        digests = {name: _digest(buffer) for name, buffer in buffers.items()}
        seen: dict[str, str] = {}
        for rank, found in enumerate(world.all_gather_object(digests)):
            for name, digest in found.items():
                if seen.setdefault(name, digest) != digest:
                    raise RunError(
                        f"The model's buffer {name} differs between ranks (first on rank {rank}), so the run "
                        "depends on the mesh. Update it in a callback, from metrics of the global batch; or, "
                        "if it is only scratch, register it with persistent=False."
                    )
        return {name: buffer for name, buffer in buffers.items() if digests[name] != self.first.get(name)}


def load_buffers(buffers: Buffers, reader: Reader, part: str = "model") -> None:
    """Load the buffers that the checkpoint holds, in the shape that they had there."""
    stored = {name: entry for name in buffers if (entry := reader.tensors.get(f"{part}.{name}"))}
    values = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    if values:
        reader.load({part: values})
    for name, value in values.items():
        buffers[name].data = value.to(buffers[name].device)


def _digest(buffer: Tensor) -> str:
    return xxhash.xxh64_hexdigest(buffer.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class OptimizerState:
    """Saves and restores an optimizer's state by the parameters' names, without taking a step.

    Our optimizers create their state when they are built, so it is loaded in place. A `custom` one may create
    anything at any step, so its form is stored too.
    """

    def __init__(
        self, parts: list[torch.optim.Optimizer], weights: Mapping[str, Tensor], custom: bool
    ) -> None:
        self.parts, self.weights, self.custom = parts, weights, custom
        self.names = {weight: name for name, weight in weights.items()}
        # Some optimizers count their steps in their groups. What they change there is state.
        self.settings = {id(p): dict(g) for part in parts for g in part.param_groups for p in g["params"]}

    def by_name(self) -> dict[str, dict[str, Any]]:
        """Return the live state of each parameter that has any."""
        return {
            name: part.state[weight]
            for name, weight in self.weights.items()
            for part in self.parts
            if weight in part.state
        }

    def pack(self) -> tuple[Tree, Form]:
        """Return the tensors to save, and their form. Collective."""
        if not (self.custom and self.parts):
            return self.by_name(), {}
        (optimizer,), tensors = self.parts, dict[str, Tensor]()
        encode = partial(_encode_form, tensors=tensors, owner="The optimizer")
        rest = dict(optimizer.state_dict())
        state, form = dict(rest.pop("state")), {}
        for name, index, group in self._members(rest.pop("param_groups")):
            first = self.settings[id(self.weights[name])]
            changed = {k: v for k, v in group.items() if k not in ("params", "lr") and v is not first.get(k)}
            own = encode(state.pop(index, {}), name)
            form[name] = {"state": own, "group": encode(changed, f"{name}.group")}
        shared = encode({"state": state, "rest": rest}, "shared")
        return dict(tensors), {"class": type(optimizer).__name__, "shared": shared, "parameters": form}

    def load(self, reader: Reader, form: Form) -> None:
        """Restore the state. A parameter that has none stored, as it was frozen until now, starts afresh."""
        if not self.custom:
            live = flatten({"optimizer": self.by_name()})
            reader.load({key: tensor for key, tensor in live.items() if key in reader.tensors})
        elif self.parts:
            self._load_custom(reader, form)

    def _load_custom(self, reader: Reader, form: Form) -> None:
        (optimizer,), tensors = self.parts, dict[str, Tensor]()
        if form["class"] != type(optimizer).__name__:
            raise UsageError(
                f"The optimizer is {type(optimizer).__name__} now and was {form['class']} in "
                f"{reader.folder}. Name that one, or start a new run with train.init_from={reader.folder}."
            )

        def rebuild(content: Any, weight: Tensor) -> Any:
            return _decode_form(content, partial(_allocate, reader, "optimizer", tensors, lambda _: weight))

        shared, fresh = rebuild(form["shared"], next(iter(self.weights.values()))), optimizer.state_dict()
        state, restored = {**fresh["state"], **shared["state"]}, {}
        for name, index, group in self._members(fresh["param_groups"]):
            stored = form["parameters"].get(name)
            if stored:
                group.update(rebuild(stored["group"], self.weights[name]))
                found = rebuild(stored["state"], self.weights[name])
                if found:
                    state[index] = restored[self.weights[name]] = found
        reader.load(tensors)
        optimizer.load_state_dict({**fresh, **shared["rest"], "state": state})
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            optimizer.state.update(restored)  # torch has cast each tensor to its parameter's dtype
        for name, _, group in self._members(optimizer.param_groups):  # torch has copied the settings too
            changed = dict(form["parameters"].get(name, {}).get("group", {}).get("dict", ()))
            self.settings[id(self.weights[name])] = {k: v for k, v in group.items() if k not in changed}

    def _members(self, groups: list[dict[str, Any]]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        """Yield each parameter's name, with its index and its group in a state dict's `groups`."""
        for live, group in zip(self.parts[0].param_groups, groups, strict=True):
            for weight, entry in zip(live["params"], group["params"], strict=True):
                yield self.names[weight], entry, group


def merge_forms(forms: list[Form]) -> Form:
    """Join the optimizer forms of all pipeline stages into one."""
    merged: Form = {}
    for form in filter(None, forms):
        merged = {**form, "parameters": merged.get("parameters", {}) | form["parameters"]}
    return merged


@dataclass(frozen=True)
class Stateful:
    """The two methods with which a callback saves and restores its state."""

    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[dict[str, Any]], object]


class CallbackStates:
    """Saves the callbacks' `state_dict()`, and restores it on any mesh.

    The ranks' states are joined into one, so each pipeline stage may hold entries of its own.
    """

    def __init__(self, callbacks: Mapping[str, Stateful], weights: Mapping[str, Tensor]) -> None:
        """Take the callbacks by the names that they are saved under, and this rank's parameters."""
        self.callbacks, self.weights = callbacks, weights

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        """Return the tensors to save, and the form of each callback's state. Collective."""
        if not self.callbacks:
            return {}, {}
        tensors: dict[str, Tensor] = {}
        own = world.run_and_sync_errors(partial(self._encode, tensors))
        digests = {key: _digest(t) for key, t in tensors.items() if not isinstance(t, DTensor)}
        joined: dict[str, Any] = {}
        seen: dict[str, str] = {}
        for states, found in world.all_gather_object((own, digests)):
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
                allocate = partial(_allocate, reader, name, tensors, self._sharded_like)
                state = _decode_form(self._own_part(form[owner]), allocate)
                if tensors:
                    reader.load(tensors)
                callback.load_state_dict(state)

    def _encode(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        states = {
            name: _encode_form(callback.state_dict(), name, tensors, "A callback")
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

    def _sharded_like(self, form: Form) -> Tensor | None:
        return self._weight_of(form["tensor"]) if form["place"] == "mesh" else None

    def _own_part(self, form: Any) -> Any:
        """Return the form without the sharded tensors of parameters that another pipeline stage holds."""
        if not (isinstance(form, dict) and "dict" in form):
            return form
        return {"dict": [[name, self._own_part(item)] for name, item in form["dict"] if self._is_own(item)]}

    def _is_own(self, form: Any) -> bool:
        if not isinstance(form, dict) or "dict" in form:
            return True
        if "tensor" in form:
            return form["place"] != "mesh" or self._weight_of(form["tensor"]) is not None
        return all(self._is_own(item) for items in form.values() for item in items)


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


def _encode_form(value: Any, key: str, tensors: dict[str, Tensor], owner: str) -> Any:
    """Return the form of `value`, and add its tensors to `tensors` under keys that begin with `key`.

    `owner` is for the message, as in "The optimizer".
    """
    if isinstance(value, DTensor):  # a mean over a sharded dimension may still be in parts
        reduced = [Replicate() if placement.is_partial() else placement for placement in value.placements]
        tensors[key] = value.redistribute(placements=reduced) if reduced != list(value.placements) else value
        return {"tensor": key, "place": "mesh"}
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"tensor": key, "place": "host" if value.is_cpu and not value.ndim else "device"}
    if isinstance(value, dict) and all(isinstance(name, str | int) for name in value):
        items = [[name, _encode_form(item, f"{key}.{name}", tensors, owner)] for name, item in value.items()]
        return {"dict": items}
    if type(value) in _CONTAINERS.values():
        items = [_encode_form(item, f"{key}.{number}", tensors, owner) for number, item in enumerate(value)]
        return {type(value).__name__: items}
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"{owner}'s state {key} is a {type(value).__name__}, which a checkpoint cannot hold; "
        "keep it as tensors, numbers and text, in lists and dictionaries."
    )


def _decode_form(form: Any, make_tensor: Callable[[dict[str, Any]], Tensor]) -> Any:
    """Rebuild a value from its form. `make_tensor` is given the form of each tensor."""
    if not isinstance(form, dict):
        return form
    if "dict" in form:
        return {name: _decode_form(item, make_tensor) for name, item in form["dict"]}
    if "tensor" in form:
        return make_tensor(form)
    ((kind, items),) = form.items()
    return _CONTAINERS[kind](_decode_form(item, make_tensor) for item in items)


def _allocate(
    reader: Reader,
    part: str,
    tensors: dict[str, Tensor],
    weight_of: Callable[[Form], Tensor | None],
    form: Form,
) -> Tensor:
    """Return an empty tensor for a tensor's form, and put it into `tensors` to be loaded.

    It is placed like the parameter that `weight_of` gives, or on the host if there is none.
    """
    key, weight = f"{part}.{form['tensor']}", weight_of(form)
    shape, dtype = reader.tensors[key].size, reader.tensors[key].properties.dtype
    if weight is None or form["place"] == "host":
        tensors[key] = torch.empty(shape, dtype=dtype)
    elif shape == weight.shape:
        tensors[key] = torch.empty_like(plain(weight), dtype=dtype)
    elif form["place"] == "device":
        tensors[key] = local(weight).new_empty(shape, dtype=dtype)
    else:  # which DTensor replicates
        tensors[key] = plain(weight).new_empty(shape, dtype=dtype)
    return tensors[key]
