"""Optimizers under `optim=custom`, those that are refused, and what decays."""

import pytest
import torch
import transformers
from torch import nn

from launcher.common.errors import UsageError
from launcher.modeling.build import build_spec
from launcher.optim.groups import choose_rates, is_norm_or_bias
from tests.extending.user import TARGET
from tests.support import training_rows
from tests.train.runs import config_of, train

pytestmark = pytest.mark.slow

SHORT = "train.steps=5 schedule=constant schedule.warmup=0 optim.lr=0.01"
RESUMED = {
    "Adagrad": ("torch.optim.Adagrad", "mesh=fsdp", "fsdp.shard_dim=largest"),
    "NAdam": ("torch.optim.NAdam", "mesh=fsdp", "mesh=ddp"),
    "Adafactor": ("torch.optim.Adafactor", "mesh=ddp", "mesh=fsdp_pp offload=cpu"),
    "Lamb": (f"{TARGET}.Lamb", "mesh=ddp", "mesh=fsdp_tp run.trust_code=true"),
}
REFUSED = {
    f"optim.target={TARGET}.ByLocalNorm": "updates a shard otherwise",
    f"optim.target={TARGET}.LocalState": "plain tensor",
    f"optim.target={TARGET}.ByGlobalNorm mesh=fsdp_pp": "nothing shared between parameters",
    "optim.target=torch.optim.Adafactor": "Use mesh=ddp",
    "optim.target=torch.optim.LBFGS optim.weight_decay=0": "needs no closure",
    "optim.target=torch.optim.Rprop": "set optim.weight_decay=0",
    "optim.target=torch.optim.SparseAdam optim.weight_decay=0": "fails in a self-test",
    "optim.target=torch.optim.SGD optim.args.momentom=0.9": "does not fit SGD.*momentom",
    "optim.target=torch.optim.SGD optim.args.nesterov=true": "Nesterov momentum requires",
    "optim.target=torch.optim.Sgd": "cannot be imported",
}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder, two = tmp_path_factory.mktemp("optimizers"), {}
    custom = {name: f"{SHORT} optim=custom optim.target={target}" for name, (target, _, _) in RESUMED.items()}
    train(corpus, *(f"{line} run.dir={folder}/{name}-whole" for name, line in custom.items()))
    for name, (_, first, second) in RESUMED.items():
        two[f"{name} first"] = f"{custom[name]} {first} train.stop_at=2 run.dir={folder}/{name}"
        two[name] = f"resume={folder}/{name} {second}"
    two["other class"] = f"resume={folder}/NAdam optim.target=torch.optim.RAdam train.steps=6"
    two["frozen"] = f"{SHORT} train.freeze=[layers.0.*] train.stop_at=2 run.dir={folder}/thawed"
    two["thawed"] = f"resume={folder}/thawed train.freeze=[layers.1.*]"
    two["from weights"] = (
        f"{SHORT} train.init_from={folder}/thawed train.freeze=[layers.*] run.dir={folder}/on"
    )
    two |= {words: f"{SHORT} optim=custom {words} run.dir={folder}/refused" for words in REFUSED}
    return folder, dict(zip(two, train(corpus, *two.values(), ranks=2), strict=True))


@pytest.mark.parametrize("name", RESUMED)
def test_an_optimizer_on_shards_and_through_a_resume_equals_one_process(runs, name):
    folder, outcomes = runs
    assert getattr(outcomes[name].value, "status", outcomes[f"{name} first"]) == "completed"
    found, expected = (
        [row["grad_norm"] for row in training_rows(folder / f)] for f in (name, f"{name}-whole")
    )
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("words", REFUSED)
def test_an_optimizer_that_cannot_be_exact_is_refused_before_training(runs, words):
    with pytest.raises(UsageError, match=REFUSED[words]):
        raise runs[1][words].value
    assert not (runs[0] / "refused/metrics.jsonl").exists()


def test_a_resume_refuses_another_optimizer(runs):
    assert "is RAdam now and was NAdam" in str(runs[1]["other class"].value)


def test_frozen_weights_stay_as_they_were_and_are_kept_with_the_run(runs):
    def layer(run, step, index):
        tensors = {f"model.layers.{index}.mlp.up_proj.weight": torch.empty(64, 32)}
        folder = runs[0] / run / f"checkpoints/step_{step:08d}"
        torch.distributed.checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
        return tensors.popitem()[1]

    assert torch.equal(layer("thawed", 2, 1), layer("thawed", 5, 1))
    assert not torch.equal(layer("thawed", 2, 0), layer("thawed", 5, 0))
    assert torch.equal(layer("thawed", 5, 0), layer("on", 5, 0))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.freeze=[layers.0]", r"matches no parameter's whole name; use layers.0.\*"),
        ("train.freeze=[layer.7.*]", "matches no parameter; they are named like"),
        ("train.freeze=[*]", "no parameter to train"),
        ("optim.groups=[{match:embed,lr_scale:0.1}]", r"optim.groups has embed, .* use embed\*"),
        ("optim=custom optim.target=torch.optim.SGD optim.momentum=0.5", "set optim.args.momentum"),
        ("optim.target=torch.optim.SGD", "add optim=custom"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(corpus, words, message):
    with pytest.raises(UsageError, match=message):
        build_spec(config_of(corpus, words), 64)


def test_the_first_group_wins_and_a_tied_weight_goes_by_either_name(corpus):
    groups = "[{match:lm_head.*,lr_scale:3},{match:*norm*,weight_decay:0.2},{match:*,lr_scale:0.5}]"
    config = config_of(corpus, f"optim=muon model.tie_embeddings=true optim.groups={groups}")
    rates = {
        name: tuple(vars(r).values())
        for name, r in choose_rates(build_spec(config, 64), config.optim).items()
    }
    assert rates["embed_tokens.weight"] == (3, 0.1, False)
    assert rates["norm.weight"] == (1, 0.2, False)
    assert rates["layers.1.mlp.up_proj.weight"] == (0.5, 0.1, True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("cohere", {"use_qk_norm": True}), ("gpt_oss", {"num_local_experts": 2}), ("gpt2", {})],
)
def test_matrices_decay_as_under_transformers_trainer(kind, options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes, **options)
        )
    decayed = transformers.Trainer.get_decay_parameter_names(None, network)
    matrices = [name for name, parameter in network.named_parameters() if parameter.ndim > 1]
    assert [name for name in matrices if not is_norm_or_bias(network, name)] == [
        n for n in matrices if n in decayed
    ]


def test_a_norm_is_known_by_its_class_and_a_linear_layer_is_none_by_its_name():
    network = nn.ModuleDict({"scale": nn.LayerNorm((2, 4)), "prenorm": nn.Linear(4, 4)})
    spared = [name for name, _ in network.named_parameters() if is_norm_or_bias(network, name)]
    assert spared == ["scale.weight", "scale.bias", "prenorm.bias"]
