"""The profile stage: the slowest kernels of a step, and how long the GPU was idle."""

import json
import re
from collections import Counter
from typing import Any

from scripts.gpu_check.jobs import Runner
from scripts.gpu_check.report import Findings, result_of, table
from scripts.gpu_check.speed import WORKLOADS
from scripts.gpu_check.workloads import WARM_UP_STEPS, Run, run_workloads

_SLOWEST, _NAME_LENGTH = 25, 110
_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")  # categories of a Chrome trace's events
# A kernel belongs to the first kind whose pattern its name has. Inductor's names list the operators that it
# fused, and FlashAttention's list CUTLASS types, so the order matters.
_KINDS = {
    "compiled (Triton)": r"^triton_(poi|red|per)",
    "attention": r"flash|fmha|sdpa|attention",
    "matmul": r"gemm|nvjet|cutlass|cijk_|^aten::\w*mm$",
    "optimizer and clipping": r"multi_tensor|adam",
    "collectives": r"nccl",
    "copies and fills": r"memcpy|memset|copy|fill",
}


def run(runner: Runner) -> Findings:
    profile = f"profile.start={WARM_UP_STEPS + 1}", "profile.steps=1"
    runs = run_workloads(runner, WORKLOADS, 1, *profile)
    return Findings([run.outcome for run in runs], "\n\n".join(map(_section, runs)))


def _section(run: Run) -> str:
    title = f"## {run.outcome.job.name} {run.reduction}".rstrip()
    if run.outcome.status != "passed":
        return f"{title}\n\n{result_of(run.outcome)}"
    (file,) = (run.outcome.folder / "run" / "profile").glob("*.trace.json")
    return f"{title}\n\n{summarize(json.loads(file.read_text(errors='replace'))['traceEvents'])}"


def summarize(events: list[dict[str, Any]]) -> str:
    """Return the time by kind of kernel and the slowest kernels, from the events of a Chrome trace."""
    kernels = [event for event in events if event.get("cat") in _ON_THE_GPU]
    if kernels:
        span = max(k["ts"] + k["dur"] for k in kernels) - min(k["ts"] for k in kernels)
        idle = 1 - _busy_time(kernels) / span
        opening = f"One step took {span / 1000:,.1f} ms, and the GPU was idle for {idle:.1%} of that."
    else:
        kernels = [event for event in events if event.get("cat") == "cpu_op"]
        opening = (
            "The trace has no GPU kernels. These are the host's operators, each with those that it calls."
        )
    times, kinds = Counter[str](), Counter[str]()
    for kernel in kernels:
        times[kernel["name"]] += kernel["dur"]
    for name, time in times.items():
        kinds[_kind_of(name)] += time
    calls, total = Counter(kernel["name"] for kernel in kernels), times.total()
    by_kind = [(kind, f"{time / 1000:.2f}", f"{time / total:.1%}") for kind, time in kinds.most_common()]
    slowest = [
        (f"`{name[:_NAME_LENGTH]}`", f"{time / 1000:.2f}", f"{time / total:.1%}", calls[name])
        for name, time in times.most_common(_SLOWEST)
    ]
    tables = table(by_kind, ["kind", "ms", "share"]), table(slowest, ["kernel", "ms", "share", "calls"])
    return "\n\n".join([opening, *tables])


def _kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name.lower())), "other")


def _busy_time(kernels: list[dict[str, Any]]) -> float:
    """Return the time in which at least one kernel ran. Those of different streams overlap."""
    busy, covered = 0.0, 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        end = kernel["ts"] + kernel["dur"]
        busy += max(0, end - max(kernel["ts"], covered))
        covered = max(covered, end)
    return busy
