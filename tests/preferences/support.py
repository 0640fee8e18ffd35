import json
import random

WORDS = ["mesh", "rank", "shard", "ring", "step", "loss", "token", "row"]


def pairs(count, seed=0):
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {"prompt": f"{text(2)}?", "chosen": f" {text(3)}", "rejected": f" {text(4)}!"} for _ in range(count)
    ]


def turn(role, content):
    return {"role": role, "content": content}


def as_messages(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [turn(role, row[name].strip())] for name, role in roles.items()}


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
