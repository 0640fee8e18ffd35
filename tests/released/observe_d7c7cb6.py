"""The runs and sweeps that release d7c7cb6 stored. Most take its default learning rate and batch.

Like observe.py, this runs on the release too. Paths are relative to the stored folder.
"""

import contextlib
import io
import json
import runpy
import sys
from unittest import mock

TINY = "model.dim=8 model.layers=1 model.heads=2 model.kv_heads=1 model.ffn_dim=16"
SHORT = "train.steps=5 train.seq_len=16 train.global_batch=4 schedule.warmup=1 log.every=1"
TEXT = "data=files data.path=train.jsonl"
CHATS = "model.path=llama data.path=chats.jsonl"
CHATML = "data.chat_template=chatml train.seq_len=96 log.every=1"
MIX = "data.mix=[{path:train.jsonl,name:first},{path:more.jsonl,weight:2}]"
TENTH = "data.eval_fraction=0.1"
OWN_CODE = "objective.target=own.py:focal callbacks=[own.py:Watch]"

# For each run: the command that began it, and the part of that command that says where its files lie now.
COMMANDS = {
    "defaults": (f"{TINY} {SHORT} run.nproc=2 eval.every=1 {TENTH}", TEXT),
    "sft": (f"recipe=sft {CHATML} data.special_tokens=[PLAN] {TENTH}", CHATS),
    "tuned_by_lora": (f"recipe=lora lora.rank=2 {CHATML} {TENTH}", CHATS),
    "truncated": (
        "recipe=lora lora.rank=2 train.seq_len=16 log.every=1",
        "model.path=llama data.path=train.jsonl",
    ),
    "dpo": (
        f"recipe=dpo {CHATML} data.special_tokens=[PLAN] train.global_batch=4 train.steps=5 {TENTH}",
        "model.path=llama data.path=pairs.jsonl train.init_from=sft",
    ),
    "balanced": (
        f"{TINY} {SHORT} {TENTH} model.experts=4 moe.balance=bias mesh=fsdp_ep run.nproc=2",
        TEXT,
    ),
    "streamed": (
        f"{TINY} {SHORT} data=files data.streaming=true data.stream_lanes=2 data.stream_block=48",
        MIX,
    ),
    "tokens": (f"{TINY} {SHORT} data=files model.vocab_size=257 data.eos_id=256", "data.path=tokens.npy"),
    "own_code": (
        f"{TINY} {SHORT} objective=custom optim=custom optim.target=torch.optim.SGD optim.args.momentum=0.9",
        f"{TEXT} {OWN_CODE}",
    ),
}
# This run took a batch ramp to step 3, and then began a phase, which stopped after its first step.
PHASES = (
    f"{TINY} {SHORT} {TEXT} train.batch_ramp=[{{step:2,rows:8}}] train.stop_at=3 {TENTH} run.dir=phases",
    f"resume=phases train.new_phase=true {MIX} train.seq_len=32 model.rope_theta=500 "
    "train.steps=7 train.stop_at=4",
)
SCORED = f"{TINY} {SHORT} {TEXT} train.seq_len=64 eval.tasks=[task.yaml] run.dir=scored"
RUNS = {name: places.split() for name, (_, places) in COMMANDS.items()} | {"phases": [MIX]}
SCORABLE = ("defaults", "sft", "tuned_by_lora", "dpo", "balanced", "phases")  # with enough validation data
SWEEP = f"-m seed=0,1 recipe=sft {CHATS} {CHATML} {TENTH} run.dir=sweep".split()


def command(name, *more):
    """Return the arguments that began a run. Of two values for one key, the later one counts."""
    return without_repeats([*" ".join(COMMANDS[name]).split(), f"run.dir={name}", *more])


def without_repeats(arguments):
    return list({argument.partition("=")[0]: argument for argument in arguments}.values())


def previewed(name):
    """Return the JSON that `preview` prints for the run's second step."""
    with (
        mock.patch.object(sys, "argv", ["launcher", "preview", name, *RUNS[name], "--step", "2", "--json"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("launcher", run_name="__main__")
    return json.loads(output.getvalue())
