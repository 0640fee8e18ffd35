"""Every recipe fits the hardware that its header names, as it stands and with headroom."""

import re
from itertools import takewhile

import pytest
import torch
import yaml

from launcher.config.hydra.compose import load_config
from launcher.planner.auto import estimate_on
from launcher.planner.cluster import Cluster
from launcher.planner.search import COMFORTABLE
from tests.support import ROOT

GPUS = {80: "h100", 40: "a100_40gb", 24: "l4"}  # by their nominal GB
LAPTOP = ["plan.device=cpu", "plan.memory_gib=2"]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """A folder with the config of the model that the fine-tuning recipes download."""
    from transformers import LlamaConfig

    shape, folder = (
        yaml.safe_load((ROOT / "models/smollm2_135m.yaml").read_text()),
        tmp_path_factory.mktemp("m"),
    )
    LlamaConfig(
        vocab_size=shape["vocab_size"],
        hidden_size=shape["dim"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        intermediate_size=shape["ffn_dim"],
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    return folder


def _hardware(header):
    """Return the number of ranks, and the overrides that describe their devices."""
    if "two cores" in header:
        return 1, LAPTOP
    named = re.search(r"(one|\d+) GPUs? of (\d+) GB", header)
    assert named, "The header must name its hardware, such as '8 GPUs of 80 GB' or 'two cores'."
    return int(named[1].replace("one", "1")), [f"plan.device={GPUS[int(named[2])]}"]


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_fits_the_hardware_that_it_names(recipe, smollm2):
    header = " ".join(takewhile(lambda line: line.startswith("#"), recipe.read_text().splitlines()))
    ranks, devices = _hardware(header)
    started = re.search(r"torchrun (?:--nnodes (\d+) )?--nproc-per-node (\d+)", header)
    assert ranks == (int(started[1] or 1) * int(started[2]) if started else 1)

    overrides = [f"recipe={recipe.stem}", *devices]
    if "data.path=" in header:
        overrides.append("data.path=unread.jsonl")
    config = load_config(overrides)
    if config.model.path:
        assert config.model.path.startswith("HuggingFaceTB/SmolLM2-135M")
        config = load_config([*overrides, f"model.path={smollm2}", "model.pretrained=false"])
    cluster = Cluster.from_plan(config.plan, ranks, torch.device("cpu"))
    estimate = estimate_on(config, cluster, ranks)
    assert estimate.fits
    assert estimate.device_bytes < COMFORTABLE * (1 - config.plan.reserve) * cluster.memory
