"""Opening data in one process, and reading documents back out of rows."""

import json
import random
from itertools import pairwise

import numpy as np

from launcher.config.data import DataConfig
from launcher.config.schema import Config, TrainConfig
from launcher.data.builder import DatasetBuilder
from launcher.data.order.stream import ReaderGroup
from launcher.data.preview import as_text, inspect_sequences
from launcher.data.sequences import IGNORE

EOS = 256


def configure(path=None, *, seq_len=16, batch=4, seed=0, **data):
    data = {"source": "files", "path": path and str(path), "eval_fraction": 0, **data}
    return Config(seed=seed, train=TrainConfig(seq_len=seq_len, global_batch=batch), data=DataConfig(**data))


def open_data(path=None, *, vocab_size=None, **keys):
    return DatasetBuilder(configure(path, **keys), vocab_size, ReaderGroup()).corpus()


def open_validation(path, *, vocab_size=None, **keys):
    return DatasetBuilder(configure(eval_path=str(path), **keys), vocab_size, ReaderGroup()).validation()


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def numbered_documents(count, first=1, longest=40):
    """Documents in which no id occurs twice, so that a lost or repeated token shows."""
    rng, documents = random.Random(count), []
    for _ in range(count):
        length = rng.randint(1, longest)
        documents.append(list(range(first, first + length)))
        first += length
    return documents


def write_ids(file, documents):
    return write_jsonl(file, [{"input_ids": ids} for ids in documents])


def all_rows(held_out):
    return held_out.take(range(len(held_out)))


def predictions(rows):
    """Each (token, label) that the loss is on."""
    scored = rows.labels != IGNORE
    return list(zip(rows.tokens[scored].tolist(), rows.labels[scored].tolist(), strict=True))


def steps(corpus, numbers, batch=4):
    """Whole batches, as lists."""
    rows = (corpus.train.batch(step, range(batch)) for step in numbers)
    return [np.stack([r.tokens, r.labels, r.positions]).tolist() for r in rows]


def texts_of(path, **keys):
    """The documents of a file, as the byte tokenizer reads them."""
    rows = all_rows(open_validation(path, seq_len=4096, **keys))
    tokens = rows.tokens[rows.is_text].tolist()
    ends = [-1, *(at for at, token in enumerate(tokens) if token == EOS)]
    return [bytes(tokens[a + 1 : b]).decode() for a, b in pairwise(ends)]


def preview(config, count):
    return as_text(*inspect_sequences(config, 1, count, config.model.vocab_size, locate=False))
