"""A plain torch loop that takes one document at a time, with all its logits and no code of the trainer's."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch

from launcher.data.corpus import open_corpus
from launcher.data.sequences import IGNORE
from tests.reference import PlainLayout


@dataclass
class Document:
    tokens: torch.Tensor
    labels: torch.Tensor
    number: int

    def scores(self, logits):
        """The logprob and logsumexp of its labelled tokens."""
        chosen = self.labels != IGNORE
        logprobs = logits[chosen].log_softmax(-1)
        return logprobs[range(len(logprobs)), self.labels[chosen]], logits[chosen].logsumexp(-1)


@dataclass
class TermLayout(PlainLayout):
    terms: list = field(default_factory=list)

    def add_loss(self, name, values, weight):
        self.terms.append((name, values, weight))


def documents_of(world, config):
    """Those of each step, and the size of the vocabulary."""
    steps = []
    with closing(open_corpus(config, world, None)) as corpus:
        for step in range(1, config.train.steps + 1):
            rows, documents = corpus.train.batch(step, range(config.train.global_batch)), []
            for row, is_text in enumerate(rows.is_text):
                cuts = np.flatnonzero(rows.positions[row][is_text] == 0)[1:]
                parts = (np.split(array[row][is_text], cuts) for array in (rows.tokens, rows.labels))
                for count, (tokens, labels) in enumerate(zip(*parts, strict=True)):
                    number = row * config.train.seq_len + count
                    documents.append(Document(torch.tensor(tokens), torch.tensor(labels), number))
            steps.append(documents)
    return steps, corpus.vocab_size


def train_plainly(network, optimizer, steps, measure, after_step=None):
    """`measure(documents)` gives tensors by name, and `loss` trains. Returns a row for each step."""
    rows = []
    for documents in steps:
        found = defaultdict(float, measure(documents))
        network.zero_grad()
        found["loss"].backward()
        if (embedding := dict(network.named_parameters()).get("model.embed_tokens.weight")) is not None:
            found["embedding_grad_norm"] = embedding.grad.norm()
        found["grad_norm"] = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        rows.append({name: value.item() for name, value in found.items()})
        if after_step:
            after_step(rows[-1])
    return rows
