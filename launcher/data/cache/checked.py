"""Arrays whose values are checked at the moment when they are read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Check = Callable[[int, int], None]  # returns once the items from a start to a stop are sound


def checked(array: NDArray[Any], check: Check) -> NDArray[Any]:
    """The result can be measured, sliced and converted by numpy. Only converting it reads anything."""
    return cast(NDArray[Any], _Checked(array, check, range(len(array))))


@dataclass(frozen=True)
class _Checked:
    array: NDArray[Any]
    check: Check
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, span: slice) -> "_Checked":
        return replace(self, span=self.span[span])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self.span:
            self.check(self.span.start, self.span.stop)
        return np.array(self.array[self.span.start : self.span.stop], dtype)
