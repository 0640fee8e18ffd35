"""The command line: its subcommands, its flags and what it prints."""

import sys

from launcher.system import why_unsupported

# Here, since `python -m launcher` and the console script both pass it before any import that could fail.
if why_unsupported():
    print(f"error: {why_unsupported()}", file=sys.stderr)
    sys.exit(2)
