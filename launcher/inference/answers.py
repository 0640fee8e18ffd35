"""Where the answers to a file of prompts go: a file of JSON lines, or the standard output."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from launcher.errors import UsageError
from launcher.parallel.world import World
from launcher.storage import journal
from launcher.storage.files import Location, location


def write_answers(rows: Iterator[dict[str, Any]], out: str | None, world: World) -> None:
    """Rank 0 writes each as it comes, so that an interruption keeps the earlier ones. Collective."""
    path = location(out) if out else None
    with ExitStack() as stack:
        file = None

        def open_file() -> None:
            nonlocal file
            if path:
                with _writing(path):
                    if any(journal.lines(path)):
                        raise UsageError(f"{path} exists; remove it, or give --out another name.")
                    file = stack.enter_context(closing(journal.open_journal(path)))

        def write(row: dict[str, Any]) -> None:
            line = json.dumps(row, ensure_ascii=False, default=str) + "\n"
            with _writing(path):
                if file:
                    file.write(line)
                else:  # JSON is UTF-8, whatever the locale
                    sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
                    sys.stdout.buffer.flush()

        def flush() -> None:
            if path:
                with _writing(path):
                    journal.flush(path)

        world.on_main(open_file)
        for row in rows:
            world.on_main(partial(write, row))
        world.on_main(flush)


@contextmanager
def _writing(path: Location | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = path or "the standard output"
        raise UsageError(
            f"Cannot write the answers to {place}: {error.strerror}. Name a file that can be made with --out."
        ) from None
