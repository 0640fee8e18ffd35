"""Models whose data decide which parameters and blocks a rank uses."""

import json

import pytest
import torch

import launcher
from launcher.common.errors import RunError
from launcher.modeling.build import build_spec
from launcher.parallel import branches
from launcher.train.run import run
from tests.extending.plain import documents_of, train_plainly
from tests.extending.user import TARGET, Branching
from tests.ranks import on_ranks
from tests.reference import plain_network, relative_error
from tests.support import training_rows
from tests.train.runs import config_of, train

# A rank's row uses one expert, the other or neither, and no row of the third step uses any.
TEXTS = ["xAyAz", "xByBz", "xyzzy", "AxyAA", "zzyxx", "yxzyx", "BxAyz", "xyyyz"]
MODEL = (
    f"model=custom ~model.dim ~model.layers ~model.ffn_dim model.target={TARGET}.Branching "
    "data.shuffle=false data.packing=none data.eval_fraction=0 train.global_batch=2 train.steps=4 "
    "schedule=constant schedule.warmup=0 optim.lr=0.05 optim.eps=0.01 checkpointing=none "
    "train.compile=false"
)
FOUR_ROWS = "train.global_batch=4 train.micro_batch=1"
CASES = [
    "mesh=fsdp",
    "mesh=ddp",
    "mesh=fsdp_cp",
    f"mesh=ddp {FOUR_ROWS} fsdp.accumulate=sharded",
    f"mesh=fsdp {FOUR_ROWS} recompute=full offload=cpu",
    f"mesh=fsdp {FOUR_ROWS} precision=bf16",
    "model.args.habit=skip fsdp.wrap=root",
]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    file = tmp_path_factory.mktemp("letters") / "rows.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return ["data=files", f"data.path={file}"]


def plain_rows(config):
    steps, vocab_size = on_ranks(1, documents_of, config, device="cpu")[0]
    network = plain_network(build_spec(config, vocab_size))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in network.parameters()]

    def measure(documents):
        return {"loss": -torch.cat([d.scores(network(d.tokens[None], None)[0])[0] for d in documents]).mean()}

    return train_plainly(network, torch.optim.AdamW(groups, 0.05, (0.9, 0.95), 0.01), steps, measure)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_parameters_that_some_ranks_or_steps_leave_unused_train_as_in_a_plain_loop(letters, tmp_path, device):
    commands = [f"{MODEL} {case} run.dir={tmp_path}/{number}" for number, case in enumerate(CASES)]
    train(letters, *commands, ranks=2, device=device)
    for number, command in enumerate(commands):
        rows, expected = training_rows(tmp_path / str(number)), plain_rows(config_of(letters, command))
        tolerance = 5e-2 if "bf16" in command else 1e-5
        for found, row in zip(rows, expected, strict=True):
            assert {name: found[name] for name in row} == pytest.approx(row, rel=tolerance), CASES[number]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "words"),
    [("skip", "blocks.1"), ("drop", "the backward pass of blocks.1"), ("skip later", "blocks.1")],
)
def test_a_block_that_one_rank_skips_ends_the_run_with_the_cause(letters, tmp_path, habit, words):
    config = config_of(letters, f"{MODEL} run.device=cpu run.dir={tmp_path}")
    config.model.args["habit"] = habit
    with pytest.raises(AssertionError, match=f"came to {words}.*skips a block.*fsdp.wrap=root"):
        on_ranks(2, run_impatiently, config, device="cpu", timeout=60)


def own_loop_error(world):
    """Each rank's row uses another expert, and then none does."""
    networks = []
    for _ in range(2):
        torch.manual_seed(0)
        networks.append(Branching(128))
    steps = [torch.tensor([list(text.encode()) for text in TEXTS[n : n + 2]]) for n in (0, 4, 2)]

    def fit(network, own):
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        for tokens in steps:
            network(own(tokens), None).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    fit(networks[0], lambda tokens: tokens)
    with launcher.sharded(networks[1], launcher.load_config(["run.device=cpu"])) as share:
        fit(networks[1], share.rows)
    return max(map(relative_error, networks[1].parameters(), networks[0].parameters()))


def test_a_users_own_loop_may_leave_parameters_unused_too():
    assert max(on_ranks(2, own_loop_error, device="cpu")) < 1e-5


def run_impatiently(world, config):
    branches._PATIENCE = 1
    run(config)


def test_ranks_may_all_skip_a_block_and_may_not_differ_in_a_buffer(letters, tmp_path):
    alternate, count = train(
        letters,
        f"{MODEL} model.args.habit=alternate run.dir={tmp_path}/alternate",
        f"{MODEL} model.args.habit=count run.dir={tmp_path}/count",
        ranks=2,
    )
    assert alternate.value.status == "completed"
    assert isinstance(count.value, RunError)
    assert "buffer seen differs between ranks" in str(count.value)
    assert len(training_rows(tmp_path / "count")) == 1
