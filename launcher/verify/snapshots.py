"""Tensors as each rank held them at some moment, on disk until they are compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from launcher.common import compat
from launcher.parallel.mesh import local
from launcher.storage.files import writing


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    label: str

    def write(self, rank: int, tensors: Mapping[str, Tensor]) -> None:
        parts = {
            name: (tuple(tensor.shape), [cut.start for cut in compat.local_region(tensor)], part)
            for name, tensor in tensors.items()
            if (part := local(tensor).to("cpu", copy=True)).numel()
        }
        path = self.folder / f"{self.label}.{rank}.pt"
        with writing(path), path.open("wb") as file:
            torch.save(parts, file)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def whole(self, name: str) -> Tensor:
        """What no rank held is NaN."""
        whole = torch.full(self._parts[name][0][0], torch.nan)
        for _, corner, part in self._parts[name]:
            whole[tuple(slice(at, at + size) for at, size in zip(corner, part.shape, strict=True))] = part
        return whole

    def spread(self, name: str) -> float | None:
        """The largest difference between ranks that hold the same part, or None if no two do."""
        first: dict[tuple[int, ...], Tensor] = {}
        differences = [
            (part - known).abs().max().item()
            for _, corner, part in self._parts[name]
            if (known := first.setdefault(tuple(corner), part)) is not part
        ]
        return max(differences, default=None)

    @cached_property
    def _parts(self) -> dict[str, list[tuple[tuple[int, ...], list[int], Tensor]]]:
        parts: dict[str, list[tuple[tuple[int, ...], list[int], Tensor]]] = {}
        for path in sorted(self.folder.glob(f"{self.label}.*.pt")):
            for name, part in torch.load(path, mmap=True, weights_only=True).items():
                parts.setdefault(name, []).append(part)
        return parts
