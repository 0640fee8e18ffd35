"""Write stored_d7c7cb6/ again from that release: python tests/released/store_d7c7cb6.py CHECKOUT

It holds what that release added to the first one's stores, laid out as store.py describes.
"""

import json
import random
import sys
from pathlib import Path

import store

VERBS = (*store.VERBS, "prepare", "cache")

OWN_CODE = """def focal(tokens):
    return -((1 - tokens.logprob.exp()) ** 2) * tokens.logprob


class Watch:
    def after_step(self, loop, result):
        loop.log(twice=2 * result.loss)
"""
TASK = """task: words
dataset_path: json
dataset_kwargs: {data_files: {test: more.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: bits_per_byte}]
"""


def write_inputs():
    import numpy as np
    import torch
    import transformers

    from launcher.data.tokenize.tokenizer import ByteTokenizer

    rng, words = random.Random(0), ["mesh", "rank", "shard", "ring", "step", "loss", "tökén", "row"]

    def text(longest=5):
        return " ".join(rng.choices(words, k=rng.randint(1, longest)))

    rows = {
        "train": [{"text": text()} for _ in range(60)],
        "more": [{"text": text().upper()} for _ in range(30)],
        "chats": [{"prompt": rng.choice(words), "completion": text()} for _ in range(48)],
        "pairs": [{"prompt": rng.choice(words), "chosen": text(2), "rejected": "no"} for _ in range(24)],
    }
    for name, values in rows.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(value)}\n" for value in values))
    np.save("tokens.npy", np.array(rng.choices([*range(97, 104), 256], k=1000), np.uint16))
    Path("own.py").write_text(OWN_CODE)
    Path("task.yaml").write_text(TASK)

    torch.manual_seed(0)
    shape = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    shape |= {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained("llama")
    ByteTokenizer().save_pretrained("llama")


def start_runs(stored):
    for name in stored.COMMANDS:
        store.launch(*stored.command(name, "train.stop_at=2"))
    for command in (*stored.PHASES, stored.SCORED):
        store.launch(*stored.without_repeats(command.split()))
    store.launch(*stored.SWEEP, "train.stop_at=2", "checkpointing.keep=0", "checkpointing.every=1")
    first_job = [argument.replace("0,1", "0") for argument in stored.SWEEP]
    store.launch(*first_job, "checkpointing.keep=0", "checkpointing.every=1")


def leave_a_lease():
    """Leave the files of a lease whose holder has gone, as on a disk without flock."""
    from launcher.storage.lock import Lease

    lease = Lease(Path("scored").absolute())
    lease.acquire(0)
    lease.release()
    for file in lease.folder.iterdir():  # its holder's machine is of no interest
        state = json.loads(file.read_text())
        file.write_text(json.dumps(state | {key: "elsewhere" for key in state if key in ("host", "machine")}))


def main(checkout):
    store.begin(checkout)
    import observe
    import observe_d7c7cb6 as stored

    observe.RUNS = stored.RUNS
    write_inputs()
    start_runs(stored)
    leave_a_lease()
    folder = store.keep("stored_d7c7cb6")

    expected = {"interface": store.interface(observe, checkout, VERBS, first_run="defaults")}
    expected["previews"] = {name: stored.previewed(name) for name in ("sft", "dpo", "streamed")}
    opened = {name: observe.opened(name) for name in stored.SCORABLE}
    for name in reversed(stored.RUNS):  # dpo before the run that it started from
        expected[name] = {"opened": opened.get(name), "resumed": observe.resumed(name)}
    store.launch(*stored.SWEEP, "checkpointing.keep=0", "checkpointing.every=1")
    expected["sweep"] = observe.swept()
    store.write_expected(folder, expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
