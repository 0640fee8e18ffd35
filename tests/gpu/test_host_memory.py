"""Pinned memory and the allocator's settings."""

import os
from unittest import mock

import pytest
import torch

import launcher
from launcher.checkpoint.store import Staging
from launcher.common import compat
from launcher.config.hydra.compose import load_config
from launcher.parallel.device import tuned_allocator
from launcher.parallel.offload import MAX_WASTE, offloaded_activations, pack, piece_sizes, rounded_size
from launcher.planner.blocks import spec_without_data
from tests.ranks import on_ranks
from tests.support import QUICK, training_rows

AWKWARD = 2**14 + 16  # fp32 values, which torch would pin in twice their size


@pytest.mark.parametrize(("model", "ranks"), [("llama3_1b", 1), ("llama3_8b", 6), ("qwen3_30b_a3b", 64)])
def test_nearly_all_of_a_real_state_is_pinned_and_little_else(model, ranks):
    network = spec_without_data(load_config([f"model={model}"])).network
    sizes = 3 * [4 * -(-len(p) // ranks) * p[0].numel() for p in network.parameters()]
    blocks = pack(sizes)
    packed = [index for _, items in blocks for _, index in items]
    assert len(set(packed)) == len(packed)
    assert all(sum(size for size, _ in items) <= room == rounded_size(room) for room, items in blocks)
    assert sum(sizes[index] for index in packed) > 0.9 * sum(sizes)
    assert sum(room for room, _ in blocks) <= sum(sizes) / (1 - MAX_WASTE)


def test_pieces_add_up_and_waste_little():
    for size in [*range(1, 5000), 2**33 + 1, 3 * 2**30 + 1]:
        pieces = piece_sizes(size)
        assert sum(pieces) == size and len(pieces) <= 5
        assert sum(map(rounded_size, pieces)) <= (1 + MAX_WASTE) * size


def _stage_twice(world):
    from tests.simulated_gpu.memory import measuring

    state = {str(n): torch.randn(AWKWARD, device=world.device) for n in range(63)}
    state |= {"odd": torch.ones(3, 5, dtype=torch.bfloat16, device=world.device).T}
    state |= {"empty": torch.ones(0, 4, device=world.device), "offloaded": torch.randn(AWKWARD)}
    staging = Staging()
    with measuring() as usage:
        staging.copy({"model": state})
        state["0"] += 1
        copies = staging.copy({"model": state})["model"]
    assert all(torch.equal(copies[key], tensor.cpu()) for key, tensor in state.items())
    assert copies["62"].is_pinned() and not copies["offloaded"].is_pinned()
    return usage.pinned / (63 * 4 * AWKWARD)


def _offload(world):
    from tests.simulated_gpu.memory import measuring

    x = torch.randn(AWKWARD, device=world.device, requires_grad=True)
    with measuring() as usage, offloaded_activations(world.device, torch.cuda.Stream()):
        loss = (x + 1).sin().sum()
    loss.backward()
    assert torch.equal(x.grad, (x + 1).cos())
    return usage.pinned / x.nbytes


@pytest.mark.parametrize("work", [_stage_twice, _offload])
def test_little_more_is_pinned_than_is_copied(work):
    (ratio,) = on_ranks(1, work, device="simulated")
    assert 0.9 < ratio <= 1 / (1 - MAX_WASTE)


def _train(world, commands):
    for command in commands:
        launcher.Trainer(load_config(command)).run()


@pytest.mark.slow
def test_a_run_resumes_from_a_save_that_was_staged_in_shared_blocks(corpus, tmp_path):
    base = [*QUICK, *corpus, "train.compile=false", "checkpointing=async"]
    whole, parted = ([*base, f"run.dir={tmp_path / name}"] for name in ("whole", "parted"))
    on_ranks(2, _train, [whole, [*parted, "train.stop_at=3"], parted], device="simulated")
    losses = [[row["loss"] for row in training_rows(tmp_path / name)] for name in ("whole", "parted")]
    assert losses[0] == losses[1] and len(losses[0]) == 6


def _settings_applied(device):
    with mock.patch.object(compat, "set_allocator_settings") as applied, tuned_allocator(device):
        inside = [call.args[0] for call in applied.call_args_list]
    return inside, [call.args[0] for call in applied.call_args_list][len(inside) :]


def _allocator(world):
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        assert "expandable_segments:True" in compat.allocator_settings()  # since the rank joined its world
        compat.set_allocator_settings("max_split_size_mb:512")
        assert _settings_applied(world.device) == ([], [])
    on, off = "expandable_segments:True", "expandable_segments:False"
    compat.set_allocator_settings(off)
    for version, settings in (("2.13.0", on), ("2.14.1", f"{on},pinned_max_round_threshold_mb:1")):
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            assert _settings_applied(world.device) == ([settings], [off])
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        with mock.patch.dict(os.environ, {name: "max_split_size_mb:512"}):
            assert _settings_applied(world.device) == ([], [])
    assert _settings_applied(torch.device("cpu")) == ([], [])
    with mock.patch.object(torch, "empty", side_effect=RuntimeError("CUDA driver error: not supported")):
        assert _settings_applied(world.device)[0][-1] == off


def test_segments_are_expandable_unless_the_user_configured_the_allocator(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    on_ranks(1, _allocator, device="simulated")
