"""An optimizer's state by the parameters' names, saved and restored with no step taken to give it a form.

Ours make their state as they are built, and it is loaded in place. A user's may make anything at any step,
so the checkpoint holds its form too: JSON that has the plain values, and a note where each tensor goes.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.checkpoint import forms
from launcher.checkpoint.tensors import Reader, Tree, flatten
from launcher.common.errors import UsageError
from launcher.parallel.mesh import local, plain

Form = dict[str, Any]


class OptimizerState:
    def __init__(
        self, parts: list[torch.optim.Optimizer], weights: Mapping[str, Tensor], custom: bool
    ) -> None:
        self.parts, self.weights, self.custom = parts, weights, custom
        self.names = {weight: name for name, weight in weights.items()}
        # Some optimizers count their steps in their groups. What they change there is state.
        self.settings = {id(p): dict(g) for part in parts for g in part.param_groups for p in g["params"]}

    def by_name(self) -> dict[str, dict[str, Any]]:
        """The live state of each parameter that has any."""
        return {
            name: part.state[weight]
            for name, weight in self.weights.items()
            for part in self.parts
            if weight in part.state
        }

    def pack(self) -> tuple[Tree, Form]:
        """The tensors to save, and their form. Collective."""
        if not (self.custom and self.parts):
            return self.by_name(), {}
        (optimizer,), tensors = self.parts, dict[str, Tensor]()
        whole = dict(optimizer.state_dict())
        state, form = dict(whole.pop("state")), {}
        for name, index, group in self._members(whole.pop("param_groups")):
            first = self.settings[id(self.weights[name])]
            changed = {k: v for k, v in group.items() if k not in ("params", "lr") and v is not first.get(k)}
            form[name] = {
                "state": _encode(state.pop(index, {}), name, tensors),
                "group": _encode(changed, f"{name}.group", tensors),
            }
        shared = _encode({"state": state, "rest": whole}, "shared", tensors)
        return dict(tensors), {"class": type(optimizer).__name__, "shared": shared, "parameters": form}

    def load(self, reader: Reader, form: Form) -> None:
        """A parameter with no stored state, as one that was frozen until now, starts afresh."""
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

        def decode(content: Any, weight: Tensor) -> Any:
            return forms.decode(content, partial(_allocate, weight, reader, tensors))

        shared, fresh = decode(form["shared"], next(iter(self.weights.values()))), optimizer.state_dict()
        state, restored = {**fresh["state"], **shared["state"]}, {}
        for name, index, group in self._members(fresh["param_groups"]):
            if stored := form["parameters"].get(name):
                group.update(decode(stored["group"], self.weights[name]))
                if found := decode(stored["state"], self.weights[name]):
                    state[index] = restored[self.weights[name]] = found
        reader.load(tensors)
        optimizer.load_state_dict({**fresh, **shared["rest"], "state": state})
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            optimizer.state.update(restored)  # torch has cast each tensor to its parameter's dtype
        for name, _, group in self._members(optimizer.param_groups):  # torch has copied the settings too
            changed = dict(form["parameters"].get(name, {}).get("group", {}).get("dict", ()))
            self.settings[id(self.weights[name])] = {k: v for k, v in group.items() if k not in changed}

    def _members(self, groups: list[dict[str, Any]]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        """Each parameter's name, with its entry and its group in `groups`, which are a state dict's."""
        for live, group in zip(self.parts[0].param_groups, groups, strict=True):
            for weight, entry in zip(live["params"], group["params"], strict=True):
                yield self.names[weight], entry, group


def merge_forms(forms: list[Form]) -> Form:
    """Of the pipeline's stages."""
    merged: Form = {}
    for form in filter(None, forms):
        merged = {**form, "parameters": merged.get("parameters", {}) | form["parameters"]}
    return merged


def _encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    return forms.encode(value, key, tensors, "The optimizer")


def _allocate(weight: Tensor, reader: Reader, tensors: dict[str, Tensor], form: Form) -> Tensor:
    """Return an empty tensor for the state of `weight`, and put it into `tensors` to be loaded."""
    key = f"optimizer.{form['tensor']}"
    shape, dtype = reader.tensors[key].size, reader.tensors[key].properties.dtype
    if form["place"] == "host":
        tensors[key] = torch.empty(shape, dtype=dtype)
    elif shape == weight.shape:
        tensors[key] = torch.empty_like(plain(weight), dtype=dtype)
    elif form["place"] == "device":
        tensors[key] = local(weight).new_empty(shape, dtype=dtype)
    else:  # which DTensor replicates
        tensors[key] = plain(weight).new_empty(shape, dtype=dtype)
    return tensors[key]
