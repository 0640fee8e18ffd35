import re

import pytest

from launcher.config.hydra.compose import load_config
from launcher.config.hydra.layers import Composer
from launcher.launch.commands import with_default_world
from tests.forked import run_forked
from tests.preferences.support import pairs, write
from tests.support import launch

pytestmark = pytest.mark.usefixtures("no_gpus")

BATCH = ["train.seq_len=24", "train.global_batch=4", "verify.steps=2"]
DECODER = ["model.dim=32", "model.layers=2", "model.ffn_dim=64", "model.vocab_size=320", *BATCH]
OWN = ["model=custom", "model.target=tests.verify.models:Model", *BATCH]

PRESETS = {
    "ddp": "precision=bf16 run.nproc=2",
    "fsdp": "precision=fp16 offload=all",
    "hsdp": "optim=muon",
    "fsdp_cp": "run.nproc=2 recompute=selective",
    "hsdp_cp": "run.nproc=4",
    "fsdp_tp": "run.nproc=2",
    "fsdp_pp": "run.nproc=2",
    "fsdp_ep": "model.experts=4 moe.balance=bias",
    "auto": "",
}


def failed_rows(output):
    return [re.split(r"\s{2,}", line)[0] for line in output.splitlines() if "DIFFERS" in line]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", Composer().options["mesh"])
def test_every_preset_passes(mesh, corpus):
    output = run_forked("verify", f"mesh={mesh}", *DECODER, *corpus, *PRESETS[mesh].split())
    assert "PASSED" in output
    assert re.search(r"gradient of layers.1.mlp.(down_proj.weight|experts.down_proj) .* ok", output)
    assert re.search(r"equality of replicas .* ok", output) or mesh not in ("ddp", "hsdp", "fsdp_pp")


@pytest.mark.parametrize(
    "words",
    [
        "mesh=fsdp_cp lora.rank=2",
        pytest.param("mesh=fsdp_pp objective.loss=ipo", marks=pytest.mark.slow),
        pytest.param("mesh=fsdp objective.loss=simpo precision=bf16", marks=pytest.mark.slow),
    ],
)
def test_dpo_passes(words, tmp_path):
    data = ["data=files", f"data.path={write(tmp_path / 'pairs.jsonl', pairs(40))}", "objective=dpo"]
    sizes = ["train.seq_len=80", "run.nproc=2", "optim.lr=0.01"]
    assert "PASSED" in run_forked("verify", *DECODER, *data, *sizes, *words.split())


def test_under_torchrun_a_users_model_is_cut_and_nothing_is_left_behind(corpus, tmp_path):
    arguments = [*OWN, *corpus, "mesh=fsdp_cp", "verify.layers=2", f"run.dir={tmp_path}/run"]
    output = launch("verify", *arguments, torchrun=2, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert output.count("PASSED") == 1
    assert "cut to 2 of its 3 layers" in output
    assert "blocks.1.out.weight" in output and "blocks.2" not in output
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torch")]


def test_one_rank_resumes_on_two(corpus):
    assert "resumed on 2 cpu ranks" in run_forked("verify", *DECODER, *corpus, "run.nproc=1")


def test_mixing_tokens_outside_attention_fails_under_cp(corpus):
    arguments = [*OWN, *corpus, "model.args.looks_back=true", "mesh=fsdp_cp", "run.nproc=2"]
    output = run_forked("verify", *arguments, status=1)
    assert "the first parameter that differs is embed.weight, in the gradient of step 1" in output
    assert "loss" in failed_rows(output) and "initial weights" not in failed_rows(output)


def test_a_wrong_gradient_scale_fails_though_clipping_would_hide_it(corpus):
    output = run_forked("verify", *OWN, *corpus, "model.args.fault=scale", "train.clip=1e-3", status=1)
    assert "the first parameter that differs is embed.weight, in the gradient of step 1" in output
    assert all(row.startswith("gradient") for row in failed_rows(output))


def test_optimizer_state_dropped_on_resume_fails(corpus):
    output = run_forked("verify", *OWN, *corpus, "model.args.fault=resume", status=1)
    assert re.search(r"the first parameter that differs is embed.weight.\w+, after the resume", output)
    assert failed_rows(output) == ["resume: optimizer state"]


def test_replicas_that_drift_apart_fail(corpus):
    output = run_forked("verify", *OWN, *corpus, "mesh=ddp", "model.args.fault=replicas", status=1)
    assert "the first parameter that differs is head.bias" in output
    assert "equality of replicas" in failed_rows(output)


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ("mesh=fsdp", "shard=2"),
        ("mesh=hsdp_cp", "replicate=2 × shard=2 × cp=2"),
        ("mesh.tp=4", "shard=2 × tp=4"),
        ("mesh.shard=64 mesh.tp=8 mesh.pp=3", "pp=3 × shard=2 × tp=2"),
    ],
)
def test_the_default_world_puts_every_technique_to_work(overrides, shape):
    config = with_default_world(load_config(overrides.split()))
    assert str(config.mesh.fit(config.run.nproc)) == shape
