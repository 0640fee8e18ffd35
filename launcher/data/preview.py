"""The first rows of a run as the model will see them, with the supervised tokens marked."""

from contextlib import closing
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema import Config
from launcher.data.corpus import Opener
from launcher.data.encode.tokenizer import Tokenizer
from launcher.data.order.stream import ReaderGroup
from launcher.data.rows import IGNORE

_OPEN, _CLOSE = "[[", "]]"


def preview(config: Config, count: int) -> str:
    # Rows are numbered through the run, so one large batch holds the rows of the first steps.
    config = replace(config, train=replace(config.train, global_batch=count))
    with closing(Opener(config, config.model.vocab_size, ReaderGroup()).corpus()) as corpus:
        rows = corpus.train.batch(1, range(count))
    lines = [f"The loss is on the tokens between {_OPEN} and {_CLOSE}."]
    for row in range(count):
        is_text = rows.is_text[row]
        tokens, labels, padding = rows.tokens[row, is_text], rows.labels[row, is_text], np.sum(~is_text)
        starts = np.flatnonzero(rows.positions[row, is_text] == 0)[1:]
        documents = zip(np.split(tokens, starts), np.split(labels, starts), strict=True)
        supervised = np.count_nonzero(labels != IGNORE)
        lines.append(f"\n=== row {row + 1}: {supervised} supervised tokens, {padding} of padding")
        for number, document in enumerate(documents, 1):
            lines += [f"--- document {number}", _mark(*document, corpus.tokenizer)]
    return "\n".join(lines)


def _mark(tokens: NDArray[np.int64], labels: NDArray[np.int64], tokenizer: Tokenizer | None) -> str:
    predicted = [False, *(labels[:-1] != IGNORE)]  # a token's label sits on the token before it
    runs = []
    for marked, run in groupby(zip(predicted, tokens.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        if marked:
            text = f"{_OPEN}{text}{_CLOSE}"
        runs.append(text)
    return ("" if tokenizer else " ").join(runs)
