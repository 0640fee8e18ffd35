"""Which systems can run meshlaunch. A Python that is too old for the rest must be able to import this."""

import sys

OLDEST_PYTHON = (3, 11)
# Locks need fcntl, stops need SIGUSR1 and signal masks, and the memory's peak needs `resource`.
_PLATFORMS = ("linux", "darwin")


def why_unsupported() -> str:
    """One line, which is empty on a supported system."""
    if sys.platform not in _PLATFORMS:
        return f"meshlaunch runs on Linux and macOS, and this is {sys.platform}. On Windows, use WSL 2."
    if sys.version_info < OLDEST_PYTHON:
        needed, found = (".".join(map(str, version[:2])) for version in (OLDEST_PYTHON, sys.version_info))
        return f"meshlaunch needs Python {needed} or newer, and this is {found}."
    return ""
