"""Running the commands of a page of the manual, and checking what the page says that they print.

A block fenced as `sh` is run, and no other. A `text` block after it, before any heading or other block, shows
lines that it prints, in their order. There, `...` stands for any text, and a number with a point, a comma or
an exponent for any number, since losses and speeds differ between machines. Whole numbers must be equal.
"""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.forked import run_forked
from tests.support import finish, started

_BLOCK_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^.*<<'?(\w+)'?.*\n(?:.*\n)*?\1$|^[^#\n].*", re.MULTILINE)
_OURS = re.compile(r"(?:python -m launcher|meshlaunch) ([^$|<>;&]*)")
_MEASURED = re.compile(r"\d+(?:[.,]\d+|e[-+]\d+)+")


@dataclass
class Block:
    commands: list[str]
    shown: str = ""


def blocks(page, language="sh"):
    """A command is a line with its continuations, or with its here-document."""
    parts = _BLOCK_OR_HEADING.findall(Path(page).read_text(encoding="utf-8"))
    found = []
    for (kind, script), (next_kind, next_text) in zip(parts, [*parts[1:], ("", "")], strict=True):
        if kind == language:
            found.append(Block([match[0] for match in _COMMAND.finditer(script.replace("\\\n", ""))]))
            if next_kind == "text":
                found[-1].shown = next_text
    return found


def run_page(page, cwd, *, edit=str, env=None):
    """Run every block in `cwd`, and return all that was printed. `edit` may rewrite each command."""
    found, outputs = blocks(page), []
    assert found, f"{page} has no `sh` block."
    for block in found:
        outputs.append("".join(run_command(edit(command), cwd, env) for command in block.commands))
        line = first_missing(block.shown, outputs[-1].replace(f"{cwd}/", ""))
        assert line is None, f"{block.commands} did not print\n{line}\nbut\n{outputs[-1]}"
    return "".join(outputs)


def run_command(command, cwd, env=None):
    """It must succeed. Each has a shell of its own, but a plain call of ours is forked, which is quicker."""
    if ours := _OURS.fullmatch(command):
        return run_forked(*shlex.split(ours[1], comments=True), cwd=cwd, env=env)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **(env or {})}
    with started(["bash", "-euo", "pipefail", "-c", command], cwd=cwd, env=env) as process:
        return finish(process, 0, 300)


def first_missing(shown, output):
    """The first line of `shown` that `output` lacks at its place, or None."""
    printed = map(_comparable, output.splitlines())
    for line in map(_comparable, shown.splitlines()):
        pattern = ".*".join(re.escape(piece) for piece in line.split("..."))
        if line not in ("", "...") and not any(re.fullmatch(pattern, other) for other in printed):
            return line
    return None


def _comparable(line):
    return re.sub("--+", "--", " ".join(_MEASURED.sub("NUMBER", line).split()))
