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
        starts = np.flatnonzero(rows.positions[row] == 0)[1:]
        documents = list(
            zip(np.split(rows.tokens[row], starts), np.split(rows.labels[row], starts), strict=True)
        )
        tokens, labels = documents[-1]
        padding = len(documents.pop()[0]) if not tokens.any() and (labels == IGNORE).all() else 0
        supervised = np.count_nonzero(rows.labels[row] != IGNORE)
        lines.append(f"\n=== row {row + 1}: {supervised} supervised tokens, {padding} of padding")
        for number, (tokens, labels) in enumerate(documents, 1):
            lines += [f"--- document {number}", _mark(tokens, labels, corpus.tokenizer)]
    return "\n".join(lines)


def _mark(tokens: NDArray[np.int64], labels: NDArray[np.int64], tokenizer: Tokenizer | None) -> str:
    predicted = [False, *(labels[:-1] != IGNORE)]  # a token's label sits on the token before it
    runs = []
    for marked, run in groupby(zip(predicted, tokens.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        runs.append(f"{_OPEN}{text}{_CLOSE}" if marked else text)
    return ("" if tokenizer else " ").join(runs)
