"""What a subclass of the built-in decoder keeps, and what it is refused."""

import pytest
import torch

from launcher.common.errors import UsageError
from launcher.modeling.build import build_spec
from tests.extending.user import TARGET
from tests.reference import plain_network
from tests.train.runs import config_of


def test_it_has_the_decoders_first_weights_but_for_those_that_it_sets(corpus):
    base, own = (
        plain_network(build_spec(config_of(corpus, f"seed=3 {words}"), 64)).state_dict()
        for words in ("", f"model.target={TARGET}.Routed")
    )
    for name, expected in base.items():
        if name.endswith(("down_proj.weight", "o_proj.weight")):
            expected = torch.full_like(expected, 0.01 if "down" in name else 0.02)
        assert torch.equal(own[name], expected), name
    assert torch.equal(own["layers.1.gain"], torch.full((32,), 0.9))


def test_a_swapped_module_starts_like_the_one_that_it_replaces(corpus):
    base, own = (
        plain_network(build_spec(config_of(corpus, f"seed=3 {words}"), 64)).layers["1"]
        for words in ("", f"model.target={TARGET}.Swapped")
    )
    for layer, replaced in ((own.mlp[0], base.mlp.up_proj), (own.mlp[2], base.mlp.down_proj)):
        assert layer.weight.std().item() == pytest.approx(replaced.weight.std().item(), rel=0.06)
        assert not layer.bias.any()
    assert not own.input_layernorm.weight.any()
    assert own.self_attn.q_proj.weight.eq(3).all()
    assert torch.equal(own.self_attn.k_proj.weight, base.self_attn.k_proj.weight)


def test_a_forward_of_its_own_rules_out_a_pipeline(corpus):
    spec = build_spec(config_of(corpus, f"model.target={TARGET}.Scaled"), 64)
    assert spec.plan.tensor
    with pytest.raises(UsageError, match=r"Scaled has a forward of its own.*mesh.pp=1"):
        spec.plan.stage(spec.network, range(1), True, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"model.target={TARGET}.Branching", "add model=custom"),
        (f"model=custom ~model.dim ~model.layers ~model.ffn_dim model.target={TARGET}.Routed", "model=tiny"),
    ],
)
def test_the_wrong_kind_of_model_is_told_the_right_one(corpus, words, message):
    with pytest.raises(UsageError, match=message):
        build_spec(config_of(corpus, words), 64)
