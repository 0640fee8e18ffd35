"""One metric over the steps of a run, in memory that does not grow with them."""

from typing import Any

from launcher.tracking.report_sweep import is_number

Point = tuple[float, float]  # the value and then the step, so that points compare by value

_SPANS = 1024  # more than a chart has pixels


class Series:
    """Of each span of rows it keeps the lowest and the highest point, so that no spike is lost."""

    def __init__(self) -> None:
        self.latest: Any = None
        self.spans: list[tuple[Point, Point]] = []
        self.ends: list[Point] = []
        self.width, self.count = 1, 0

    def add(self, step: float, value: Any) -> None:
        self.latest = value
        if not is_number(value):
            return
        point = (value, step)
        self.ends[1:] = [point]
        if self.count % self.width:
            low, high = self.spans[-1]
            self.spans[-1] = min(low, point), max(high, point)
        else:
            if len(self.spans) == _SPANS:
                pairs = zip(self.spans[::2], self.spans[1::2], strict=True)
                self.spans = [(min(*left, *right), max(*left, *right)) for left, right in pairs]
                self.width *= 2
            self.spans.append((point, point))
        self.count += 1

    def points(self) -> list[tuple[float, float]]:
        """Pairs of a step and a value, in the order of the steps."""
        return sorted({(step, value) for span in (*self.spans, self.ends) for value, step in span})
