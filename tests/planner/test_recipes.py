"""Every recipe fits the hardware that its header names, as it stands and with headroom."""

import re
from itertools import takewhile

import pytest
import torch
import yaml

from launcher.config.hydra.compose import load_config
from launcher.data.tokenize.tokenizer import ByteTokenizer
from launcher.planner.auto import estimate_on
from launcher.planner.cluster import Cluster
from launcher.planner.search import COMFORTABLE, Planner, memory_saving_change
from tests.support import ROOT

GPUS = {80: "h100", 40: "a100_40gb", 24: "l4"}  # by their nominal GB
LAPTOP = ["plan.device=cpu", "plan.memory_gib=2"]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """A folder with the config of the model that the fine-tuning recipes download."""
    shape = yaml.safe_load((ROOT / "models/smollm2_135m.yaml").read_text())
    sizes = (shape[key] for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size"))
    return save_llama(tmp_path_factory.mktemp("m"), *sizes)


def save_llama(folder, dim, layers, heads, kv_heads, ffn_dim, vocab_size):
    """Save a config and a tokenizer. A plan needs no weights."""
    from transformers import LlamaConfig

    LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=dim,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=ffn_dim,
        max_position_embeddings=8192,
        tie_word_embeddings=dim < 2048,
    ).save_pretrained(folder)
    ByteTokenizer().save_pretrained(folder)
    return folder


def _hardware(header):
    """Return the number of ranks, and the overrides that describe their devices."""
    if "two cores" in header:
        return 1, LAPTOP
    named = re.search(r"(one|\d+) GPUs? of (\d+) GB", header)
    assert named, "The header must name its hardware, such as '8 GPUs of 80 GB' or 'two cores'."
    return int(named[1].replace("one", "1")), [f"plan.device={GPUS[int(named[2])]}"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_fits_the_hardware_that_it_names(recipe, smollm2, tmp_path):
    header = " ".join(takewhile(lambda line: line.startswith("#"), recipe.read_text().splitlines()))
    ranks, devices = _hardware(header)
    started = re.search(r"torchrun (?:--nnodes (\d+) )?--nproc-per-node (\d+)", header)
    assert ranks == (int(started[1] or 1) * int(started[2]) if started else 1)

    overrides = [f"recipe={recipe.stem}", *devices]
    if "data.path=" in header:
        overrides.append("data.path=unread.jsonl")
    if "objective.rewards=" in header:
        overrides.append("objective.rewards=[final_number]")
    config = load_config(overrides)
    if config.teacher.path:
        overrides.append(f"teacher.path={save_llama(tmp_path, 960, 32, 15, 5, 2560, 49152)}")
    if config.model.path:
        assert config.model.path.startswith("HuggingFaceTB/SmolLM2-135M")
        config = load_config([*overrides, f"model.path={smollm2}", "model.pretrained=false"])
    cluster = Cluster.from_plan(config.plan, ranks, torch.device("cpu"))
    estimate = estimate_on(config, cluster, ranks)
    assert estimate.fits
    assert estimate.device_bytes < COMFORTABLE * (1 - config.plan.reserve) * cluster.memory


@pytest.mark.parametrize(
    ("sizes", "device", "ranks"),
    [((4096, 32, 32, 8, 14336), "l4", 1), ((8192, 80, 64, 8, 28672), "l40s", 2)],
    ids=["8B", "70B"],
)
@pytest.mark.exhaustive
def test_qlora_fits_a_large_model_on_small_gpus(tmp_path, sizes, device, ranks):
    overrides = ["data.path=unread.jsonl", f"model.path={save_llama(tmp_path, *sizes, 128256)}"]
    config = load_config(["recipe=qlora", *overrides, f"plan.device={device}"])
    cluster = Cluster.from_plan(config.plan, ranks, torch.device("cpu"))
    estimate = estimate_on(config, cluster, ranks)
    assert estimate.device_bytes < COMFORTABLE * estimate.budget
    if ranks > 1:
        planner = Planner(load_config(["recipe=lora", *overrides]), cluster, ["offload.parameters"])
        assert planner.best(ranks) is None and memory_saving_change(planner, ranks)[0] == [
            "lora.quantize=nf4"
        ]
