"""Prompts, and the reward and rollout functions that the tests' configs name."""

import asyncio
import json
import os
import random
import signal
import threading
import time
from pathlib import Path

from launcher.storage.rundir import read_records

HERE = __file__
WORDS = ("mesh", "ring", "step", "loss", "token", "row")
# Completions end unevenly, at one of these stop strings or at the limit.
COMMON = (
    "objective=grpo objective.group_size=3 rollout.max_tokens=12 rollout.stop=[a,e,i,o,u,x,y,z] "
    "model.init_std=0.1 train.seq_len=61 train.global_batch=5 train.micro_batch=2 train.steps=3 "
    "schedule=constant schedule.warmup=0 optim.eps=0.01 optim.lr=0.02 train.compile=false"
)


def prompts(count, seed=0):
    generator = random.Random(seed)
    return [
        {
            "prompt": f"{seed}{n} " + " ".join(generator.choices(WORDS, k=generator.randint(1, 6))),
            "answer": n % 5,
        }
        for n in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def saved(run, step):
    return read_records(Path(run) / "rollouts" / f"step_{step:08d}.jsonl")


def remainder(completion_ids, answer, **_):
    return [(sum(ids) + own) % 5 / 4 for ids, own in zip(completion_ids, answer, strict=True)]


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else len(ids) / 10 for ids in completion_ids]


def high_tokens(completion_ids):
    return [sum(token >= 128 for token in ids) / len(ids) for ids in completion_ids]


async def unrepeatable(completions, trainer_state, calls):
    """Notes each call. The file `kill` makes it kill its process in the step that the file names."""
    kill = Path(calls).with_name("kill")
    if kill.exists() and kill.read_text() == str(trainer_state.global_step + 1):
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(calls).open("a") as file:
        file.write(f"{trainer_state.global_step + 1}\n")
    await asyncio.sleep(0.01)
    return [random.SystemRandom().random() for _ in completions]


def faulty(prompts, completions, trainer_state, how):
    """Fails in step 2 on rank 1 alone."""
    if trainer_state.global_step == 1 and os.environ["RANK"] == "1":
        if how == "hang":
            threading.Event().wait()
        return {"undefined": lambda: [0, float("nan"), 1], "short": lambda: [1], "raise": lambda: 1 / 0}[
            how
        ]()
    time.sleep(0.01)
    return list(range(len(completions)))


def with_a_tool(rollouts, sampler, fail_on=None):
    """Some rollouts get a tool's output and a second turn, so the ranks sample for different times."""
    if fail_on in [one.place for one in rollouts]:
        raise KeyError("no such tool")
    turns = sampler.sample(rollouts, max_tokens=4)
    calling = [one for one, turn in zip(rollouts, turns, strict=True) if turn.token_ids[0] % 3]
    for one in calling:
        sampler.supply(one, f"={one.columns['answer']};")
    sampler.sample(calling)
