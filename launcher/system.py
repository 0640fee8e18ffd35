"""The checks that come before all other imports: whether this system is supported, and the import path.

A Python that is too old for the rest must be able to import this.
"""

import os
import sys

OLDEST_PYTHON = (3, 11)
# Locks need fcntl, stops need SIGUSR1 and signal masks, and the memory's peak needs `resource`.
_PLATFORMS = ("linux", "darwin")


def why_unsupported() -> str:
    """Return one line on why meshlaunch cannot run on this system, or "" if it can."""
    if sys.platform not in _PLATFORMS:
        return f"meshlaunch runs on Linux and macOS, and this is {sys.platform}. On Windows, use WSL 2."
    if sys.version_info < OLDEST_PYTHON:
        needed, found = (".".join(map(str, version[:2])) for version in (OLDEST_PYTHON, sys.version_info))
        return f"meshlaunch needs Python {needed} or newer, and this is {found}."
    return ""


def forget_current_folder() -> None:
    """Take the current folder off the import path, where `python -m launcher` has put it.

    It may be someone else's run, whose files must not stand in for a library. A clone of meshlaunch stays.
    """
    arguments = getattr(sys, "orig_argv", [])
    is_our_command = sys.argv[:1] == ["-m"] and "launcher" in arguments[: len(arguments) - len(sys.argv) + 1]
    if is_our_command and sys.path[0] == os.getcwd() and not __file__.startswith(f"{sys.path[0]}/launcher/"):  # noqa: PTH109
        del sys.path[0]
