"""The metric of answers.yaml."""

import math


def of_answer(row: dict[str, str], results: list[tuple[float, bool]]) -> dict[str, float]:
    ((logprob, _),) = results
    return {"bits_per_byte": -logprob / math.log(2) / len(row["answer"].encode())}
