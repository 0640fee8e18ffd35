import gc
import multiprocessing
import os
import random

import pytest
from hypothesis import settings

from tests.hub import hub  # noqa: F401
from tests.s3 import s3, s3_server  # noqa: F401

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that it builds


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    os.environ["MESHLAUNCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    multiprocessing.set_forkserver_preload(["tests.preload"])
    gc.freeze()  # what collection imported never dies


@pytest.fixture
def no_gpus(monkeypatch):
    """For commands that start more ranks than a machine may have GPUs."""
    if os.environ.get("MESHLAUNCH_TEST_DEVICE") != "cuda":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def caplog(caplog):
    """Only warnings, whatever level a library has given the root logger in an earlier test."""
    caplog.set_level("WARNING")
    return caplog


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Overrides for a small file of documents of many lengths."""
    rng = random.Random(0)
    words = ["mesh", "rank", "shard", "ring", "step", "loss", "token", "row"]
    lines = [f'{{"text": "{" ".join(rng.choices(words, k=rng.randint(1, 14)))}"}}\n' for _ in range(420)]
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "train.jsonl").write_text("".join(lines[:400]))
    (folder / "eval.jsonl").write_text("".join(lines[400:408]))
    (folder / "eval_large.jsonl").write_text("".join(lines[400:]))
    return ["data=files", f"data.path={folder}/train.jsonl", f"data.eval_path={folder}/eval.jsonl"]
