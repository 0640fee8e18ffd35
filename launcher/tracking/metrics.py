"""Metrics as named sums and counts, which give the same means over any micro-batches and ranks."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.parallel.world import World
from launcher.tracking.sinks import FIELDS

_SQUARED = "\0squared"  # ends the name under which a metric's squares are summed


def check_name(name: object, whose: str) -> None:
    """Raise UsageError unless `name` can name a user's metric. `whose` begins the message."""
    if not isinstance(name, str) or not name or name in FIELDS:
        raise UsageError(
            f"{whose} has a metric named {name!r}; use any text but the trainer's own: {', '.join(FIELDS)}."
        )


class Metrics:
    """Accumulates named metrics, each as a sum and the count to divide it by."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = {}
        self.counts: dict[str, Tensor | float] = {}

    def add(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + total
        self.counts[name] = self.counts.get(name, 0) + count

    def add_mean(self, name: str, values: Tensor) -> None:
        """Add `values` to a metric, with a count of one for each."""
        self.add(name, values.detach().sum(dtype=torch.float64), values.numel())

    def add_with_error(self, name: str, value: Tensor | float) -> None:
        """Add one independent value to a metric whose standard error is reported too, as NAME_stderr."""
        self.add(name, value, 1)
        self.add(name + _SQUARED, value**2, 1)

    def merge(self, other: "Metrics") -> None:
        for name, total in other.sums.items():
            self.add(name, total, other.counts[name])

    def means(self) -> dict[str, float]:
        """Return each sum divided by its count. A count of 0 is taken as 1."""
        means = {name: float(total) / (float(self.counts[name]) or 1) for name, total in self.sums.items()}
        for name in [name.removesuffix(_SQUARED) for name in means if name.endswith(_SQUARED)]:
            variance, count = means.pop(name + _SQUARED) - means[name] ** 2, float(self.counts[name])
            if count > 1:
                means[f"{name}_stderr"] = math.sqrt(max(0, variance) / (count - 1))
        return means

    def gathered(self, world: World) -> "Metrics":
        """Return the total over all ranks, whichever names each has. Collective, and waits for the device."""
        own = {name: (float(total), float(self.counts[name])) for name, total in self.sums.items()}
        total = Metrics()
        for found in world.all_gather_object(own):
            for name, pair in found.items():
                total.add(name, *pair)
        return total


class Reducer:
    """Adds up the ranks' metrics in one all-reduce on the device, step after step.

    That needs the same names everywhere, and a pipeline stage knows only its own. So the all-reduce also
    counts the names that are new, and only a step that has one asks the other ranks for theirs.
    """

    def __init__(self, world: World, names: list[str]) -> None:
        self.world, self.names = world, names

    def start(self, metrics: Metrics) -> tuple[dict[str, Tensor], Callable[[], Metrics]]:
        """Start the all-reduce. Return the known names' sums on the device, and a function to read all.

        This call and that function are both collective.
        """
        names, new = list(self.names), Metrics()
        for name in metrics.sums.keys() - names:
            new.add(name, metrics.sums[name], metrics.counts[name])
        numbers = [metrics.sums.get(name, 0) for name in names]
        numbers += [metrics.counts.get(name, 0) for name in names]
        totals = torch.stack([self._on_device(number) for number in (*numbers, len(new.sums))])
        dist.all_reduce(totals)
        read_totals = _start_reading(totals)

        def read() -> Metrics:
            *values, any_new = read_totals()
            total = new.gathered(self.world) if any_new else Metrics()
            self.names = names + sorted(total.sums)
            for name, value, count in zip(names, values, values[len(names) :], strict=False):
                if count or value:
                    total.add(name, value, count)
            return total

        return dict(zip(names, totals, strict=False)), read

    def _on_device(self, number: Tensor | float) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(self.world.device)
        return torch.full((), number, dtype=torch.float64, device=self.world.device)


def _start_reading(tensor: Tensor) -> Callable[[], list[float]]:
    """Start copying a tensor to the host. Return a function that waits for that, and for no later work."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read
