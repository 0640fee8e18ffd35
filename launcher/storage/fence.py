"""What a process asks before it writes into a folder that it holds by a lease."""

import os
from collections.abc import Callable

from launcher.common.errors import RunError

checks: dict[str, Callable[[], None]] = {}  # by folder; each raises LeaseLost
os.register_at_fork(after_in_child=checks.clear)


class LeaseLost(RunError):
    """Another run holds the folder now, so not even this failure is recorded there."""


def check(location: object) -> None:
    for folder, held in list(checks.items()):
        if f"{location}/".startswith(f"{folder}/"):
            held()
