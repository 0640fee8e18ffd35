import json
import random

import launcher
from tests.preferences.support import WORDS, pairs, write
from tests.train.runs import attempt

SHORT = (
    "train.seq_len=96 train.global_batch=2 train.steps=3 schedule.warmup=0 log.every=1 data.eval_fraction=0"
)


def write_data(folder):
    """Write text.jsonl, chats.jsonl and pairs.jsonl."""
    rng = random.Random(0)
    write(folder / "text.jsonl", [{"text": " ".join(rng.choices(WORDS, k=12))} for _ in range(20)])
    write(folder / "pairs.jsonl", [{**row, "prompt": row["prompt"][:4]} for row in pairs(12)])
    write(
        folder / "chats.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(20)]
    )


def train(*words):
    """Return the outcome of a command in this process. Of two values for one key, the later one counts."""
    arguments = {word.partition("=")[0]: word for word in " ".join(map(str, words)).split()}
    return attempt(
        lambda: launcher.Trainer(launcher.load_config([*arguments.values(), "run.device=cpu"])).run()
    )


def read_json(file):
    return json.loads(file.read_text())
