"""A user's own model and loop: the examples of the docs, and the contract's refusals."""

import contextlib
import copy
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import launcher
from launcher.config.mesh import MeshShape
from launcher.modeling import init
from launcher.modeling.build import build_spec
from launcher.train.model import check_techniques
from tests.ranks import on_ranks
from tests.reference import plain_network, relative_error
from tests.support import ROOT, training_rows
from tests.train.runs import attempt

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs/examples"
SHORT = ["train.seq_len=32", "train.global_batch=4", "train.steps=5", "log.every=1", "precision=fp32"]
MESHES = {"ring": "mesh=hsdp_cp recompute=full", "ulysses": "mesh=fsdp_cp mesh.cp_method=ulysses"}


class Recurrent(nn.Module):
    """Returns logits, and knows nothing of the layout."""

    def __init__(self, vocab_size, fault=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.gain = nn.Parameter(torch.empty(8) if fault == "empty" else torch.full((8,), 0.5))
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.norm = nn.BatchNorm1d(8) if fault == "batch" else nn.Identity()
        nn.init.constant_(self.head.bias, 3.0)

    def forward(self, tokens):
        x = self.embed(tokens).cumsum(1) * self.gain
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)


RECURRENT = ["model=custom", "model.target=tests.models.test_own.Recurrent", "data.packing=none"]


def _train_own_models(world, arguments, root, meshes):
    with contextlib.chdir(EXAMPLES):
        for name, mesh in meshes.items():
            words = ["model=my_model", *arguments, *mesh.split(), f"run.dir={root / name}"]
            launcher.Trainer(world.run_on_rank0(partial(launcher.load_config, words, config_dir="."))).run()
    launcher.Trainer(launcher.load_config([*RECURRENT, *arguments, f"run.dir={root}/rnn{world.size}"])).run()


def _run_example(name, arguments):
    sys.argv = [name, *arguments]
    try:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    except SystemExit as ending:
        assert not ending.code


def _own_loop_error(world, mesh):
    """Every rank starts from other weights, and scores before the step."""
    plain = runpy.run_path(str(EXAMPLES / "own_loop.py"))["build"]()
    model, tokens = copy.deepcopy(plain), torch.arange(48).view(8, 6)
    with torch.no_grad():
        model[0].weight += world.rank
    with launcher.sharded(model, launcher.load_config([*mesh.split(), "precision=fp32"])) as share:
        with torch.no_grad():
            model(share.rows(tokens))
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter *= 2
        for _ in range(2):
            model(share.rows(tokens)).square().mean().backward()
            plain(tokens).square().mean().backward()
    return max(
        relative_error(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


def _everything(world, arguments, root):
    _train_own_models(world, arguments, root, MESHES)
    callbacks = [*arguments, "model.layers=1", f"run.dir={root}/callbacks"]
    return {
        "callbacks": attempt(_run_example, "with_callbacks.py", callbacks).output,
        "loop": attempt(_run_example, "own_loop.py", []).output,
        "errors": [
            _own_loop_error(world, mesh) for mesh in ("mesh=ddp", "mesh=fsdp", "mesh=hsdp recompute=full")
        ],
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("own")


@pytest.fixture(scope="module")
def ranks(corpus, root):
    on_ranks(1, _train_own_models, [*corpus, *SHORT], root, {"alone": ""})
    return on_ranks(4, _everything, [*corpus, *SHORT], root)


@pytest.mark.parametrize(("name", "alone"), [("ring", "alone"), ("ulysses", "alone"), ("rnn4", "rnn1")])
def test_an_own_model_trains_alike_on_every_mesh(ranks, root, name, alone):
    for key in ("loss", "grad_norm"):
        found, expected = ([row[key] for row in training_rows(root / run)] for run in (name, alone))
        assert len(found) == 5 and found == pytest.approx(expected, rel=1e-5)


def test_an_own_model_exports_from_any_folder_with_consent(ranks, root, tmp_path):
    with pytest.raises(launcher.UsageError, match=r"run\.trust_code=true"):
        launcher.export(root / "ring", tmp_path / "out")
    folder = launcher.export(root / "ring", tmp_path / "out", ["run.trust_code=true"])
    model = runpy.run_path(str(EXAMPLES / "my_model.py"))["MyModel"](257, 64, 2, 4, 32)
    (file,) = folder.glob("*.safetensors")
    assert model.load_state_dict(load_file(file), strict=False) == (["head.weight"], [])


def test_the_examples_of_the_api_run(ranks):
    assert "After step 5 the embedding's norm is" in ranks[0]["callbacks"]
    losses = [float(line.split()[-1]) for line in ranks[0]["loop"].splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2


def test_an_own_loop_gets_the_gradient_of_one_process(ranks):
    assert max(error for rank in ranks for error in rank["errors"]) < 1e-5


def prepare(*overrides, **degrees):
    config = launcher.load_config([*RECURRENT, *overrides])
    spec = build_spec(config, 20)
    check_techniques(spec, config, MeshShape(**degrees))
    return spec


@pytest.mark.parametrize("group_size", [100, 10**6])
def test_first_weights_are_the_constructors_in_any_order(monkeypatch, group_size):
    monkeypatch.setattr(init, "GROUP_SIZE", group_size)
    network, again = plain_network(prepare()), prepare().weights
    assert network.gain.eq(0.5).all() and network.head.bias.eq(3).all()
    assert not network.blocks[0].weight.equal(network.blocks[1].weight)
    for name, parameter in reversed(list(network.named_parameters())):
        assert again(name, (slice(2, 5),)).equal(parameter[2:5])
        assert sum(not value.is_meta for value in again.values.values()) <= (2 if group_size == 100 else 7)
    assert not plain_network(prepare("seed=1")).embed.weight.equal(network.embed.weight)


@pytest.mark.parametrize(
    ("overrides", "degrees", "message"),
    [
        ("data.packing=concat", {}, "Recurrent.forward takes no `layout`.* data.packing=none"),
        ("", {"cp": 2}, "mesh.cp=1"),
        ("model.args.fault=empty", {}, "leaves gain uninitialised"),
        ("model.args.fault=batch", {}, "BatchNorm1d"),
        ("model.args.width=3", {}, "does not fit .* 'width'"),
        ("model.target=absent.py:Model", {}, "cannot be imported"),
        ("model.target=null", {}, "needs model.target"),
    ],
)
def test_a_broken_contract_is_refused(overrides, degrees, message):
    with pytest.raises(launcher.UsageError, match=message):
        plain_network(prepare(*overrides.split(), **degrees))


def test_the_api_starts_no_ranks_and_imports_torch_late():
    with pytest.raises(launcher.UsageError, match="torchrun --nproc-per-node 2"):
        launcher.Trainer(launcher.load_config(["run.nproc=2"])).run()
    assert all(getattr(launcher, name) for name in launcher.__all__)
    code = "import sys, launcher; launcher.load_config(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)
