"""The table that `verify` prints."""

from dataclasses import dataclass, field

from tabulate import tabulate


@dataclass
class Check:
    """One row: many comparisons, and the worst of them."""

    name: str
    tolerance: float = 0
    count: int = 0
    error: float = 0
    where: str = ""  # the first comparison that failed; if none did, the worst

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # not for NaN

    def note(self, error: float, where: str) -> None:
        self.count += 1
        if self.passed and not error <= self.error:
            self.error, self.where = error, where


@dataclass
class Verdict:
    notes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)  # of parameters, in the order in which they arose

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def add(self, name: str, tolerance: float = 0) -> Check:
        self.checks.append(Check(name, tolerance))
        return self.checks[-1]

    def __str__(self) -> str:
        rows = [
            (
                check.name,
                f"{check.error:.1e}" if check.error else "0",
                _limit(check),
                _result(check),
                check.where,
            )
            for check in self.checks
        ]
        table = tabulate(rows, ("check", "error", "tolerance", "result", "where"), disable_numparse=True)
        return "\n".join([*self.notes, "", table, "", self._conclusion()])

    def _conclusion(self) -> str:
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return "PASSED: this mesh computes what one plain process does."
        if self.mismatches:
            return f"FAILED: the first parameter that differs is {self.mismatches[0]}."
        return f"FAILED: no parameter differs, but the row `{failed[0].name}` does, at {failed[0].where}."


def _limit(check: Check) -> str:
    return f"{check.tolerance:.0e}" if check.tolerance else "exact"


def _result(check: Check) -> str:
    if not check.passed:
        return "DIFFERS"
    if not check.count:
        return "none to compare"
    return "ok"
