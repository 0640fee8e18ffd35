"""Write stored_corrected/ again: python tests/released/store_corrected.py CHECKOUT_8a287a3 CHECKOUT_d7c7cb6

It holds runs of both releases on data that they read wrongly, stopped after step 2.
"""

import json
import os
import sys
from pathlib import Path

import store

TINY = "model.dim=8 model.layers=1 model.heads=2 model.kv_heads=1 model.ffn_dim=16 model.tie_embeddings=true"
SHORT = "data=files data.eval_fraction=0 train.seq_len=16 train.global_batch=2 schedule.warmup=1 log.every=1"
STOPPED = "train.steps=4 train.stop_at=2"
STREAM = "data.streaming=true data.stream_lanes=1 data.stream_block=64"
FIRST_RELEASE = {
    "splits": f"data.path=folder {STOPPED}",
    "long_prompts": f"data.path=long.jsonl data.packing=fit {STOPPED}",
    "weights_streamed": f"data.path=weights.jsonl {STREAM} {STOPPED}",
}
SECOND_RELEASE = {
    "labels": f"data.path=labels.jsonl data.packing=none {STOPPED}",
    "labels_finished": "data.path=labels.jsonl data.packing=none train.epochs=0.25",
}


def write_inputs():
    """Write data in which every example that must not be learnt has an X, and no other has."""

    def chat(answer, **more):
        return {
            "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer, **more}]
        }

    Path("folder").mkdir()
    files = {
        "folder/train.jsonl": [{"text": f"text {number}"} for number in range(12)],
        "folder/test.jsonl": [{"text": f"X {number}"} for number in range(12)],
        "long.jsonl": [{"prompt": "X" * 16 + "prompt", "completion": f" {number}"} for number in range(8)],
        "weights.jsonl": [chat("X", weight=0) if number % 2 else chat(str(number)) for number in range(40)],
        "labels.jsonl": [
            {"prompt": "q", "completion": "X" if number % 2 else str(number), "label": 1 - number % 2}
            for number in range(16)
        ],
    }
    for name, records in files.items():
        Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def main(first, second):
    store.begin(first)
    write_inputs()
    for checkout, runs in ((first, FIRST_RELEASE), (second, SECOND_RELEASE)):
        os.environ["PYTHONPATH"] = str(checkout)
        for name, arguments in runs.items():
            store.launch(*f"{TINY} {SHORT} {arguments} run.dir={name}".split())
    store.keep("stored_corrected")


if __name__ == "__main__":
    main(*(Path(checkout).resolve() for checkout in sys.argv[1:]))
