"""Time and memory of the data layer on synthetic JSONL of growing size, with the byte tokenizer.

Run it on Linux as `python -m scripts.measure_data [MEGABYTES ...]`. Each figure comes from a fresh process.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from launcher.config.data import DataConfig
from launcher.config.schema import Config, TrainConfig
from launcher.data.builder import Corpus, DatasetBuilder
from launcher.data.order.stream import ReaderGroup

BATCH, SEQ_LEN = 32, 2048


def write_corpus(file: Path, megabytes: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]
    pool = " ".join(rng.choices(words, k=200_000))
    with file.open("w") as out:
        written = 0
        while written < megabytes * 10**6:
            start = rng.randrange(len(pool) - 4000)
            written += out.write(json.dumps({"text": pool[start : start + rng.randint(100, 4000)]}) + "\n")


def open_data(data: DataConfig) -> Corpus:
    return DatasetBuilder(
        Config(data=data, train=TrainConfig(seq_len=SEQ_LEN, global_batch=BATCH)), None, ReaderGroup()
    ).corpus()


def memory(name: str) -> float:
    """A figure from Linux's account of this process, in MB."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024 / 1e6


def first_pass(data: DataConfig, steps: int) -> tuple[dict[str, float], dict[int, Any]]:
    """Open with a cold cache and read `steps`. Returns the figures, and an early and a late position."""
    began = time.perf_counter()
    corpus = open_data(data)
    opened, peak_at_open = time.perf_counter(), memory("VmHWM")
    positions = {}
    for step in range(1, steps + 1):
        corpus.train.batch(step, range(BATCH))
        if step in (10, steps - 10):
            positions[step] = corpus.train.position(step)
    figures = {
        "cold open, s": opened - began,
        "batch, ms": (time.perf_counter() - opened) / steps * 1e3,
        "peak while opening, MB": peak_at_open,
        "peak with mapped files, MB": memory("VmHWM"),
        "private at the end, MB": memory("RssAnon"),
    }
    if not data.streaming:
        positions = {step: corpus.train.position(step) for step in (10, 1_000_000)}
    corpus.close()
    return figures, positions


def resume(data: DataConfig, step: int, position: Any) -> float:
    """Milliseconds to open, seek and get the next batch."""
    began = time.perf_counter()
    corpus = open_data(data)
    corpus.train.seek(step, position)
    corpus.train.batch(step + 1, range(BATCH))
    elapsed = time.perf_counter() - began
    corpus.close()
    return elapsed * 1e3


def afresh(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[50, 500])
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(file := Path(folder) / "corpus.jsonl", megabytes)
            for streaming in (False, True):
                data = DataConfig("files", str(file), streaming=streaming, cache_dir=folder)
                figures, positions = afresh(first_pass, data, megabytes * 10**6 // (BATCH * SEQ_LEN))
                for step, position in positions.items():
                    figures[f"resume at step {step:,}, ms"] = afresh(resume, data, step, position)
                print(f"{megabytes} MB, {'streamed' if streaming else 'cached'}, one epoch")
                print("".join(f"  {name:32}{value:8.1f}\n" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
