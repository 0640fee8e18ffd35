"""Where a step's time goes on a CPU, from the traces of `profile.start`. Shares do not drift as times do.

Usage: python -m scripts.bench.shares RUN
"""

import json
import math
import re
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

PARTS = {
    "matmuls": r"aten::(addmm_?|mm|_grouped_mm)|mkldnn::.*",
    "attention": r".*attention.*|aten::(bmm|baddbmm_?)",
    "communication": r"(c10d|gloo|_c10d_functional):.*|FSDP::.*",
    "zeroing and copying": r"aten::(fill_|zero_|copy_|cat|_chunk_cat|split_with_sizes_copy|_foreach_copy_)",
    "optimizer": r"aten::_(fused_adamw?_|foreach_.*)",
}
_PYTHON = "between operators"
REST = "elementwise work and the rest"


class WarmHeap:
    """A callback that touches spare memory in advance, which malloc then keeps.

    The profiler's records fragment the heap. Without this, page faults add a tenth to a profiled step.
    """

    def after_step(self, loop: Any, result: Any) -> None:
        if result.step == 1:
            torch.zeros(2**31, dtype=torch.uint8)


def profiled(step: int) -> list[str]:
    """Return the overrides for a run that ends with that step, and profiles it."""
    window = [f"profile.start={step}", "profile.steps=1"]
    return [*window, f"train.steps={step}", f"callbacks=[{__file__}:WarmHeap]"]


def operator_shares(run: Path) -> Counter[str]:
    """Return each operator's share of the profiled steps, without the operators that it calls."""
    seconds: Counter[str] = Counter()
    for file in (run / "profile").glob("*.trace.json"):
        events = json.loads(file.read_text())["traceEvents"]
        events = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
        main = statistics.mode(event["tid"] for event in events)
        events = [event for event in events if event["tid"] == main]
        seconds[_PYTHON] += max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)
        callers: list[tuple[float, str]] = [(math.inf, _PYTHON)]  # when each ends, and its name
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            while callers[-1][0] <= event["ts"]:
                callers.pop()
            name, caller = event["name"], callers[-1][1]
            seconds[caller] -= event["dur"]
            if caller.startswith("aten::") and part_of(caller) in ("matmuls", "attention"):
                name = caller  # a kernel's own helpers belong to it
            seconds[name] += event["dur"]
            callers.append((event["ts"] + event["dur"], name))
    total = seconds.total()
    return Counter({name: time / total for name, time in seconds.items()})


def part_of(operator: str) -> str:
    return next((part for part, pattern in PARTS.items() if re.fullmatch(pattern, operator)), REST)


def step_shares(run: Path) -> dict[str, float]:
    shares = dict.fromkeys([*PARTS, REST], 0.0)
    for name, share in operator_shares(run).items():
        shares[part_of(name)] += share
    return shares


def show_shares(by_entry: dict[str, dict[str, float]]) -> None:
    print(f"\n| share of a step | {' | '.join(by_entry)} |\n{'|---' * (len(by_entry) + 1)}|")
    for part in (*PARTS, REST):
        print(f"| {part} | {' | '.join(f'{shares[part]:.1%}' for shares in by_entry.values())} |")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for operator, fraction in operator_shares(folder).most_common(30):
        print(f"{fraction:6.1%}  {operator[:100]}")
    show_shares({folder.name: step_shares(folder)})
