"""Many arrays of ids as one, with no copy."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from launcher.data.encode.documents import Ids


def joined(firsts: NDArray[np.int64], length: int, piece: Callable[[int], Ids]) -> Ids:
    """`piece(n)` from the index `firsts[n]` on. The result can be measured, sliced and converted by numpy."""
    return cast(Ids, _Joined(firsts, piece, 0, length))[:]


@dataclass(frozen=True)
class _Joined:
    firsts: NDArray[np.int64]
    piece: Callable[[int], Ids]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, span: slice) -> "Ids | _Joined":
        """Within one piece, a view of that piece."""
        indices = range(self.start, self.stop)[span]
        if not indices:
            return np.empty(0, np.int64)
        part = replace(self, start=indices.start, stop=indices.stop)
        numbers = part._numbers()
        if len(numbers) == 1:
            return part._overlap(numbers[0])
        return part

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # Each is copied at once, since a view would keep its file open.
        return np.concatenate([self._overlap(number).astype(dtype or np.int64) for number in self._numbers()])

    def _numbers(self) -> range:
        return range(bisect_right(self.firsts, self.start) - 1, bisect_right(self.firsts, self.stop - 1))

    def _overlap(self, number: int) -> Ids:
        first = int(self.firsts[number])
        return np.asarray(self.piece(number)[max(self.start - first, 0) : self.stop - first])
