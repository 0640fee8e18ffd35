"""The scores that a frozen model has given to documents, which later epochs and evaluations reuse."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.checkpoint.tensors import Reader
from launcher.parallel.world import World

Hashes = NDArray[np.uint64]

_MOST_DOCUMENTS = 2**22  # which take 64 MiB


class ScoreCache:
    """Every rank holds all scores, since a document may come to any. Checkpoints hold them too."""

    def __init__(self, world: World, settings: list[Any]) -> None:
        """`settings` are JSON of whatever could change a score on a resume."""
        self.world, self.settings = world, settings
        self.hashes, self.scores = np.empty(0, np.uint64), np.empty(0, np.float64)  # sorted by the hashes
        self.pending: list[tuple[Hashes, Tensor]] | None = None

    def look_up(self, parts: Sequence[Hashes]) -> list[Tensor] | None:
        """Return the scores of each part's documents, or None if any rank lacks one. Collective."""
        self._merge_pending()
        if self.world.all_reduce_max(int(not all(self._has(hashes).all() for hashes in parts))):
            return None
        scores = [torch.from_numpy(self.scores[self.hashes.searchsorted(hashes)]) for hashes in parts]
        return [part.pin_memory() for part in scores] if self.world.device.type == "cuda" else scores

    def remember(self, parts: Sequence[Hashes], scores: Sequence[Tensor]) -> None:
        """Take this rank's scores, if it has any. They are read later, once the device has finished them."""
        if len(self.hashes) < _MOST_DOCUMENTS:
            self.pending = [(hashes, part.detach()) for hashes, part in zip(parts, scores, strict=False)]

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        self._merge_pending()
        tensors = {
            "hashes": torch.from_numpy(self.hashes.view(np.int64)),
            "scores": torch.from_numpy(self.scores),
        }
        return (
            (tensors, {"settings": self.settings, "size": len(self.hashes)})
            if len(self.hashes)
            else ({}, None)
        )

    def load(self, reader: Reader, name: str, form: Any) -> None:
        if form and form["settings"] == self.settings:
            everything = (slice(0, form["size"]),)
            self.hashes = reader.read_region(f"{name}.hashes", everything).numpy().view(np.uint64)
            self.scores = reader.read_region(f"{name}.scores", everything).numpy()

    def _has(self, hashes: Hashes) -> NDArray[np.bool_]:
        return self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes)

    def _merge_pending(self) -> None:
        """Share the scores of the last batch among the ranks. Collective."""
        pending, self.pending = self.pending, None
        if pending is None:
            return
        own = [(hashes, scores.cpu().numpy()) for hashes, scores in pending]
        parts = [part for parts in self.world.all_gather_object(own) for part in parts]
        hashes, firsts = np.unique(np.concatenate([hashes for hashes, _ in parts]), return_index=True)
        scores = np.concatenate([scores for _, scores in parts])[firsts]
        is_new = ~self._has(hashes) & np.isfinite(scores)
        places = self.hashes.searchsorted(hashes[is_new])
        self.hashes = np.insert(self.hashes, places, hashes[is_new])
        self.scores = np.insert(self.scores, places, scores[is_new])
