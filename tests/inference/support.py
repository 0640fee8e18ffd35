from unittest import mock

import torch

from launcher.generation.drawing import random_key
from launcher.generation.predictor import Predictor
from launcher.generation.sampling import Request, Sampler, Sampling


def logits_in_turn(spec, tokens, first, context=64):
    """After the `first` tokens and each further one, as `generate` makes them beside a row that leaves."""
    logits, forced = [], torch.tensor([*tokens[first:], 0])

    def draw(found, keys, numbers):
        logits.extend(found[keys == random_key(0, 1, 0)])
        return forced[numbers], numbers, numbers

    other = Request([*tokens[:first], 3, 4, 5], Sampling(max_tokens=min(4, len(forced))))
    requests = [other, Request(tokens[:first], Sampling(max_tokens=len(forced)), 1)]
    with mock.patch.object(Sampler, "_draw", lambda *_: draw):
        Sampler(Predictor(spec, context, torch.device("cpu")), 0, (), str).complete(requests, 2)
    return torch.stack(logits)
