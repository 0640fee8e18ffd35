"""Write sums of two numbers as prompts for GRPO: `python sums.py` makes sums.jsonl and sums_eval.jsonl."""

import json
import random
from itertools import combinations
from pathlib import Path

pairs = list(combinations(range(10, 100), 2))
random.Random(0).shuffle(pairs)
for name, part in {"sums_eval.jsonl": pairs[:256], "sums.jsonl": pairs[256:]}.items():
    rows = ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in part)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
