"""Storing a callback's nested state: plain values go into JSON, which refers to the tensors by name."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from launcher.common.errors import UsageError

_CONTAINERS = {"list": list, "tuple": tuple}


def encode(value: Any, key: str, tensors: dict[str, Tensor], owner: str) -> Any:
    """Return the form of `value`, and add its tensors to `tensors` under keys that begin with `key`.

    `owner` is for the message, as in "The optimizer".
    """
    if isinstance(value, DTensor):  # a mean over a sharded dimension may still be in parts
        whole = [Replicate() if placement.is_partial() else placement for placement in value.placements]
        tensors[key] = value.redistribute(placements=whole) if whole != list(value.placements) else value
        return {"tensor": key, "place": "mesh"}
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"tensor": key, "place": "host" if value.is_cpu and not value.ndim else "device"}
    if isinstance(value, dict) and all(isinstance(name, str | int) for name in value):
        return {
            "dict": [[name, encode(item, f"{key}.{name}", tensors, owner)] for name, item in value.items()]
        }
    if type(value) in _CONTAINERS.values():
        items = [encode(item, f"{key}.{number}", tensors, owner) for number, item in enumerate(value)]
        return {type(value).__name__: items}
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"{owner}'s state {key} is a {type(value).__name__}, which a checkpoint cannot hold; "
        "keep it as tensors, numbers and text, in lists and dictionaries."
    )


def decode(form: Any, make_tensor: Callable[[dict[str, Any]], Tensor]) -> Any:
    """Rebuild a value from its form. `make_tensor` is given the form of each tensor."""
    if not isinstance(form, dict):
        return form
    if "dict" in form:
        return {name: decode(item, make_tensor) for name, item in form["dict"]}
    if "tensor" in form:
        return make_tensor(form)
    ((kind, items),) = form.items()
    return _CONTAINERS[kind](decode(item, make_tensor) for item in items)
