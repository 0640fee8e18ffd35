"""What cannot be run exactly is refused by name, before training."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.config.mesh import MeshShape
from launcher.modeling.build import build_spec
from launcher.modeling.hf import forward
from launcher.parallel.context import Layout
from launcher.train.model import check_techniques
from tests.models.zoo import COMMON, EXACT, VOCAB, load, save_model
from tests.reference import plain_network

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


def prepare(path, overrides="", **degrees):
    config = load_config(["model=hf", f"model.path={path}", "train.seq_len=32", *overrides.split()])
    spec = build_spec(config, VOCAB)
    check_techniques(spec, config, MeshShape(**degrees))
    plain_network(spec)
    return spec


@pytest.mark.parametrize(
    ("kind", "settings", "overrides", "message"),
    [
        ("bloom", {}, "", "bloom model does not .* data.packing=none"),
        ("mamba", {}, "", "mamba model .* data.packing=none"),
        ("gpt2", {"attn_pdrop": 0.1}, "", r"attention dropout \(model.overrides.attn_pdrop=0.0"),
        ("gpt2", {}, "train.seq_len=65", "has 64 positions"),
        ("gpt2", {}, "model.rope_theta=5", "no rotary embeddings"),
        ("llama", DYNAMIC, "train.seq_len=65", "dynamic RoPE"),
        ("gemma2", {"use_bidirectional_attention": True}, "", "not a causal language model"),
        ("bert", {}, "", "bert model is not supported"),
        ("t5", {}, "", "not a causal language model"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "model.pretrained=true", "with awq"),
        ("llama", {}, "model.overrides.hiden_size=8", "hiden_size is not in the config"),
        ("llama", {}, "model.dim=8", "takes no model.dim"),
        (
            "llama",
            {},
            "lora.rank=2 lora.targets=[norm]",
            "no linear layer or embedding; use embed_tokens, q_p",
        ),
        ("llama", {}, "lora.rank=2 lora.modules_to_save=[layers]", "no layer with weights; use .*lm_head"),
        (
            "llama",
            {},
            "lora.rank=2 lora.targets=[up_proj] lora.modules_to_save=[mlp]",
            "trains up_proj whole",
        ),
        ("llama", {}, "lora.modules_to_save=[norm]", "without a rank"),
        ("llama", {}, "lora.rank=2 lora.quantize=nf4 mesh=fsdp_tp", "does not combine with mesh.tp"),
        ("llama", {}, "lora.alpha=2", "without a rank"),
        ("llama", {}, "model=tiny", "model.dim is 128, and 32 in"),
        ("llama", {}, "model.pretrained=true", "has no model.safetensors"),
        ("llama", {"mlp_bias": True}, "model=llama", "biases .* use model=hf"),
        ("llama", {"per_layer_config": {1: {"rms_norm_eps": 0.5}}}, "model=llama", "per_layer_config"),
        ("mistral", {}, "model=llama", "sliding window of 6"),
        ("gemma2", {}, "model=llama", "not gemma2; use model=hf"),
    ],
)
def test_refused_from_the_config(tmp_path, kind, settings, overrides, message):
    AutoConfig.for_model(kind, **{**COMMON, **EXACT.get(kind, {}), **settings}).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=message):
        prepare(tmp_path, f"model.pretrained=false {overrides}")


@pytest.mark.parametrize("kind", ["olmo2", "gpt2"])
def test_a_tensor_plan_with_other_styles_is_refused(zoo, kind):
    with pytest.raises(UsageError, match="no plan for tensor parallelism"):
        prepare(zoo[kind], tp=2)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_with_its_own_mixing_runs_on_whole_documents(tmp_path, kind):
    spec = prepare(save_model(tmp_path, kind), "data.packing=none")
    tokens = torch.arange(9)[None]
    logits = spec.network.lm_head(spec.forward(spec.network, tokens, Layout.whole(tokens)))
    torch.testing.assert_close(logits, load(tmp_path)(tokens).logits)
    with pytest.raises(UsageError, match=r"mesh\.cp=1"):
        prepare(tmp_path, "data.packing=none", cp=2)


def test_the_probe_finds_what_no_list_names(zoo, monkeypatch, tmp_path):
    monkeypatch.setenv(
        "MESHLAUNCH_CACHE", str(tmp_path)
    )  # a verdict on patched code must reach no other test
    monkeypatch.setattr(forward, "logit_treatment", lambda config: (1.0, None))
    with pytest.raises(UsageError, match="treats its logits"):
        prepare(zoo["granite"])
    attend = Layout.attend
    monkeypatch.setattr(Layout, "attend", lambda self, *qkv, scale, **_: attend(self, *qkv, scale=scale))
    with pytest.raises(UsageError, match="more than causal attention"):
        prepare(zoo["mistral"], "model.overrides.sliding_window=4096")


def test_weights_that_do_not_fit_are_refused(zoo, tmp_path):
    with pytest.raises(UsageError, match=r"needs model.layers.2.* lacks it"):
        prepare(zoo["llama"], "model.overrides.num_hidden_layers=3")
    with pytest.raises(UsageError, match=r"as \(40, 32\), .* has it as \(48, 32\)"):
        prepare(zoo["llama"], "model.overrides.intermediate_size=40")
    with pytest.raises(UsageError, match="its weights differ"):
        prepare(zoo["llama"], "model.overrides.tie_word_embeddings=true")
    with pytest.raises(UsageError, match="no such folder"):
        prepare(tmp_path / "absent")
    shard = next(Path(shutil.copytree(zoo["llama"], tmp_path / "cut")).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UsageError, match="Cannot load the model"):
        prepare(shard.parent)


def test_a_base_models_bf16_weights_load_without_their_prefix(zoo, tmp_path):
    shutil.copy(Path(zoo["gpt2"], "config.json"), tmp_path)
    stored = {k: v for file in Path(zoo["gpt2"]).glob("*.safetensors") for k, v in load_file(file).items()}
    bare = {key.removeprefix("transformer."): value.bfloat16() for key, value in stored.items()}
    save_file(bare, tmp_path / "model.safetensors")
    network = prepare(tmp_path).network
    assert network.lm_head.weight is network.transformer.wte.weight
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(parameter, stored[name].bfloat16().float(), rtol=0, atol=0)


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM
class Config(LlamaConfig):
    model_type = "homemade"
class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_remote_code_runs_only_on_request(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(shutil.copytree(zoo["llama"], tmp_path / "remote"))
    (folder / "homemade.py").write_text(REMOTE)
    classes = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "homemade", "auto_map": classes}))
    with pytest.raises(UsageError, match=r"model\.trust_remote_code=true"):
        prepare(folder)
    assert type(prepare(folder, "model.trust_remote_code=true").network).__name__ == "Model"
