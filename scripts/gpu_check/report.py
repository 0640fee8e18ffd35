"""A stage's report: one Markdown file that a user can attach to a bug report."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from launcher.common.redaction import redact
from scripts.gpu_check import machine
from scripts.gpu_check.jobs import Outcome

_LINES_OF_A_FAILURE = 60


@dataclass(frozen=True)
class Findings:
    outcomes: list[Outcome]
    text: str  # the stage's own tables

    @property
    def passed(self) -> bool:
        return all(outcome.status in ("passed", "skipped") for outcome in self.outcomes)


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    """Return a Markdown table. Rows that are too short are filled with empty cells."""
    cells = [
        [str(cell).replace("|", "\\|") for cell in row] + [""] * (len(headers) - len(row)) for row in rows
    ]
    return tabulate(cells, headers, "github", disable_numparse=True)


def result_of(outcome: Outcome) -> str:
    return f"{outcome.status}: {outcome.reason}" if outcome.reason else outcome.status


def attention_kernels(outcome: Outcome) -> str:
    """Return the attention kernels that the case's log names."""
    named = [line.partition("Attention: ")[2] for line in outcome.output if "Attention: " in line]
    # Every case trains on packed documents, so leave out the kernel for unpacked ones.
    named = [name.partition(" for packed documents")[0] for name in named]
    return "; ".join(dict.fromkeys(named))


def render(stage: str, findings: Findings, seconds: float) -> str:
    parts = [f"# GPU check: {stage}", f"{_summary(findings)} The stage took {seconds:.0f} s."]
    if machine.is_simulated():
        parts.append("**This GPU is simulated.** The models are tiny, and speed and memory mean nothing.")
    parts.append(findings.text)
    if unfinished := [outcome.job.name for outcome in findings.outcomes if outcome.status == "UNFINISHED"]:
        parts.append(f"To run the rest: `scripts/gpu-check {stage} --only {' '.join(unfinished)}`")
    parts += ["## Machine", table(machine.describe(), ["part", "version"]), "## Logs"]
    for outcome in findings.outcomes:
        if outcome.output:
            lines = [f"$ python -m {shlex.join(outcome.job.arguments)}", *_worth_reading(outcome)]
            parts += [f"### {outcome.job.name}", "\n".join(f"    {line}" for line in lines)]
    return redact("\n\n".join(parts)) + "\n"


def _summary(findings: Findings) -> str:
    statuses = [outcome.status for outcome in findings.outcomes]
    return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)) + "."


def _worth_reading(outcome: Outcome) -> list[str]:
    """Return the end of a failed case's output. Of any other, return all but the lines of single steps."""
    lines = [line for line in outcome.output if line.strip()]
    if outcome.status != "passed":
        return lines[-_LINES_OF_A_FAILURE:]
    return [line for line in dict.fromkeys(lines) if not line.startswith("step ")][:_LINES_OF_A_FAILURE]
