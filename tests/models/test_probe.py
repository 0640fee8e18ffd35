"""The trials on a small copy: what they accept at published sizes, what they refuse, and their cache."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.modeling.build import build_spec
from launcher.modeling.hf import parallel, probe
from launcher.modeling.init import LazyPages
from launcher.parallel.pipeline import stage_blocks

PUBLISHED = {"gemma4_text": {}, "mamba2": {}, "deepseek_v2": {"num_experts_per_tok": 6}}


def spec_of(folder, *overrides):
    return build_spec(load_config(["model=hf", f"model.path={folder}", "train.seq_len=32", *overrides]), 0)


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_model_of_its_published_size_is_accepted(tmp_path, kind):
    AutoConfig.for_model(kind, **PUBLISHED[kind]).save_pretrained(tmp_path)
    assert spec_of(tmp_path, "model.pretrained=false").no_packing_reason is None


def test_a_parameter_may_be_larger_than_the_hosts_memory():
    with LazyPages():
        zeros, empty = torch.zeros(2**19, 2**19), torch.empty((2**19, 2**19))
    sizes, corner = (zeros.nbytes, empty.nbytes), zeros[-1, -1].item()
    assert (sizes, corner) == ((2**40, 2**40), 0)


def test_a_result_is_cached_until_the_config_or_a_library_changes(families, tmp_path, monkeypatch):
    trials, real = [], probe.find_no_packing_reason
    monkeypatch.setattr(probe, "find_no_packing_reason", lambda *args: trials.append(1) or real(*args))
    monkeypatch.setenv("MESHLAUNCH_CACHE", str(tmp_path))
    first, second = spec_of(families["gpt2"]), spec_of(families["gpt2"], "seed=5")
    assert len(trials) == 1 and first.plan.stage.args[1] == second.plan.stage.args[1]
    assert "dropout" in spec_of(families["gpt2"], "model.overrides.attn_pdrop=0.1").no_packing_reason
    monkeypatch.setattr(probe.transformers, "__version__", "99.0.0")
    spec_of(families["gpt2"])
    assert len(trials) == 3

    (tmp_path / "file").touch()
    monkeypatch.setenv("MESHLAUNCH_CACHE", str(tmp_path / "file"))
    assert spec_of(families["gpt2"]).no_packing_reason is None


def test_blocks_that_share_keys_and_values_are_not_cut_into_stages(families):
    spec = spec_of(families["gemma4"])
    with pytest.raises(UsageError, match=r"gemma4_text model hands more than one hidden state.*mesh.pp=1"):
        stage_blocks(spec.network, spec.plan, 2, 2)


def test_a_fused_projection_whose_parts_are_misread_is_not_split(families, tmp_path, monkeypatch):
    assert spec_of(families["phi3"]).plan.tensor_fused["self_attn.qkv_proj"] == (32, 16, 16)
    parts = parallel._parts
    monkeypatch.setattr(parallel, "_parts", lambda *args: parts(*args)[::-1])
    monkeypatch.setenv("MESHLAUNCH_CACHE", str(tmp_path))
    assert spec_of(families["phi3"]).plan.tensor is None


@pytest.mark.parametrize("edited", ["modeling/moe.py", "parallel/context.py", "kernels/scan.py"])
def test_a_change_to_our_code_invalidates_a_cached_result(monkeypatch, edited):
    config, read = AutoConfig.for_model("llama"), Path.read_bytes
    before = probe._cache_key(config)
    monkeypatch.setattr(Path, "read_bytes", lambda file: b"edited" if file.match(edited) else read(file))
    assert probe._cache_key(config) != before
