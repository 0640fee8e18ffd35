"""Writing the answers to a file of prompts, in the format that the name of the output asks for."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any

from launcher.common.errors import UsageError
from launcher.inference.generate import Answers
from launcher.parallel.world import World
from launcher.storage import journal
from launcher.storage.files import Location, location
from launcher.tracking.report_sweep import spreadsheet_text

Format = Callable[[Answers], Iterator[str]]  # gives the text piece by piece, as the answers come


def output_format(out: str | None) -> Format:
    suffix = PurePath(out or "").suffix.lower()
    if suffix not in _FORMATS:
        raise UsageError(
            f"--out cannot write a {suffix} file; end its name in one of {' '.join(filter(None, _FORMATS))}."
        )
    return _FORMATS[suffix]


def write_answers(pieces: Iterator[str], out: str | None, world: World) -> None:
    """Write each piece on rank 0 as it comes, so that an interruption keeps the earlier ones. Collective."""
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

        def write(text: str) -> None:
            with _writing(path):
                if file:
                    file.write(text)
                else:  # JSON is UTF-8, whatever the locale
                    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
                    sys.stdout.buffer.flush()

        def flush() -> None:
            if path:
                with _writing(path):
                    journal.flush(path)

        world.on_main(open_file)
        for piece in pieces:
            world.on_main(partial(write, piece))
        world.on_main(flush)


def _json_lines(answers: Answers) -> Iterator[str]:
    return (f"{_as_json(record)}\n" for record in answers)


def _json_array(answers: Answers) -> Iterator[str]:
    for number, record in enumerate(answers):
        yield (",\n" if number else "[\n") + _as_json(record)
    yield "\n]\n"


def _table(answers: Answers, delimiter: str) -> Iterator[str]:
    def line(cells: list[Any]) -> str:
        text = io.StringIO()
        cells = [_as_json(cell) if isinstance(cell, list | dict) else cell for cell in cells]
        csv.writer(text, delimiter=delimiter).writerow(map(spreadsheet_text, cells))
        return text.getvalue()

    header = "\ufeff" + line(answers.columns)  # without the byte-order mark, Excel misreads UTF-8
    for record in answers:
        yield header + line([record.get(column) for column in answers.columns])
        header = ""


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("", ".jsonl", ".ndjson"), _json_lines),
    ".json": _json_array,
    ".csv": partial(_table, delimiter=","),
    ".tsv": partial(_table, delimiter="\t"),
}


@contextmanager
def _writing(path: Location | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = path or "the standard output"
        raise UsageError(
            f"Cannot write the answers to {place}: {error.strerror}. Name a file that can be made with --out."
        ) from None
