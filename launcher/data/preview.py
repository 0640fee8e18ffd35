"""Rows as the model will see them: as text with the supervised tokens marked, token by token, or as JSON."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from launcher.config.schema import Config
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.inspection import Document, Row, inspect_rows
from launcher.data.rows import IGNORE

JSON_VERSION = 1

_OPEN, _CLOSE = "[[", "]]"


def preview(config: Config, count: int) -> str:
    """The first rows of a new run."""
    return as_text(*inspect_rows(config, 1, count, config.model.vocab_size, locate=False))


def as_text(rows: Sequence[Row], tokenizer: Tokenizer | None, by_token: bool = False) -> str:
    lines = [f"The loss is on the tokens between {_OPEN} and {_CLOSE}."]
    for count, row in enumerate(rows, 1):
        lines.append(f"\n=== row {count}: {row.supervised} supervised tokens, {row.padding} of padding")
        for number, document in enumerate(row.documents, 1):
            lines.append(f"--- document {number}")
            if document.location:
                lines[-1] += f": {document.location}"
            if by_token:
                lines += _token_table(document, tokenizer)
            else:
                lines.append(_marked(document, tokenizer))
    return "\n".join(lines)


def as_json(rows: Sequence[Row], tokenizer: Tokenizer | None, by_token: bool = False) -> str:
    described = [
        {
            "step": row.step,
            "row": row.number,
            "supervised": row.supervised,
            "padding": row.padding,
            "documents": [_described(document, tokenizer, by_token) for document in row.documents],
        }
        for row in rows
    ]
    return json.dumps({"version": JSON_VERSION, "rows": described})


def _described(document: Document, tokenizer: Tokenizer | None, by_token: bool) -> dict[str, Any]:
    ids, location = document.tokens.tolist(), document.location
    assert location
    fields: dict[str, Any] = {"file": location.file, "line": None, "place": str(location)}
    if location.unit == "line":
        fields["line"] = location.number
    fields["continued"] = location.continues
    fields["text"] = tokenizer.decode(ids) if tokenizer else None
    fields |= {"tokens": ids, "labels": document.labels.tolist()}
    if by_token and tokenizer:
        fields["pieces"] = [tokenizer.decode([token]) for token in ids]
    return fields


def _marked(document: Document, tokenizer: Tokenizer | None) -> str:
    runs, before = [], list[int]()
    pairs = zip(document.predicted, document.tokens.tolist(), strict=True)
    for marked, run in groupby(pairs, key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = " ".join(map(str, ids))
        if tokenizer:
            text = _decode_after(tokenizer, before, ids)
        before = ids[-4:]
        if marked:
            text = f"{_OPEN}{text}{_CLOSE}"
        runs.append(text)
    return ("" if tokenizer else " ").join(runs)


def _decode_after(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """On its own, a SentencePiece text would lose the space that it begins with."""
    context, whole = tokenizer.decode(before), tokenizer.decode(before + ids)
    if whole.startswith(context):
        return whole.removeprefix(context)
    return tokenizer.decode(ids)


def _token_table(document: Document, tokenizer: Tokenizer | None) -> Iterator[str]:
    yield f"{'position':>8} {'id':>8} {'predicts':>8}  token"
    columns = zip(document.tokens.tolist(), document.labels.tolist(), document.predicted, strict=True)
    for position, (token, label, marked) in enumerate(columns):
        text = repr(tokenizer.decode([token])) if tokenizer else str(token)
        if marked:
            text = f"{_OPEN}{text}{_CLOSE}"
        yield f"{position:>8} {token:>8} {'-' if label == IGNORE else label:>8}  {text}"
