import torch

from launcher.generation.predictor import Predictor
from launcher.generation.sampling import Batch


def logits_in_turn(spec, tokens, first):
    """After the `first` tokens and each further one, as `generate` makes them beside a longer row."""
    batch = Batch(Predictor(spec, 64, torch.device("cpu")))
    batch.add([[*tokens[:first], 3, 4, 5]])
    logits = [batch.add([tokens[:first]])[-1]]
    for count, token in enumerate(tokens[first:]):
        last = len(batch.rows) - 1
        batch.append({0: 6, 1: token} if count < 4 else {last: token})  # the other row leaves on the way
        logits.append(batch.logits()[-1])
    return torch.stack(logits)
