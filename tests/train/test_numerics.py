"""The parts of a step that have a plain equivalent in one process."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from launcher.common import compat
from launcher.config.schema import Config, OptimConfig, TrainConfig
from launcher.config.train import ScheduleConfig
from launcher.data.sequences import Sequences
from launcher.kernels import loss as fused
from launcher.kernels import matmul
from launcher.kernels.loss import Vocabulary
from launcher.modeling.build import build_spec
from launcher.optim.schedule import learning_rate
from launcher.parallel.context import Layout
from tests.inference.support import logits_in_turn
from tests.parallel.cases import batch_for, build, configure
from tests.ranks import on_ranks
from tests.reference import plain_network


@pytest.mark.parametrize("tokens", [0, 1, 300])
@pytest.mark.parametrize(("scale", "softcap", "bias"), [(1.0, None, False), (0.5, 3.0, True)])
def test_the_fused_loss_and_scores_equal_those_of_all_the_logits(tokens, scale, softcap, bias):
    torch.manual_seed(0)
    hidden, head = torch.randn(tokens, 16, requires_grad=True), nn.Linear(16, 50, bias)
    labels, inputs = torch.randint(50, (tokens,)), [hidden, *head.parameters()]
    logits = head(hidden) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    losses, logsumexp = F.cross_entropy(logits, labels, reduction="none"), logits.logsumexp(1)
    with mock.patch.dict(fused._LOGITS_AT_ONCE, cpu=1):
        ours = fused.Logits(
            hidden, Vocabulary(head.weight, head.bias, 50), labels, fused.LossOptions(scale, softcap)
        )
        scores = ours.scores()
        pairs = [
            (ours.cross_entropy(0.3)[0], 0.3 * losses.sum()),
            (ours.cross_entropy(0.3, z_loss=0.1)[0], 0.3 * (losses + 0.1 * logsumexp**2).sum()),
            ((scores.logprob.sin() * scores.logsumexp).sum(), (-losses.sin() * logsumexp).sum()),
        ]
        for pair in pairs:
            torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-4)
            gradients = [torch.autograd.grad(2 * loss, inputs, retain_graph=True) for loss in pair]
            torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float32, 1e-5)])
def test_rerouted_products_equal_torchs_own(dtype, tolerance):
    torch.manual_seed(0)
    linear, x = nn.Linear(256, 260).to(dtype), torch.randn(2, 9, 256).to(dtype).requires_grad_()

    def outputs():
        out = linear(x)
        return out, torch.autograd.grad(out.square().sum(), [x, *linear.parameters()])

    expected = outputs()
    with mock.patch.multiple(matmul, _PREFER_ONEDNN=True, matmul_dtype=lambda *_: torch.float32):
        matmul.route_matmuls(linear, dtype, x.device)
        assert "forward" in vars(linear)
        torch.testing.assert_close(outputs(), expected, rtol=tolerance, atol=tolerance)


def test_where_onednn_is_quicker_no_product_of_either_pass_goes_to_mkl():
    torch.manual_seed(0)
    layer, head, x = (
        nn.Linear(256, 256),
        nn.Linear(256, 300, bias=False),
        torch.randn(260, 256, requires_grad=True),
    )
    inputs, labels, used = [x, layer.weight, head.weight], torch.randint(300, (260,)), Counter()
    expected = torch.autograd.grad(F.cross_entropy(head(layer(x)), labels, reduction="sum"), inputs)
    with (
        mock.patch.object(matmul, "_PREFER_ONEDNN", True),
        compat.WatchOperators(lambda operator, *_: used.update([operator.name()])),
    ):
        matmul.route_matmuls(layer, torch.float32, x.device)
        loss = fused.Logits(layer(x), Vocabulary(head.weight, None, 300), labels).cross_entropy(1)[0]
        found = torch.autograd.grad(loss, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert used["meshlaunch::onednn_linear"] == 6
    assert not [name for name in used if "mm" in name]


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [0.1, 1, 1, 1, 1]),
        ("linear", [0.1, 1, 0.55, 0.199, 0.1]),
        ("cosine", [0.1, 1, 0.55, 0.1266, 0.1]),
        ("wsd", [0.1, 1, 1, 0.55, 0.1]),
    ],
)
def test_schedules(name, rates):
    config = Config(train=TrainConfig(steps=110), optim=OptimConfig(lr=1), schedule=ScheduleConfig(name, 10))
    assert [learning_rate(config, step) for step in (1, 10, 60, 99, 110)] == pytest.approx(rates, abs=1e-4)


def test_generation_with_remembered_keys_equals_a_full_pass():
    spec = build_spec(configure(""), 0)
    network, tokens = plain_network(spec), torch.randint(101, (14,)).tolist()
    for end, logits in zip(range(3, 15), logits_in_turn(spec, tokens, 3, context=10), strict=True):
        seen = torch.tensor([tokens[0 if end <= 10 else 6 : end]])  # past the context, the latter half of it
        expected = network.lm_head(network(seen, Layout.whole(torch.arange(seen.shape[1])[None])))[0, -1]
        torch.testing.assert_close(logits, expected)


def ids_of_changed_batches(world, config):
    model = build(world, config)
    rows, _ = batch_for(model)
    arrays = {name: getattr(rows, name) for name in ("tokens", "labels", "positions")}
    swapped = Sequences(*(array[[1, 0, 2, 3, 4]] for array in arrays.values()))
    changed = [replace(rows, **{name: array.copy()}) for name, array in arrays.items()]
    for other, name in zip(changed, arrays, strict=True):
        getattr(other, name)[3, 7] += 1
    return [model.batcher.cut(batch, None).id for batch in (rows, swapped, *changed)]


def test_batch_id_tells_any_two_batches_apart():
    (ids,) = on_ranks(1, ids_of_changed_batches, configure(""))
    assert len(set(ids)) == 5


def test_a_frequent_tokens_gradient_is_not_lost_in_16_bits():
    table = nn.Embedding(3, 4, padding_idx=2, dtype=torch.bfloat16)
    matmul.route_matmuls(table, torch.bfloat16, torch.device("cpu"))
    table(torch.tensor([0] * 2048 + [1, 2])).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [2048, 1, 0]
